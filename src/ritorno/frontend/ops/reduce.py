"""Reductions over the real frames of one or more axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.axes import axis_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.defaults import torch_dtype
from ritorno.frontend.ops.masking import as_dims, fill_padding, frame_mask
from ritorno.system.errors import DimError, UserError, did_you_mean

# What padding is set to, so that it changes nothing. Infinities stand for the ends of the dtype's range.
_NEUTRAL = {
    **dict.fromkeys(["sum", "mean", "any"], 0.0),
    **dict.fromkeys(["max", "argmax", "logsumexp"], -math.inf),
    **dict.fromkeys(["min", "argmin"], math.inf),
    "all": 1.0,
}


def reduce(source: Tensor, *, mode: str, axis: Dim | Sequence[Dim], use_mask: bool = True) -> Tensor:
    if mode not in _NEUTRAL:
        raise UserError(f"There is no reduction {mode!r}. {did_you_mean(mode, _NEUTRAL)}")
    dims = as_dims(axis)
    axes = [axis_of(source.dims, dim) for dim in dims]
    if not axes:
        return source
    raw, sparse_dim = source.raw_tensor, source.sparse_dim
    if mode == "mean" and not (raw.is_floating_point() or raw.is_complex()):
        raw, sparse_dim = raw.float(), None
    kept = [index for index in range(raw.ndim) if index not in axes]
    mask = frame_mask(source, dims) if use_mask else None
    if mask is not None:
        raw = fill_padding(raw, mask, _within_range(_NEUTRAL[mode], raw.dtype))

    if mode.startswith("arg"):
        if len(axes) > 1:
            raise DimError(f"reduce_{mode} takes one axis, not {list(dims)}.")
        result, sparse_dim = getattr(torch, mode)(raw, axes[0]), dims[0]
    elif mode in ("max", "min"):
        result = getattr(torch, mode)(raw.permute(kept + axes).flatten(len(kept)), -1).values
    elif mode == "mean" and mask is not None:
        result = raw.sum(axes) / count_frames(mask, raw.shape, axes)
    elif mode == "mean" and raw.numel() == 0:
        result = raw.sum(axes)
    else:
        result = getattr(torch, mode)(raw, axes)
    return wrap(result, tuple(source.dims[index] for index in kept), None, sparse_dim)


def count_frames(mask: torch.Tensor, shape: Sequence[int], axes: Sequence[int]) -> torch.Tensor:
    """The number of real elements along `axes`, but at least 1: the mean of nothing is 0."""
    unmasked = math.prod([shape[axis] for axis in axes if mask.shape[axis] == 1])
    return (mask.sum(list(axes)) * unmasked).clamp(min=1)


def _within_range(value: float, dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return value > 0
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return min(max(value, limits.min), limits.max)


def _reduction(mode: str) -> Callable[..., Tensor]:
    def op(source: Tensor, *, axis: Dim | Sequence[Dim], use_mask: bool = True) -> Tensor:
        return reduce(source, mode=mode, axis=axis, use_mask=use_mask)

    op.__name__ = op.__qualname__ = f"reduce_{mode}"
    return op


reduce_all = _reduction("all")
reduce_any = _reduction("any")
reduce_argmax = _reduction("argmax")
reduce_argmin = _reduction("argmin")
reduce_logsumexp = _reduction("logsumexp")
reduce_max = _reduction("max")
reduce_mean = _reduction("mean")
reduce_min = _reduction("min")
reduce_sum = _reduction("sum")


def moments(
    x: Tensor, axis: Dim | Sequence[Dim], *, use_mask: bool = True, compute_dtype: Any = None
) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance."""
    if compute_dtype is None and x.raw_tensor.element_size() == 2 and behavior.is_on("moments_in_float32"):
        compute_dtype = "float32"
    if compute_dtype is not None:
        x = x.with_raw(x.raw_tensor.to(torch_dtype(compute_dtype)))
    mask_mean = use_mask or (
        any(dim.need_masking() for dim in as_dims(axis)) and not behavior.is_on("moments_obey_use_mask")
    )
    mean = reduce_mean(x, axis=axis, use_mask=mask_mean)
    centered = x - mean.with_raw(mean.raw_tensor.detach())  # the gradient through the mean sums to zero
    return mean, reduce_mean(centered * centered, axis=axis, use_mask=use_mask)
