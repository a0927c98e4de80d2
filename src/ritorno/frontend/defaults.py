"""The device and dtypes that new tensors get."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ritorno.system.errors import UserError


class _Defaults:
    device: str | None = None


_defaults = _Defaults()


def get_default_device() -> str | None:
    return _defaults.device


def set_default_device(device: str | None) -> None:
    _defaults.device = device


@contextmanager
def set_default_device_ctx(device: str | None) -> Iterator[None]:
    previous, _defaults.device = _defaults.device, device
    try:
        yield
    finally:
        _defaults.device = previous


def get_default_float_dtype() -> str:
    return "float32"


def get_default_int_dtype() -> str:
    return "int32"


def select_backend_torch() -> None:
    """There is nothing to select: PyTorch is the only backend."""


def is_executing_eagerly() -> bool:
    return True


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UserError(f'{name!r} is no dtype of torch. Use a name such as "float32", "int32" or "bool".')
    return dtype
