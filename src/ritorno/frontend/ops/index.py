"""Ops that pick elements."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ritorno.dims import Dim, Tensor
from ritorno.dims.axes import align, axis_of
from ritorno.dims.dim import bound, width_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.ops.binary import combine_bc, maximum
from ritorno.frontend.ops.create import convert_to_tensor, range_over_dim
from ritorno.frontend.ops.masking import move, shape_of
from ritorno.frontend.ops.shape import chosen, replaced, with_new_dim
from ritorno.system.errors import DimError, UserError


def gather(source: Tensor, *, indices: Tensor | int, axis: Dim | None = None, clip_to_valid: bool = False) -> Tensor:
    """`source[indices]` along `axis`. Dims that both have are matched, and the others of `indices` replace `axis`."""
    axis = axis or getattr(indices, "sparse_dim", None)
    if axis is None:
        raise DimError(f"rf.gather needs `axis`, because the indices {indices!r} have no sparse_dim.")
    position, raw = axis_of(source.dims, axis), source.raw_tensor
    if isinstance(indices, int) and not clip_to_valid:
        return source.with_raw(raw.select(position, indices), replaced(source.dims, position))
    indices = convert_to_tensor(indices, device=source.device)
    if clip_to_valid:
        last = axis.get_size_tensor_or_int(device=source.device) - 1
        indices = maximum(combine_bc(indices, "min", last), 0)

    others = replaced(source.dims, position)
    own = [dim for dim in indices.dims if dim not in others]
    dims = replaced(source.dims, position, *own)
    index = indices.raw_tensor.long()
    before, after = raw.shape[:position], raw.shape[position + 1 :]
    own_shape = [size for dim, size in zip(indices.dims, index.shape, strict=True) if dim in own]
    if len(own) < len(indices.dims):
        index = align(index, indices.dims, dims).expand(*before, *own_shape, *after)
        result = raw.gather(position, index.reshape(*before, math.prod(own_shape), *after))
    elif position == 0 and raw.ndim == 2 and own:
        result = F.embedding(index, raw)
    else:
        result = raw.movedim(position, 0)[index.flatten()].movedim(0, position)
    return source.with_raw(result.reshape([*before, *own_shape, *after]), dims)


def slice(
    source: Tensor,
    *,
    axis: Dim,
    start: Tensor | int | None = None,
    end: Tensor | int | None = None,
    size: Tensor | Dim | int | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """A part of an axis. Tensors give each sequence its own bounds, and negative ints count from its own end."""
    if size is not None and end is not None:
        raise UserError("rf.slice takes `end` or `size`, not both.")
    position = axis_of(source.dims, axis)
    start = 0 if start is None else start
    if isinstance(start, int) and start < 0:
        if size is None and isinstance(end or 0, int) and (end or 0) <= 0:
            size, end = (end or 0) - start, None
        start += axis.get_size_tensor_or_int()
    if size is None and isinstance(start, int) and (end is None or (isinstance(end, int) and end < 0)):
        size = axis.sub_left(start) + (end or 0)
    elif size is None:
        if end is None or (isinstance(end, int) and end < 0):
            end = axis.get_size_tensor_or_int() + (end or 0)
        size = end - start
    out_dim = chosen(out_dim, size if isinstance(size, Dim) else Dim(size, name="slice"))
    if isinstance(start, Tensor):
        indices = combine_bc(start, "+", range_over_dim(out_dim, device=source.device))
        return gather(source, indices=indices, axis=axis, clip_to_valid=True), out_dim
    raw = source.raw_tensor
    start, width = min(start, raw.shape[position]), width_of(out_dim)
    if start + width > raw.shape[position]:
        raise DimError(f"Cannot take {out_dim!r} from position {start} of {axis!r}: that is past its end.")
    return with_new_dim(source, raw.narrow(position, start, width), position, out_dim), out_dim


def last_frame_position_of_dim(dim: Dim, *, device: str | None = None) -> Tensor | int:
    last = maximum(dim.get_size_tensor_or_int(device=device) - 1, 0)
    if isinstance(last, Tensor):
        last.sparse_dim = dim
    return last


def pack_padded(
    source: Tensor, *, dims: Sequence[Dim], enforce_sorted: bool = False, out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """Only the real frames of `dims`, one after another, on a new first axis."""
    if enforce_sorted:
        raise UserError("rf.pack_padded does not support enforce_sorted=True.")
    rest = source.remaining_dims(dims)
    raw = source.copy_compatible_to_dims_raw([*dims, *rest])
    index = _real_positions(dims, raw.shape[: len(dims)])
    out_dim = chosen(out_dim, Dim(wrap(torch.full((), len(index)), ()), name="packed"))
    packed = raw.flatten(0, len(dims) - 1)
    if len(index) < len(packed):
        packed = packed.index_select(0, move(index, raw.device))
    return source.with_raw(packed, (out_dim, *rest)), out_dim


def pad_packed(source: Tensor, *, in_dim: Dim, dims: Sequence[Dim]) -> Tensor:
    """The reverse of `pack_padded`, with zeros as padding."""
    rest = source.remaining_dims(in_dim)
    raw = source.copy_compatible_to_dims_raw([in_dim, *rest])
    shape = shape_of(dims)
    index = move(_real_positions(dims, shape), raw.device)
    padded = raw.new_zeros(math.prod(shape), *raw.shape[1:]).index_copy(0, index, raw)
    return source.with_raw(padded.unflatten(0, shape), (*dims, *rest))


def _real_positions(dims: Sequence[Dim], shape: Sequence[int]) -> torch.Tensor:
    """Flat indices, found on the host, so that nothing waits for the device to count them."""
    mask = torch.ones(list(shape), dtype=torch.bool)
    for dim, width in zip(dims, shape, strict=True):
        if dim.need_masking():
            sizes, extent = bound(dim)
            mask = mask & align(extent.mask(width, "cpu"), (*sizes.dims, dim), dims)
    return mask.flatten().nonzero().squeeze(1)
