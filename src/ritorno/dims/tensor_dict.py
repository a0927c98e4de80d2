"""TensorDict: the named inputs or outputs of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ritorno.dims.tensor import Tensor
from ritorno.system.errors import DimError, brief, did_you_mean


class TensorDict:
    """Tensors by name, in the plain dict `data`."""

    def __init__(self, data: TensorDict | Mapping[str, Tensor] | Sequence[Tensor] | None = None) -> None:
        self.data: dict[str, Tensor] = {}
        if data is not None:
            self.update(data)

    def __repr__(self) -> str:
        return f"TensorDict({self.data})"

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.data:
            raise KeyError(f"There is no tensor {key!r}. {did_you_mean(str(key), self.data)}")
        return self.data[key]

    def update(self, data: TensorDict | Mapping[str, Any] | Sequence[Any], *, auto_convert: bool = False) -> None:
        """Add copies of the tensors. With `auto_convert`, a dict of Tensor's arguments may stand for one."""
        if isinstance(data, TensorDict):
            data = data.data
        elif not isinstance(data, Mapping):
            data = {item["name"] if isinstance(item, Mapping) else item.name: item for item in data}
        for key, value in data.items():
            if auto_convert and isinstance(value, Mapping):
                value = Tensor(**{**value, "name": key})
            if not isinstance(value, Tensor):
                raise DimError(f"{key!r} must be a Tensor, not {brief(value)}.")
            self.data[key] = value.copy()

    def copy_template(self) -> TensorDict:
        return TensorDict({key: tensor.copy_template() for key, tensor in self.data.items()})

    def reset_content(self) -> None:
        """Drop the raw tensors, and the lengths of their dims."""
        for tensor in self.data.values():
            tensor.raw_tensor = None
            for dim in tensor.dims:
                dim.reset_eager()
