"""Layers that rearrange, cut or pad axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch.nn.functional as F

import ritorno.frontend as rf
from ritorno.compat.network.axes import get_static_dim, rename
from ritorno.compat.network.layer import Layer
from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.dim import get_width
from ritorno.frontend.ops.windows import mask_for_windows
from ritorno.system.errors import ConfigError, DimError, short_repr


def split_dims(
    layer: Layer, *, axis: Any, dims: Sequence[int | Dim], pad_to_multiples: bool | None = None, pad_value: float = 0
) -> Tensor:
    """Split an axis into `dims`, of which one may be -1."""
    x = layer.input
    old = layer.get_axes(x).find_one(axis)
    sizes = [(size.dimension or -1) if isinstance(size, Dim) else size for size in dims]
    factor = math.prod(size for size in sizes if size > 0)
    rest = old.ceildiv_right(factor)
    new: list[Dim] = []
    for size in reversed(dims):
        if not isinstance(size, Dim):
            width = rest.dimension if size < 0 else size
            size = rest if width is None else get_static_dim(width, [*x.remaining_dims(old), *new])
        new.insert(0, size)
    if factor > 1 and (old.is_dynamic() if pad_to_multiples is None else pad_to_multiples):
        raw = mask_for_windows("window", x, [old], pad_value, None).raw_tensor
        amounts = [0, 0] * (raw.ndim - 1 - x.dims.index(old)) + [0, -raw.shape[x.dims.index(old)] % factor]
        x = x.with_raw(F.pad(raw, amounts, value=pad_value))
    return rf.split_dims(x, axis=old, dims=new)


def merge_dims(layer: Layer, *, axes: Any, keep_order: bool | None = None) -> Tensor:
    """Merge axes: with `keep_order` in the order of `axes`, and else in the order that they have."""
    x = layer.input
    own = layer.get_axes(x)
    dims = own.find(axes)
    if not (layer.run.behavior_version >= 6 if keep_order is None else keep_order):
        dims.sort(key=x.dims.index)
    if len(dims) <= 1:
        return x
    others = x.remaining_dims(dims)
    if own.feature in dims:
        x = x.copy_transpose([*others, *dims])
    is_static = all(dim.is_static() for dim in dims)
    out_dim = layer.make_features(math.prod(map(get_width, dims)), others) if is_static else layer.node.common.out_dim
    return rf.merge_dims(x, dims=dims, out_dim=out_dim)[0]


def squeeze(layer: Layer, *, axis: Any, enforce_batch_dim_axis: int | None = None, allow_no_op: bool = False) -> Tensor:
    x = layer.input
    axes = layer.get_axes(x)
    squeezed = [dim for dim in axes.own if dim.dimension == 1] if axis == "auto" else axes.find(axis)
    for dim in squeezed:
        x = rf.squeeze(x, dim)
    return x


def expand_dims(
    layer: Layer, *, axis: int | Literal["F", "f", "feature", "T", "t", "time", "spatial"], dim: int | Dim = 1
) -> Tensor:
    """Add an axis: as the new features, before the features, or at a position that counts from the batch axis."""
    x = layer.input
    axes = layer.get_axes(x)
    new = dim if isinstance(dim, Dim) else get_static_dim(dim, x.dims)
    if isinstance(axis, int):
        position = axis - 1 if axis >= 0 else len(axes.own) + 1 + axis
    elif axis.lower().startswith("f") or axes.feature is None:
        position = len(axes.own)
    else:
        position = len(axes.own) - 1
    if axis in ("T", "t", "time", "spatial") and axes.time is None and isinstance(dim, int):
        new = _make_time_dim(layer, dim)
    return x.copy_compatible_to_dims([*axes.batch, *axes.own[:position], new, *axes.own[position:]], unbroadcast=True)


def _make_time_dim(layer: Layer, width: int) -> Dim:
    """Return a dynamic dim in which all sequences have `width` frames, since only such a dim counts as the time."""
    return Dim(rf.full(dims=[layer.run.batch], fill_value=width, dtype="int32", device="cpu"), name="time")


def reinterpret_data(
    layer: Layer,
    *,
    size_base: Tensor | None = None,
    set_axes: Mapping[str, Any] | None = None,
    set_dim_tags: Any = None,
    set_sparse: bool | None = None,
    set_sparse_dim: int | Dim | None = None,
    increase_sparse_dim: int | None = None,
    enforce_batch_major: bool = False,
    enforce_time_major: bool = False,
) -> Tensor:
    """Give the input other lengths, roles or classes. The order of the batch and the time axis has no meaning here."""
    x = layer.input
    for role, description in (set_axes or {}).items():
        x = _set_role(layer, x, role.upper()[:1], description)
    if size_base is not None:
        for old, new in zip(layer.get_axes(x).dynamic, layer.get_axes(size_base).dynamic, strict=False):
            x = rf.replace_dim_v2(x, in_dim=old, out_dim=new)
    for description, new in dict(set_dim_tags or {}).items():
        x, _ = rf.replace_dim(x, in_dim=layer.get_axes(x).find_one(description), out_dim=new)
    classes = x.sparse_dim
    if set_sparse_dim is not None:
        classes = set_sparse_dim if isinstance(set_sparse_dim, Dim) else get_static_dim(set_sparse_dim)
    if increase_sparse_dim and classes:
        classes = get_static_dim(get_width(classes) + increase_sparse_dim)
    if set_sparse and classes is None:
        raise ConfigError("set_sparse needs set_sparse_dim, the number of classes.")
    if set_sparse is False:
        classes = None
    if classes != x.sparse_dim:
        x = x.with_raw(x.raw_tensor)
        x.sparse_dim = classes
    return x


def _set_role(layer: Layer, x: Tensor, role: str, description: Any) -> Tensor:
    """Make an axis the features by moving it to the end, or the time by moving it to the front."""
    axes = layer.get_axes(x)
    if role not in ("F", "T") or description is None:
        raise ConfigError(f"set_axes can only name the axes of 'F' and 'T', not {role!r}: {short_repr(description)}.")
    dim = axes.find_one(description)
    others = [other for other in axes.own if other != dim]
    if role == "F":
        return x.copy_transpose([*axes.batch, *others, dim])
    x = x.copy_transpose([*axes.batch, dim, *others])
    return x if dim.is_dynamic() else rename(x, {dim: _make_time_dim(layer, get_width(dim))})


def slice_axis(
    layer: Layer,
    *,
    axis: Any,
    slice_start: int | None = None,
    slice_end: int | None = None,
    slice_step: int | None = None,
) -> Tensor:
    x = layer.input
    old = _find_axis_in_any_layout(layer, axis)[0]
    if old.dimension is None:
        result, new = rf.slice(x, axis=old, start=slice_start, end=slice_end, step=slice_step)
        return result.copy_transpose([new if dim == old else dim for dim in x.dims])
    kept = range(old.dimension)[slice_start:slice_end:slice_step]
    new = layer.make_features(len(kept), x.remaining_dims(old))
    indices = rf.range_over_dim(new, dtype="int64", device=str(layer.run.device)).raw_tensor * kept.step + kept.start
    position = x.dims.index(old)
    return x.with_raw(x.raw_tensor.index_select(position, indices), (*x.dims[:position], new, *x.dims[position + 1 :]))


def _find_axis_in_any_layout(layer: Layer, description: Any) -> list[Dim]:
    """Return the input's dims by `description`. RETURNN's axes 0 and 1 may be the batch or the time."""
    items = description if isinstance(description, list | tuple) else [description]
    if any(isinstance(item, int) and item in (0, 1) for item in items):
        raise DimError(f"the axis {description} depends on TensorFlow's layout. Name it, such as 'T' or 'F'.")
    return layer.get_axes(layer.input).find(description)


def pad(
    layer: Layer,
    *,
    axes: Any,
    padding: Any,
    value: float = 0,
    mode: str = "constant",
    handle_dynamic_dims: bool | None = None,
) -> Tensor:
    """Pad axes. `padding` is one amount, a pair for the two sides, or a list of such pairs."""
    dims = _find_axis_in_any_layout(layer, axes)
    if isinstance(padding, int):
        padding = padding, padding
    amounts = [tuple(padding)] * len(dims) if isinstance(padding[0], int) else [tuple(pair) for pair in padding]
    mode = mode.lower().replace("replication", "replicate")
    if handle_dynamic_dims is None:
        handle_dynamic_dims = layer.run.behavior_version >= 21 or behavior.has_fix("pad_each_sequence")
    fill = value if mode == "constant" else None
    return rf.pad(
        layer.input, axes=dims, padding=amounts, mode=mode, value=fill, handle_dynamic_dims=handle_dynamic_dims
    )[0]


def prefix_in_time(layer: Layer, *, axis: Any = "T", prefix: float = 0, repeat: int = 1) -> Tensor:
    return pad(layer, axes=axis, padding=(repeat, 0), value=prefix)


def postfix_in_time(layer: Layer, *, axis: Any = "T", postfix: float = 0, repeat: int = 1) -> Tensor:
    dims = layer.get_axes(layer.input).find(axis)
    return rf.pad(layer.input, axes=dims, padding=[(0, repeat)], value=postfix, handle_dynamic_dims=True)[0]


def hdf_dump(layer: Layer, *, filename: Any, labels: Sequence[str] | None = None) -> Tensor:
    """Return the input. The task "forward" writes it to `filename`."""
    return layer.input


LAYERS: dict[str, Callable[..., Tensor]] = {
    "split_dims": split_dims,
    "merge_dims": merge_dims,
    "squeeze": squeeze,
    "expand_dims": expand_dims,
    "reinterpret_data": reinterpret_data,
    "slice": slice_axis,
    "pad": pad,
    "prefix_in_time": prefix_in_time,
    "postfix_in_time": postfix_in_time,
    "hdf_dump": hdf_dump,
}
