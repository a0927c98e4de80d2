"""Two Linears with dropout in between. A unit that the mask drops for all frames need not be computed."""

import math
from collections.abc import Callable

import torch

from ritorno.dims import Dim, Tensor
from ritorno.frontend.nn.linear import Linear, bias_of, in_by_out, project
from ritorno.frontend.ops import activation
from ritorno.frontend.ops.dropout import dropout
from ritorno.frontend.run_ctx import get_run_ctx
from ritorno.kernels.dropout import kept_units
from ritorno.kernels.mode import is_eager

FEWEST_FRAMES = 500  # With fewer, picking the weights costs more than it spares.

_BY_UNIT = [getattr(activation, name) for name in ("relu", "relu_square", "silu", "gelu", "sigmoid", "identity")]


def can_thin(x: Tensor, first: Linear, second: Linear, rate: float, *activations: Callable[[Tensor], Tensor]) -> bool:
    """Hooks and parametrizations change a module's class, so those still see every call."""
    is_plain = type(first) is Linear is type(second) and isinstance(x, Tensor) and is_eager()
    if not (is_plain and isinstance(rate, float) and 0 < rate < 1):
        return False
    frames = math.prod(x.get_dim(axis) for axis, dim in enumerate(x.dims) if dim != first.in_dim)
    pays = frames >= FEWEST_FRAMES and x.device == "cpu" and get_run_ctx().is_train_flag_enabled(func=dropout)
    return pays and all(each in _BY_UNIT for each in activations)


def thinned(x: Tensor, first: Linear, second: Linear, rate: float, act: Callable[[Tensor, Dim], Tensor]) -> Tensor:
    """`second(dropout(act(first(x), inner), rate, axis=inner))`, with the same mask.

    `first` gives one or more parts of the size of `second`'s input.
    """
    up, down = in_by_out(first), in_by_out(second)
    units, factors = kept_units(len(down), rate)
    columns = torch.cat([units + start for start in range(0, up.shape[1], len(down))])
    inner = Dim(len(units), name="kept")
    wide = inner if len(columns) == len(units) else Dim(len(columns), name="kept")
    up_bias = None if (bias := bias_of(first)) is None else bias[columns]
    up, down = up.gather(1, columns.expand(len(up), -1)), down.index_select(0, units) * factors.to(down.dtype)[:, None]
    x = act(project(x, first.in_dim, wide, up, up_bias), inner)
    return project(x, inner, second.out_dim, down, bias_of(second))
