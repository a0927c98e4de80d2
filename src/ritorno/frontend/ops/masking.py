"""Which frames are real. Masks take their width from the tensor, and are skipped where nothing is padded."""

from collections.abc import Sequence
from typing import Any

import torch

from ritorno.dims import Dim, Tensor
from ritorno.dims.axes import align, axis_of, union
from ritorno.dims.dim import bound, width_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.defaults import get_default_device
from ritorno.system.errors import DimError


def move(raw: torch.Tensor, device: Any) -> torch.Tensor:
    """`raw` on `device`. Only a copy to the host has to be waited for."""
    return raw if device is None else raw.to(device, non_blocking=str(device) != "cpu")


def length_mask(lengths: torch.Tensor, width: int) -> torch.Tensor:
    return torch.arange(width, device=lengths.device) < lengths.unsqueeze(-1)


def frame_mask(x: Tensor, dims: Sequence[Dim]) -> torch.Tensor | None:
    """Raw booleans that broadcast against `x`, true where none of `dims` is padding. None if none is anywhere."""
    raw, result = x.raw_tensor, None
    for dim in dims:
        width = raw.shape[axis_of(x.dims, dim)]
        if not dim.need_masking():
            continue
        sizes, extent = bound(dim)
        if not _has_dims(x, sizes.dims):
            raise DimError(f"The lengths of {dim!r} go by {list(sizes.dims)}, which {x!r} lacks.")
        if not extent.fills(width):
            mask = align(extent.mask(width, raw.device), (*sizes.dims, dim), x.dims)
            result = mask if result is None else result & mask
    return result


def masked(x: Tensor, value: float, dims: Sequence[Dim]) -> Tensor:
    """`x` with `value` on the padding of `dims`. An axis that all sequences share has no padding."""
    mask = frame_mask(x, [dim for dim in dims if dim.need_masking() and _has_dims(x, bound(dim)[0].dims)])
    return x.with_raw(x.raw_tensor if mask is None else fill_padding(x.raw_tensor, mask, value))


def fill_padding(raw: torch.Tensor, mask: torch.Tensor, value: float) -> torch.Tensor:
    """Keeps the dtype, whatever the type of `value`."""
    return torch.where(mask, raw, value if raw.is_floating_point() else raw.new_full((), value))


def sequence_mask(dims: Dim | Sequence[Dim], *, device: str | None = None) -> Tensor:
    """True where none of `dims` is padding."""
    dims = as_dims(dims)
    device = device or get_default_device()
    masks = [dim.get_mask(dim_order=_with_size_dims(dims), device=device) for dim in dims if dim.need_masking()]
    result_dims = union((), *(mask.dims for mask in masks))
    raw = torch.ones((), dtype=torch.bool, device=device)
    for mask in masks:
        raw = raw & mask.copy_compatible_to_dims_raw(result_dims)
    return wrap(raw, result_dims)


def count_elements(x: Tensor) -> Any:
    """The number of real elements in `x`. It is worked out where the lengths are, which is usually the host."""
    ragged = [dim for dim in x.dims if dim.need_masking()]
    if not ragged:
        return x.raw_tensor.numel()
    outer = union(*(bound(dim)[0].dims for dim in ragged))
    count: Any = 1
    for dim, size in zip(x.dims, x.raw_tensor.shape, strict=True):
        if dim not in outer:
            count = count * (dim.get_size_tensor().copy_compatible_to_dims_raw(outer).long() if dim in ragged else size)
    return masked(wrap(count, outer), 0, outer).raw_tensor.sum()


def as_dims(dims: Dim | Sequence[Dim]) -> tuple[Dim, ...]:
    if isinstance(dims, Dim):
        return (dims,)
    if not isinstance(dims, (tuple, list)):
        raise DimError(f"An axis is given as a Dim or a list of Dims, not as {dims!r}.")
    return tuple(dims)


def shape_of(dims: Sequence[Dim]) -> list[int]:
    return [width_of(dim) for dim in dims]


def _has_dims(x: Tensor, dims: Sequence[Dim]) -> bool:
    return all(dim in x.dims for dim in dims)


def _with_size_dims(dims: Sequence[Dim]) -> tuple[Dim, ...]:
    """`dims`, after any others that their lengths go by."""
    others = [other for dim in dims if dim.need_masking() for other in bound(dim)[0].dims if other not in dims]
    return union((), *([other] for other in others), dims)
