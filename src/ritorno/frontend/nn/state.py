"""State: what a module carries from one step of decoding to the next."""

from collections.abc import Iterable
from typing import Any

import tree

from ritorno.dims import Tensor

__all__ = ["State"]


class State(dict[str, Any]):
    """A dict whose items are also attributes. A single value that is no collection becomes the item "state"."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*(arg if isinstance(arg, Iterable) else {"state": arg} for arg in args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This State has no {name!r}, only {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def flatten_tensors(self) -> list[Tensor]:
        return self.cls_flatten_tensors(self)

    @staticmethod
    def cls_flatten_tensors(obj: Any) -> list[Tensor]:
        """Each Tensor once."""
        return list({id(leaf): leaf for leaf in tree.flatten(obj) if isinstance(leaf, Tensor)}.values())
