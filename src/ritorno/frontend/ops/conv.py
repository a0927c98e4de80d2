"""Sliding windows: convolution and max pooling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.dim import width_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.ops.masking import as_dims, masked
from ritorno.frontend.ops.shape import chosen
from ritorno.kernels.conv import depthwise_conv1d
from ritorno.system.errors import UserError

Ints = int | Sequence[int]
Padding = str | int | Sequence[int]


class _Window(NamedTuple):
    """How a window slides along one axis."""

    size: int
    stride: int
    dilation: int
    padding: str | int

    @property
    def reach(self) -> int:
        """The frames that it spans besides its first."""
        return (self.size - 1) * self.dilation

    def out_dim(self, dim: Dim) -> Dim:
        if self.padding != "same":
            extra = 0 if isinstance(self.padding, str) else self.padding
            dim = (extra + dim + extra).sub_left(self.reach // 2) - (self.reach - self.reach // 2)
        return dim.ceildiv_right(self.stride)

    def amounts(self, width: int) -> tuple[int, int]:
        """The padding before and after an axis of this width."""
        if self.padding != "same":
            extra = 0 if isinstance(self.padding, str) else self.padding
            return extra, extra
        total = self.reach
        if self.stride > 1 and not behavior.is_on("fixed_same_padding"):
            total -= (width - 1) % self.stride
        return total // 2, total - total // 2


def _windows(count: int, size: Any, stride: Ints | None, dilation: Ints | None, padding: Padding) -> list[_Window]:
    sizes = [width_of(item) if isinstance(item, Dim) else item for item in per_axis(size, count)]
    paddings = [item.lower() if isinstance(item, str) else item for item in per_axis(padding, count)]
    if not all(isinstance(item, int) or item in ("same", "valid") for item in paddings):
        raise UserError(f'padding is "same", "valid" or a number of frames, not {padding!r}.')
    strides, dilations = per_axis(stride or 1, count), per_axis(dilation or 1, count)
    return [_Window(*values) for values in zip(sizes, strides, dilations, paddings, strict=True)]


def per_axis(value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value] * count
    if len(values) != count:
        raise UserError(f"Expected one value, or one for each of the {count} spatial dims, but got {value!r}.")
    return values


def mask_for_windows(source: Tensor, dims: Sequence[Dim], value: float, use_mask: bool | None) -> Tensor:
    """Keep windows from reading padding. Returns `source` itself where that is off or needless."""
    if any(dim.need_masking() for dim in dims) and (behavior.is_on("mask_windows") if use_mask is None else use_mask):
        return masked(source, value, dims)
    return source


def make_conv_out_spatial_dims(
    in_spatial_dims: Sequence[Dim], *, filter_size: Any, padding: Padding, strides: Ints = 1, dilation_rate: Ints = 1
) -> list[Dim]:
    windows = _windows(len(in_spatial_dims), filter_size, strides, dilation_rate, padding)
    return [window.out_dim(dim) for window, dim in zip(windows, in_spatial_dims, strict=True)]


def conv(
    source: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    in_spatial_dims: Sequence[Dim],
    out_spatial_dims: Sequence[Dim] | None = None,
    filter: Tensor,
    filter_size: Sequence[Dim],
    padding: Padding,
    strides: Ints | None = None,
    dilation_rate: Ints | None = None,
    groups: int | None = None,
    bias: Tensor | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """The result is [other dims, out_dim, spatial dims]."""
    windows = _windows(len(in_spatial_dims), filter_size, strides, dilation_rate, padding)
    batch = source.remaining_dims([in_dim, *in_spatial_dims])
    source = mask_for_windows(source, in_spatial_dims, 0, use_mask)
    raw = source.copy_compatible_to_dims_raw([*batch, in_dim, *in_spatial_dims])
    filter_in_dim = in_dim // groups if groups else in_dim
    weight = filter.copy_compatible_to_dims_raw([out_dim, filter_in_dim, *filter_size])
    function: Any = (F.conv1d, F.conv2d, F.conv3d)[len(windows) - 1]
    if len(windows) == 1 and groups and groups == in_dim.dimension:
        function = depthwise_conv1d
    elif len(windows) == 2 and source.dims[-1] == in_dim:  # channels that come innermost stay so, which is faster
        weight = weight.to(memory_format=torch.channels_last)

    def convolve(x: torch.Tensor, stride: list[int], amounts: list[int], dilation: list[int]) -> torch.Tensor:
        return function(x, weight, None if bias is None else bias.raw_tensor, stride, amounts, dilation, groups or 1)

    result, dims = _slide(convolve, raw, windows, in_spatial_dims, out_spatial_dims, fill=0.0)
    return wrap(result, (*batch, out_dim, *dims), out_dim), dims


def pool(
    source: Tensor,
    *,
    mode: str,
    pool_size: Ints,
    padding: Padding = "valid",
    dilation_rate: Ints = 1,
    strides: Ints | None = None,
    in_spatial_dims: Dim | Sequence[Dim],
    out_spatial_dims: Dim | Sequence[Dim] | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """The result is [other dims, spatial dims]. By default the windows do not overlap."""
    if mode != "max":
        raise UserError(f'rf.pool does not support mode={mode!r} yet, only "max".')
    spatial = as_dims(in_spatial_dims)
    windows = _windows(len(spatial), pool_size, strides or pool_size, dilation_rate, padding)
    others = source.remaining_dims(spatial)
    clean = mask_for_windows(source, spatial, -torch.inf, use_mask)
    raw = clean.copy_compatible_to_dims_raw([*others, *spatial])
    function = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(windows) - 1]

    def take_maxima(x: torch.Tensor, stride: list[int], amounts: list[int], dilation: list[int]) -> torch.Tensor:
        return function(x, [window.size for window in windows], stride, amounts, dilation)

    given = as_dims(out_spatial_dims or ())
    pooled, dims = _slide(take_maxima, raw if others else raw[None], windows, spatial, given, fill=-torch.inf)
    result = source.with_raw(pooled if others else pooled[0], (*others, *dims))
    return (result if clean is source else masked(result, 0, dims)), dims


def pool1d(
    source: Tensor, *, in_spatial_dim: Dim, out_spatial_dim: Dim | None = None, **options: Any
) -> tuple[Tensor, Dim]:
    """Takes the options of `pool`."""
    result, (dim,) = pool(source, in_spatial_dims=in_spatial_dim, out_spatial_dims=out_spatial_dim, **options)
    return result, dim


def pool2d(source: Tensor, *, in_spatial_dims: Sequence[Dim], **options: Any) -> tuple[Tensor, list[Dim]]:
    """Takes the options of `pool`."""
    return pool(source, in_spatial_dims=per_axis(in_spatial_dims, 2), **options)


def _slide(
    kernel: Any,
    raw: torch.Tensor,
    windows: list[_Window],
    in_dims: Sequence[Dim],
    given_dims: Sequence[Dim] | None,
    *,
    fill: float,
) -> tuple[torch.Tensor, list[Dim]]:
    """Run a torch kernel, which takes [batch, channels, spatial axes], over `raw` with any number of batch axes."""
    count = len(windows)
    batch, widths = raw.shape[: -count - 1], raw.shape[-count:]
    raw = raw.reshape(batch.numel(), *raw.shape[-count - 1 :])
    inner, out_widths = [], []
    outer: list[int] = []
    for window, width in zip(windows, widths, strict=True):
        before, after = window.amounts(width)
        shared = max(min(before, after, window.size // 2), 0)  # the kernel adds this much without a copy
        missing = max(window.reach + 1 - (before + width + after), int(width == 0))  # it refuses too short an input
        inner.append(shared)
        outer = [before - shared, after - shared + missing, *outer]
        out_widths.append(slice(0 if missing else None))
    if any(outer):
        raw = F.pad(raw, outer, value=fill)
    result = kernel(raw, [window.stride for window in windows], inner, [window.dilation for window in windows])
    result = result[(..., *out_widths)]
    dims = [
        chosen(given, window.out_dim(dim))
        for window, dim, given in zip(windows, in_dims, per_axis(given_dims or None, count), strict=True)
    ]
    return result.reshape(*batch, *result.shape[1:]), dims
