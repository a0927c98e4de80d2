"""Whether a short cut may look at values and strides."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_captures: list[None] = []


class NotCapturableError(Exception):
    """The step does what a replay of it would not do again."""


def is_eager() -> bool:
    """False while the compiler, an export, `torch.func` or a CUDA graph records the code."""
    is_recorded = torch.compiler.is_compiling() or _captures or torch.jit.is_tracing()
    return not (is_recorded or torch._C._are_functorch_transforms_active())


def is_captured() -> bool:
    """Whether the step is to be replayed on other values. Lengths are then on the device, and no shape follows them."""
    return bool(_captures)


@contextmanager
def capturing() -> Iterator[None]:
    _captures.append(None)
    try:
        yield
    finally:
        _captures.pop()
