"""Identities that change the gradient."""

from typing import Any

import torch

from ritorno.kernels.mode import is_eager

_LARGE = 2**17


class _ScaleAndShift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: Any, shift: Any, axis: int | None) -> torch.Tensor:
        ctx.scale_shift_axis = scale, shift, axis
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        scale, shift, axis = ctx.scale_shift_axis
        if grad.is_sparse:
            return _from_sparse(grad.coalesce(), scale, shift), None, None, None
        if axis is None:
            return grad * scale + shift, None, None, None
        shift = shift * torch.linalg.vector_norm(grad, 1, axis, keepdim=True)
        if isinstance(scale, torch.Tensor):
            return torch.addcmul(shift, grad, scale), None, None, None
        return torch.add(shift, grad, alpha=scale), None, None, None


def _from_sparse(grad: torch.Tensor, scale: float, shift: float) -> torch.Tensor:
    """One pass over memory where a dense gradient takes three: to be made, to be summed, and to be changed."""
    index, values = tuple(grad.indices()), grad.values()
    sums = values.new_zeros(grad.shape[:-1]).index_put(index[:-1], values.abs(), accumulate=True)
    shifts = (sums * shift).unsqueeze(-1).expand(grad.shape).clone(memory_format=torch.contiguous_format)
    return shifts.index_put_(index, values * scale, accumulate=True)


def takes_sparse_gradient(x: torch.Tensor) -> bool:
    """Whether `x` is a large result of `scale_and_shift_gradient` over its last axis, as in label smoothing."""
    if not (is_eager() and x.is_cpu) or x.numel() < _LARGE or x.ndim < 2:
        return False
    scale, shift, axis = getattr(x.grad_fn, "scale_shift_axis", (None, None, None))
    is_watched = x.retains_grad or x._backward_hooks or torch.is_anomaly_enabled()
    return isinstance(scale, float) and isinstance(shift, float) and axis == x.ndim - 1 and not is_watched


def scale_and_shift_gradient(
    x: torch.Tensor, scale: torch.Tensor | float, shift: torch.Tensor | float, axis: int | None
) -> torch.Tensor:
    """Turns the gradient `g` into `scale * g + shift`. With an `axis`, `shift` is multiplied by `sum(|g|, axis)`."""
    return _ScaleAndShift.apply(x, scale, shift, axis)
