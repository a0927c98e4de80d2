"""Ops that make an axis longer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.axes import axis_of, union
from ritorno.dims.dim import width_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.ops.binary import combine_bc, where
from ritorno.frontend.ops.create import convert_to_tensor
from ritorno.frontend.ops.index import gather
from ritorno.frontend.ops.shape import chosen, replaced, unpadded_dim, with_new_dim
from ritorno.system.errors import DimError, UserError


def pad(
    source: Tensor,
    *,
    axes: Sequence[Dim],
    padding: Sequence[tuple[Dim | int, Dim | int]],
    out_dims: Sequence[Dim] | None = None,
    mode: str = "constant",
    value: Tensor | float | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Put `value` before and after each axis: after each sequence's own end, unless `handle_dynamic_dims` is off."""
    if mode != "constant":
        raise UserError(f'rf.pad does not support mode={mode!r} yet, only "constant".')
    value = 0 if value is None else value
    if len(padding) != len(axes) or len(out_dims or axes) != len(axes):
        raise UserError(f"rf.pad needs one (before, after) pair, and one out dim if any, for each of {list(axes)}.")
    result, new_dims = source, []
    for index, (dim, (left, right)) in enumerate(zip(axes, padding, strict=True)):
        before, after = _amount(left), _amount(right)
        axis, raw = axis_of(result.dims, dim), result.raw_tensor
        width = raw.shape[axis]
        ragged_end = after > 0 and dim.need_masking()
        each = ragged_end and (
            behavior.is_on("pad_each_sequence") if handle_dynamic_dims is None else handle_dynamic_dims
        )
        natural = left + dim + right if each or not ragged_end else unpadded_dim(before + width + after, "pad")
        out_dim = chosen(out_dims[index] if out_dims else None, natural)

        amounts = [0, 0] * (raw.ndim - 1 - axis) + [before, after]
        raw = F.pad(raw, amounts, value=0 if isinstance(value, Tensor) else value)
        feature_dim = out_dim if result.feature_dim == dim else result.feature_dim
        result = wrap(raw, replaced(result.dims, axis, out_dim), feature_dim, result.sparse_dim)
        if each or isinstance(value, Tensor):
            position = wrap(torch.arange(-before, width + after, device=raw.device), (out_dim,))
            end = dim.get_size_tensor(device=result.device) if each else width
            result = where(combine_bc(position, "<", end) & (position >= 0), result, value)
        if before and isinstance(value, Tensor) and value.dims:  # RETURNN's order: the value's dims lead
            order = list(union(value.dims, result.remaining_dims(out_dim)))
            order.insert(len(value.dims) if value.feature_dim is None else order.index(value.feature_dim), out_dim)
            result = wrap(result.copy_compatible_to_dims_raw(order), tuple(order), value.feature_dim, result.sparse_dim)
        new_dims.append(out_dim)
    return result, new_dims


def shift_right(source: Tensor, *, axis: Dim, pad_value: Tensor | float, amount: int = 1) -> Tensor:
    """Move each sequence later by `amount` frames. Its length stays, so its last frames drop out."""
    padded, (longer,) = pad(source, axes=[axis], padding=[(amount, 0)], value=pad_value)
    position = axis_of(padded.dims, longer)
    raw = padded.raw_tensor.narrow(position, 0, padded.raw_tensor.shape[position] - amount)
    return with_new_dim(padded, raw, position, axis)


def concat(
    *sources: tuple[Tensor, Dim],
    allow_broadcast: bool = False,
    out_dim: Dim | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, Dim]:
    """Join (tensor, dim) pairs along their dims, with no padding in between unless `handle_dynamic_dims` is off."""
    first, first_dim = sources[0]
    axis = axis_of(first.dims, first_dim)
    sizes = {other: size for x, _ in sources for other, size in zip(x.dims, x.raw_tensor.shape, strict=True)}
    others = union(*(x.remaining_dims(dim) for x, dim in sources))
    parts = []
    for x, dim in sources:
        if not allow_broadcast and len(x.dims) <= len(others):
            raise DimError(f"To be joined, {x!r} needs all of {list(others)}, or else allow_broadcast=True.")
        dims = (*others[:axis], dim, *others[axis:])
        parts.append(x.copy_compatible_to_dims_raw(dims).expand([-1 if d is dim else sizes[d] for d in dims]))
    raw = torch.cat(parts, axis)

    has_gaps = any(dim.need_masking() for _, dim in sources[:-1])
    total: Any = sum(dim for _, dim in sources)
    joined_dim = unpadded_dim(raw.shape[axis], "concat") if has_gaps else chosen(out_dim, total)
    feature_dim = None if first.feature_dim == first_dim else first.feature_dim
    joined = wrap(raw, (*others[:axis], joined_dim, *others[axis:]), feature_dim, first.sparse_dim)
    if not has_gaps:
        return joined, joined_dim
    if handle_dynamic_dims is False:
        out_dim = chosen(out_dim, joined_dim)
        return joined.with_raw(raw, replaced(joined.dims, axis, out_dim)), out_dim

    # Each output position reads from further right by the padding of all the parts that end before it.
    out_dim = chosen(out_dim, total)
    position = index = wrap(torch.arange(width_of(out_dim), device=raw.device), (out_dim,))
    end = convert_to_tensor(0, device=joined.device)
    for (_, dim), part in zip(sources[:-1], parts, strict=False):
        length = dim.get_size_tensor(device=joined.device)
        end = combine_bc(end, "+", length)
        index = combine_bc(index, "+", combine_bc(position, ">=", end) * (part.shape[axis] - length))
    joined.feature_dim = None  # as in RETURNN, where it decides the axis order of later ops
    return gather(joined, indices=index, axis=joined_dim, clip_to_valid=True), out_dim


def cum_concat_step(
    source: Tensor, *, prev_accum: Tensor, axis: Dim, out_spatial_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """Append the one frame `source` to each sequence of `prev_accum`."""
    one = Dim(1, name="step")
    step = source.with_raw(source.raw_tensor.unsqueeze(0), (one, *source.dims))
    joined, longer = concat((prev_accum, axis), (step, one), allow_broadcast=True, out_dim=out_spatial_dim or axis + 1)
    return prev_accum.with_raw(joined.raw_tensor, joined.dims), longer


def _amount(amount: Dim | int) -> int:
    if isinstance(amount, Dim) and not amount.need_masking():
        return width_of(amount)
    if isinstance(amount, int) and amount >= 0:
        return amount
    raise UserError(f"rf.pad takes amounts that are the same for all sequences and not negative, not {amount!r}.")
