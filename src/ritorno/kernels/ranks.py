"""Reductions over the ranks of a distributed job. In a single process they change nothing."""

from typing import Any

import torch
import torch.distributed as dist


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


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
    if mode == "sum":
        return _Sum.apply(x)
    result = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, getattr(dist.ReduceOp, mode.upper()))
    return result
