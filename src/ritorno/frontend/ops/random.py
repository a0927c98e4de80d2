"""Random tensors and dropout. The distributions are RETURNN's, but the draws are not."""

from collections.abc import Sequence

import torch

from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.axes import axis_of
from ritorno.frontend.defaults import get_default_float_dtype, get_default_int_dtype
from ritorno.frontend.ops.create import zeros
from ritorno.frontend.ops.masking import as_dims
from ritorno.frontend.run_ctx import get_run_ctx
from ritorno.kernels.dropout import dropout as full_dropout
from ritorno.system.errors import UserError


def set_random_seed(seed: int) -> None:
    torch.manual_seed(seed)


def random_uniform(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    device: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    minval: Tensor | float | None = None,
    maxval: Tensor | float | None = None,
) -> Tensor:
    """From `minval` (0) up to but not including `maxval` (1)."""
    dtype = dtype or (get_default_int_dtype() if sparse_dim else get_default_float_dtype())
    result = zeros(dims, dtype=dtype, device=device, sparse_dim=sparse_dim, feature_dim=feature_dim)
    raw = result.raw_tensor
    if maxval is None and not raw.is_floating_point():
        raise UserError(f"rf.random_uniform needs `maxval` for {dtype}.")
    low, high = (
        limit.copy_compatible_to_dims_raw(dims).to(raw.device) if isinstance(limit, Tensor) else limit
        for limit in (0 if minval is None else minval, 1 if maxval is None else maxval)
    )
    if raw.is_floating_point():
        return result.with_raw(raw.uniform_() * (high - low) + low)
    offset = torch.rand(raw.shape, dtype=torch.float64, device=raw.device) * (high - low)
    return result.with_raw((offset.floor() + low).to(raw.dtype))


def random_normal(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    device: str | None = None,
    feature_dim: Dim | None = None,
    mean: float = 0.0,
    stddev: float = 1.0,
) -> Tensor:
    result = zeros(dims, dtype=dtype, device=device, feature_dim=feature_dim)
    result.raw_tensor.normal_(mean, stddev)
    return result


def dropout(
    source: Tensor, drop_prob: float, *, axis: Dim | Sequence[Dim] | bool | None = None, on_forward: bool = False
) -> Tensor:
    """In training, zero elements at random and scale up the rest. With `axis`, all other axes share one mask."""
    if isinstance(drop_prob, Tensor) or not 0 <= drop_prob < 1:
        raise UserError(f"A dropout rate is a number, at least 0 and below 1, not {drop_prob}.")
    if drop_prob == 0 or not (on_forward or get_run_ctx().is_train_flag_enabled(func=dropout)):
        return source
    raw = source.raw_tensor
    if axis is None or axis is False:
        return source.with_raw(full_dropout(raw, drop_prob))
    shape = [1] * raw.ndim
    for dim in as_dims(axis):  # type: ignore[arg-type]  # it refuses True
        index = axis_of(source.dims, dim)
        shape[index] = raw.shape[index]
    return source.with_raw(raw * raw.new_empty(shape).bernoulli_(1 - drop_prob).div_(1 - drop_prob))


def dropout_broadcast_default() -> bool:
    """Whether modules share one dropout mask over batch and time. They do unless `rf_dropout_broadcast` is off."""
    return behavior.switch("rf_dropout_broadcast") is not False
