"""Dot-product attention between Tensors with any further dims."""

import math

import torch

from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.axes import align, axis_of, union
from ritorno.dims.dim import bound
from ritorno.dims.tensor import wrap
from ritorno.frontend.ops.dropout import dropout
from ritorno.frontend.ops.masking import fill_padding, frame_mask, is_ragged, masked
from ritorno.frontend.run_ctx import get_run_ctx
from ritorno.frontend.unpadded import by_head, is_packed
from ritorno.kernels.attention import attention

__all__ = ["dot_attention"]


def dot_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    key_dim: Dim,
    axis: Dim,
    att_dropout: float = 0.0,
    att_dropout_broadcast: bool | None = None,
    causal_query_spatial_dim: Dim | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query . keys * scale) . values` over the real frames of `axis`, which `query` may have too.

    The result has the dims that the query shares with the keys, then its others, then those of the values alone.
    """
    return attend(
        query,
        *without_padding(axis, keys, values),
        key_dim=key_dim,
        axis=axis,
        dropout_rate=att_dropout,
        dropout_broadcast=att_dropout_broadcast,
        causal_dim=causal_query_spatial_dim,
        scale=scale,
    )


def without_padding(axis: Dim, *tensors: Tensor) -> list[Tensor]:
    """Keys and values with zeros as padding. A weight of 0 does not hide an infinity or a NaN."""
    first = tensors[0]
    if all(x._frames is None and x.dims[:-1] == first.dims[:-1] for x in tensors) and first.dims[-1] != axis:
        mask = frame_mask(first, [axis]) if is_ragged(first, axis) else None  # one for all
        if mask is None or mask.shape[-1] == 1:
            return [x.with_raw(fill_padding(x.raw_tensor, mask, 0)) for x in tensors]
    return [x.zeroed() if is_packed(x) and x.is_current() else masked(x, 0, [axis]) for x in tensors]


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    key_dim: Dim,
    axis: Dim,
    dropout_rate: float,
    dropout_broadcast: bool | None,
    causal_dim: Dim | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`dot_attention`, with a `bias` on the scaled scores whose last axis stands for the keys' positions.

    The padding of the keys and values must be finite.
    """
    key_batch = keys.remaining_dims([axis, key_dim])
    query_dims = query.remaining_dims(key_dim)
    if causal_dim is None:
        rows = [dim for dim in query_dims if dim not in key_batch]
    else:
        rows = [query.dims[axis_of(query.dims, causal_dim)]]
    batch = union([dim for dim in query_dims if dim not in rows], key_batch)
    columns = [dim for dim in values.remaining_dims(axis) if dim not in batch]

    if not (dropout_rate and get_run_ctx().is_train_flag_enabled(func=dropout)):
        dropout_rate = 0.0
    elif attention_dropout_is_shared() if dropout_broadcast is None else dropout_broadcast:
        # To drop a position's weight for all queries is to drop its value.
        values, dropout_rate = dropout(values, dropout_rate, axis=axis), 0.0

    q = by_head(query, [*batch, *rows, key_dim])
    k = by_head(keys, [*batch, axis, key_dim])
    v = by_head(values, [*batch, axis, *columns])
    rank = len(batch)
    row_shape, column_shape = q.shape[rank:-1], v.shape[rank + 1 :]

    def by_row(raw: torch.Tensor, dims: tuple[Dim, ...]) -> torch.Tensor:
        """From [*dims, n] to [*batch, all rows in one or 1, n]."""
        raw = align(raw, (*dims, key_dim), (*batch, *rows, key_dim))
        if len(rows) == 1:
            return raw
        if any(dim in dims for dim in rows):
            raw = raw.expand(*raw.shape[:rank], *row_shape, -1)
        return raw.reshape(*raw.shape[:rank], math.prod(raw.shape[rank:-1]), raw.shape[-1])

    mask = None
    if causal_dim is None and axis.need_masking():  # in causal attention, a real frame sees no padding anyway
        sizes, extent = bound(axis)
        if not extent.fills(k.shape[-2]):
            mask = by_row(extent.mask(k.shape[-2], k.device), sizes.dims)
    result = attention(
        by_row(q, (*batch, *rows)),
        k,
        v if len(columns) == 1 else v.reshape(*v.shape[: rank + 1], math.prod(column_shape)),
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        mask=mask,
        bias=None if bias is None else by_row(bias.raw_tensor, bias.dims[:-1]),
        causal=causal_dim is not None,
        dropout=dropout_rate,
    )
    if len(rows) != 1 or len(columns) != 1:
        result = result.reshape([*result.shape[:rank], *row_shape, *column_shape])
    return wrap(result, (*batch, *rows, *columns), values.feature_dim if values.feature_dim in columns else None)


def attention_dropout_is_shared() -> bool:
    """Whether all queries share one dropout mask, as the config's switches or else its behaviour version have it."""
    general = behavior.switch("rf_dropout_broadcast")
    if general is not None and behavior.switch("rf_att_dropout_broadcast") is None:
        return general
    return not behavior.is_on("separate_attention_dropout")
