"""An rf.Module as a torch module, for optimizers, checkpoints and devices.

Each rf module gets a torch mirror, and each rf Parameter then reads its value from its mirror's own tables. So
whatever torch puts there (`to`, `load_state_dict`, `functional_call`, a sharding wrapper) is what the model uses.
"""

from typing import Any

import torch

from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.parameter import Parameter


class Mirror(torch.nn.Module):
    """Auxiliary parameters, such as running statistics, become buffers. Torch members are taken in as they are."""

    def __init__(self, rf_module: Module, mirrors: dict[int, "Mirror"]) -> None:
        super().__init__()
        self.rf_module = rf_module
        mirrors[id(rf_module)] = self
        # The tables are filled directly, since torch would refuse names that its modules use, such as "type".
        for name, member in vars(rf_module).items():
            if isinstance(member, Parameter):
                member.live_in(self._buffers if member.auxiliary else self._parameters, name)
            elif isinstance(member, Module):
                self._modules[name] = mirrors[id(member)] if id(member) in mirrors else Mirror(member, mirrors)
            elif isinstance(member, torch.nn.Module):
                self._modules[name] = member
            elif isinstance(member, torch.nn.Parameter):
                self._parameters[name] = member
            elif isinstance(member, torch.Tensor):
                self._buffers[name] = member

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.rf_module(*args, **kwargs)

    def _get_name(self) -> str:
        return type(self.rf_module).__name__

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A move replaces buffers, so a plain torch tensor in the rf module has to follow."""
        super()._apply(*args, **kwargs)
        for name, buffer in self._buffers.items():
            if isinstance(getattr(self.rf_module, name, None), torch.Tensor):
                setattr(self.rf_module, name, buffer)
        return self


def rf_module_to_pt_module(rf_module: Module) -> torch.nn.Module:
    """The names and the order of its `state_dict` are those of RETURNN's checkpoints."""
    return Mirror(rf_module, {})
