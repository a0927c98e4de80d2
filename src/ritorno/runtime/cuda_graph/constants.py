"""Constants that a step sends from the host. A graph cannot make that copy, so it reads one that was made before."""

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ritorno.runtime.cuda_graph.guards import sync_debug_mode
from ritorno.system.errors import NotCapturableError

_COPIES = {
    torch.Tensor.to: 0, torch.Tensor.cuda: 0, torch.tensor: 0, torch.as_tensor: 0, torch.Tensor.new_tensor: 1
}  # fmt: skip
"""Each function with the position of the argument that it copies."""


class HostConstants(TorchFunctionMode):
    """Keeps what is sent to the device. With `is_capturing`, all that is sent must have been sent before."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.is_capturing = device, False
        self._sent: dict[Hashable, torch.Tensor | None] = {}  # None if the result is on the host too

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _COPIES or len(args) <= _COPIES[func]:
            return func(*args, **kwargs)
        source = args[_COPIES[func]]
        if isinstance(source, torch.Tensor) and (source.requires_grad or not source.is_cpu):
            return func(*args, **kwargs)
        key = func, *map(_describe, (*args, *kwargs.values()))
        if key not in self._sent:
            if self.is_capturing:
                raise NotCapturableError("it sends values from the host that change from step to step")
            with sync_debug_mode(self._device, "default"):
                result = func(*args, **kwargs)
            self._sent[key] = None if result.is_cpu else result
        kept = self._sent[key]
        return func(*args, **kwargs) if kept is None else kept.clone()


def _describe(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            return value.dtype, value.device
        content = value.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
        return value.dtype, value.shape, _describe(content.numpy())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    return repr(value)
