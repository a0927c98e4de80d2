"""Projections with a weight of [in, out]."""

from typing import Any

import torch
import torch.nn.functional as F

from ritorno.kernels.mode import is_eager

_WIDE, _MANY_ROWS = 4096, 128


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear`, without the two transpositions that it would take here, each with a step in backward."""
    if not (is_eager() and type(x) is torch.Tensor and x.numel()):
        return F.linear(x, weight.t(), bias)
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    if weight.shape[1] >= _WIDE and _suits_onednn(rows, weight):
        rows = _ByOneDnn.apply(rows, weight.t(), None if bias is None else bias.contiguous())
    else:
        rows = torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], -1)


def _suits_onednn(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    """If the result's rows are long and not aligned in memory, MKL can take twice as long as oneDNN."""
    is_plain = rows.is_cpu and rows.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return is_plain and has_onednn and weight.shape[1] % 8 != 0 and len(rows) >= _MANY_ROWS


class _ByOneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            gradient @ weight if ctx.needs_input_grad[0] else None,
            gradient.t() @ x if ctx.needs_input_grad[1] else None,
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
        )
