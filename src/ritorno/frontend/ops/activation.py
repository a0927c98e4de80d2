"""Functions of each element, and those that normalise or gate one axis."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ritorno.dims import Dim, Tensor
from ritorno.dims.axes import axis_of
from ritorno.frontend.ops.masking import frame_mask
from ritorno.frontend.ops.shape import feature_dim_of, split


def _elementwise(name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Tensor], Tensor]:
    def op(a: Tensor) -> Tensor:
        return a.with_raw(function(a.raw_tensor))

    op.__name__ = op.__qualname__ = name  # build_dict and pickle find it by this name
    return op


abs = _elementwise("abs", torch.abs)
cos = _elementwise("cos", torch.cos)
exp = _elementwise("exp", torch.exp)
gelu = _elementwise("gelu", F.gelu)
log = _elementwise("log", torch.log)
log_sigmoid = _elementwise("log_sigmoid", F.logsigmoid)
logical_not = _elementwise("logical_not", torch.logical_not)
relu = _elementwise("relu", torch.relu)
rsqrt = _elementwise("rsqrt", torch.rsqrt)
sigmoid = _elementwise("sigmoid", torch.sigmoid)
silu = swish = _elementwise("silu", F.silu)
sin = _elementwise("sin", torch.sin)
sqrt = _elementwise("sqrt", torch.sqrt)
square = _elementwise("square", torch.square)
tanh = _elementwise("tanh", torch.tanh)


def identity(x: Tensor) -> Tensor:
    return x


def relu_square(x: Tensor) -> Tensor:
    return square(relu(x))


def safe_log(a: Tensor, *, eps: float | None = None) -> Tensor:
    """`log(max(a, eps))`. By default, `eps` is the smallest positive number of the dtype."""
    limits = torch.finfo(a.raw_tensor.dtype)
    return a.with_raw(a.raw_tensor.clamp(min=limits.tiny * limits.eps if eps is None else eps).log())


def softmax(a: Tensor, *, axis: Dim, use_mask: bool = True) -> Tensor:
    return a.with_raw(_padding_to_minus_inf(a, axis, use_mask).softmax(axis_of(a.dims, axis)))


def log_softmax(a: Tensor, *, axis: Dim, use_mask: bool = True) -> Tensor:
    return a.with_raw(_padding_to_minus_inf(a, axis, use_mask).log_softmax(axis_of(a.dims, axis)))


def gating(
    x: Tensor,
    *,
    axis: Dim | None = None,
    gate_func: Callable[[Tensor], Tensor] = sigmoid,
    act_func: Callable[[Tensor], Tensor] = identity,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """`act_func(first half) * gate_func(second half)` of the axis."""
    axis = axis or feature_dim_of(x, "axis")
    out_dim = out_dim or axis.div_left(2)
    content, gate = split(x, axis=axis, out_dims=[out_dim, out_dim])
    if gate_func is sigmoid and act_func is identity:
        return content.with_raw(F.glu(x.raw_tensor, axis_of(x.dims, axis))), out_dim
    return act_func(content) * gate_func(gate), out_dim


def _padding_to_minus_inf(x: Tensor, axis: Dim, use_mask: bool) -> torch.Tensor:
    mask = frame_mask(x, [axis]) if use_mask else None
    return x.raw_tensor if mask is None else torch.where(mask, x.raw_tensor, -torch.inf)
