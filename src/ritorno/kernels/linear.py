"""The projection to a vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F

from ritorno.kernels.eager import is_eager

WIDE, _MANY_ROWS = 4096, 128


def wide_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear`. If the result's rows are long and not aligned in memory, MKL can take twice as long as oneDNN."""
    is_plain = is_eager() and x.is_cpu and type(x) is torch.Tensor and x.dtype == weight.dtype == torch.float32
    if not (is_plain and len(weight) % 8 and x.shape[:-1].numel() >= _MANY_ROWS) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not has_onednn:
        return F.linear(x, weight, bias)
    rows = _ByOneDnn.apply(x.flatten(0, -2), weight, None if bias is None else bias.contiguous())
    return rows if x.ndim == 2 else rows.unflatten(0, x.shape[:-1])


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
