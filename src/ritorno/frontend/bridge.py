"""An rf.Module as a torch module, for optimizers, checkpoints and devices.

Each rf module gets a torch mirror, and each rf Parameter then reads its value from its mirror's own tables. So
whatever torch puts there (`to`, `load_state_dict`, `functional_call`, a sharding wrapper) is what the model uses.
"""

import copy
import weakref
from typing import Any

import torch

from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.parameter import Parameter


class Mirror(torch.nn.Module):
    """Auxiliary parameters, such as running statistics, become buffers. Torch members are taken in as they are."""

    def __init__(self, rf_module: Module) -> None:
        super().__init__()
        self.rf_module = rf_module

    def take_in_members(self) -> None:
        for table in self._parameters, self._buffers, self._modules:
            for name in table.keys() - vars(self.rf_module).keys():
                del table[name]
        # The tables are filled directly, since torch would refuse names that its modules use, such as "type".
        for name, member in vars(self.rf_module).items():
            if isinstance(member, Parameter):
                member.live_in(self._buffers if member.auxiliary else self._parameters, name)
            elif isinstance(member, Module):
                self._modules[name] = rf_module_to_pt_module(member)
            elif isinstance(member, torch.nn.Module):
                self._modules[name] = member
            elif isinstance(member, torch.nn.Parameter):
                self._parameters[name] = member
            elif isinstance(member, torch.Tensor):
                self._buffers[name] = member

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.rf_module(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Module:
        """Like any torch module's, and unlike an rf module's, it keeps the values."""
        twin = rf_module_to_pt_module(copy.deepcopy(self.rf_module, memo))
        twin.load_state_dict(self.state_dict())
        return twin.train(self.training)

    def _get_name(self) -> str:
        return type(self.rf_module).__name__

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A move replaces buffers, so a plain torch tensor in the rf module has to follow."""
        super()._apply(*args, **kwargs)
        for name, buffer in self._buffers.items():
            if isinstance(getattr(self.rf_module, name, None), torch.Tensor):
                setattr(self.rf_module, name, buffer)
        return self


# One mirror for each module, since a Parameter lives in one table. A mirror keeps its module, and so the id, alive.
_mirrors: weakref.WeakValueDictionary[int, Mirror] = weakref.WeakValueDictionary()


def rf_module_to_pt_module(rf_module: Module) -> torch.nn.Module:
    """The names and the order of its `state_dict` are those of RETURNN's checkpoints."""
    mirror = _mirrors.setdefault(id(rf_module), Mirror(rf_module))
    mirror.take_in_members()
    return mirror
