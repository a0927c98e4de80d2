"""Ops on two or three tensors, which are lined up by their dims."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ritorno.dims import Dim, Tensor
from ritorno.dims.axes import align, same_axes, union
from ritorno.dims.tensor import wrap
from ritorno.frontend.ops.create import convert_to_tensor
from ritorno.frontend.ops.masking import move
from ritorno.system.errors import DimError, UserError, brief, did_you_mean


def _on_tensors(function: Callable[..., torch.Tensor]) -> Callable[[Any, Any], torch.Tensor]:
    """For torch functions that take no Python numbers."""
    return lambda a, b: function(torch.as_tensor(a), torch.as_tensor(b))


_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    **_COMPARISONS,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "maximum": _on_tensors(torch.maximum),
    "minimum": _on_tensors(torch.minimum),
    "logical_and": _on_tensors(torch.logical_and),
    "logical_or": _on_tensors(torch.logical_or),
}
_SYMBOLS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "max": "maximum",
    "min": "minimum",
}


def binary(a: Any, kind: str, b: Any, *, broadcast: bool = False, dim_order: Sequence[Dim] | None = None) -> Tensor:
    """What `a + b` and its like call. One side may be a scalar. The side that has all the dims sets their order."""
    function = _FUNCTIONS[kind]
    if not isinstance(b, Tensor):
        a = a if isinstance(a, Tensor) else convert_to_tensor(a)
        result = a.with_raw(function(a.raw_tensor, _scalar(b)))
    elif not isinstance(a, Tensor):
        result = b.with_raw(function(_scalar(a), b.raw_tensor))
    else:
        dims, x, y = a.dims, a.raw_tensor, b.raw_tensor
        if dim_order or not same_axes(dims, b.dims):
            dims = _joint_dims([a, b], union(dims, b.dims), broadcast)
            if len(b.dims) == len(dims) > len(a.dims):
                dims = b.dims
            if dim_order:
                dims = union([dim for dim in dim_order if dim in dims], dims)
            x, y = _aligned([a, b], dims)
        feature_dim = _agreed(a.feature_dim, b.feature_dim)
        result = wrap(function(x, y), dims, feature_dim, None if feature_dim else _agreed(a.sparse_dim, b.sparse_dim))
    if kind in _COMPARISONS:
        result.sparse_dim = None
    return result


def combine(
    a: Any,
    kind: str,
    b: Any,
    *,
    allow_broadcast_all_sources: bool | None = None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """`kind` is a symbol such as "+" or "<", or a name such as "maximum"."""
    kind = _SYMBOLS.get(kind, kind)
    if kind not in _FUNCTIONS:
        raise UserError(f"There is no operation {kind!r}. {did_you_mean(kind, _FUNCTIONS)}")
    return binary(a, kind, b, broadcast=bool(allow_broadcast_all_sources), dim_order=dim_order)


def combine_bc(a: Any, kind: str, b: Any, *, dim_order: Sequence[Dim] | None = None) -> Tensor:
    """`combine`, where the result may have more dims than either side."""
    return combine(a, kind, b, allow_broadcast_all_sources=True, dim_order=dim_order)


compare, compare_bc = combine, combine_bc


def logical_and(a: Tensor, b: Tensor) -> Tensor:
    return binary(a, "logical_and", b)


def logical_or(a: Tensor, b: Tensor) -> Tensor:
    return binary(a, "logical_or", b)


def maximum(a: Any, b: Any, *other_tensors: Any) -> Any:
    return _extreme("maximum", max, [a, b, *other_tensors])


def minimum(a: Any, b: Any, *other_tensors: Any) -> Any:
    return _extreme("minimum", min, [a, b, *other_tensors])


def where(cond: Any, true_: Any, false_: Any, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """The result has the dtype of the first branch that is a Tensor, and the axis order of the largest input."""
    cond = convert_to_tensor(cond)
    dtype = next((branch.dtype for branch in (true_, false_) if isinstance(branch, Tensor)), None)
    devices = [x.device for x in (cond, true_, false_) if isinstance(x, Tensor) and not x.raw_tensor.is_cpu] or ["cpu"]
    cond = convert_to_tensor(cond, device=devices[0])
    true_, false_ = (convert_to_tensor(branch, dtype=dtype, device=devices[0]) for branch in (true_, false_))
    inputs = [true_, false_, cond]
    ranks = [len(x.dims) for x in inputs]
    order = list(inputs[ranks.index(max(ranks))].dims)
    for dim in union(order, *(x.dims for x in inputs))[len(order) :]:
        times = [axis + 1 for axis, other in enumerate(order) if other.is_dynamic() and not other.is_batch_dim()]
        order.insert(0 if dim.is_batch_dim() else times[-1] if dim.is_dynamic() and times else len(order), dim)
    dims = _joint_dims(inputs, tuple(order), allow_broadcast_all_sources)
    yes, no, condition = _aligned(inputs, dims)
    feature_dim, sparse_dim = true_.feature_dim or false_.feature_dim, true_.sparse_dim or false_.sparse_dim
    return wrap(torch.where(condition, yes, no), dims, feature_dim, sparse_dim)


def _extreme(kind: str, on_numbers: Callable[..., Any], values: list[Any]) -> Any:
    if not any(isinstance(value, Tensor) for value in values):
        return on_numbers(values)
    values.sort(key=lambda value: not isinstance(value, Tensor))
    return functools.reduce(lambda a, b: binary(a, kind, b), values)


def _joint_dims(inputs: list[Tensor], dims: tuple[Dim, ...], broadcast: bool) -> tuple[Dim, ...]:
    # An outer product that nobody asked for is nearly always two dims that were meant to be one.
    if not broadcast and all(len(x.dims) < len(dims) for x in inputs):
        names = [dim.name for dim in dims]
        twice = [name for name in names if name and names.count(name) > 1]
        raise DimError(
            f"Neither of {' and '.join(map(repr, inputs))} has all the dims of the other. "
            + (
                f"There are two separately made dims called {twice[0]!r}: use one Dim object for both. "
                if twice
                else ""
            )
            + "For an outer product, use rf.combine_bc or allow_broadcast_all_sources=True."
        )
    return dims


def _aligned(inputs: list[Tensor], dims: tuple[Dim, ...]) -> list[Any]:
    """Lengths live on the host, so they follow the other inputs to their device."""
    raws = [align(x.raw_tensor, x.dims, dims) if x.dims else x.raw_tensor for x in inputs]
    devices = [raw.device for raw in raws if not getattr(raw, "is_cpu", True)]
    return [move(raw, devices[0]) if raw.ndim else raw for raw in raws] if devices else raws


def _agreed(first: Dim | None, second: Dim | None) -> Dim | None:
    return second if first is None else first if second is None or first is second or first == second else None


def _scalar(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0:
        return value
    raise DimError(f"Cannot combine a Tensor with {brief(value)}. Give it dims: rf.convert_to_tensor(value, dims=...).")
