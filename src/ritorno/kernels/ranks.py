"""Reductions over the ranks of a distributed job. In a single process they change nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ritorno.kernels.eager import NotCapturableError, is_captured


class _Part:
    """How this rank takes part."""

    is_alone = False
    is_idle = False
    has_reduced = False


def has_peers() -> bool:
    return not _Part.is_alone and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def were_used() -> bool:
    """Whether the model reduces over the ranks, as far as it has shown."""
    return _Part.has_reduced


@contextmanager
def alone() -> Iterator[None]:
    """For work that the other ranks do not do at the same time."""
    before, _Part.is_alone = _Part.is_alone, True
    try:
        yield
    finally:
        _Part.is_alone = before


def set_idle(is_idle: bool) -> None:
    """An idle rank runs a step on data that must not count twice, so it adds nothing to a sum."""
    _Part.is_idle = is_idle


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return _Sum.apply(grad)


def reduce_over_ranks(x: torch.Tensor, mode: str) -> torch.Tensor:
    """`mode` is "sum", "max" or "min". Only the sum has a gradient."""
    if not has_peers():
        return x
    if is_captured():
        raise NotCapturableError("ranks talk within it")
    _Part.has_reduced = True
    if mode == "sum":
        return _Sum.apply(x * 0 if _Part.is_idle else x)
    result = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, getattr(dist.ReduceOp, mode.upper()))
    return result
