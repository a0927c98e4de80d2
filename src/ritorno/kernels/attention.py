"""Attention on raw tensors of shape [..., positions, features]."""

import math

import torch
import torch.nn.functional as F

from ritorno.kernels.dropout import dropout as drop
from ritorno.kernels.eager import is_eager
from ritorno.kernels.shapes import broadcast_shapes


def attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *,
    scale: float,
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    causal: bool = False,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Fused attention. All inputs have the same rank, and their leading axes broadcast.

    `mask` (true where a key may be seen) and `bias` (added to the scaled scores) are [..., queries, keys].
    `causal` goes with no mask. A query that sees no key gives zeros.
    """
    if dropout and query.is_cpu:  # torch has no fused kernel for that, and its fallback is slower than ours
        return plain_attention(query, keys, values, scale=scale, mask=mask, bias=bias, causal=causal, dropout=dropout)
    if bias is not None:
        mask, causal = (_triangle(bias) if causal else mask), False
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    batch = query.shape[:-2]
    is_uniform = keys.shape[:-2] == batch == values.shape[:-2]
    if len(batch) == 2 and is_uniform:
        return F.scaled_dot_product_attention(query, keys, values, mask, dropout, causal, scale=scale)

    # The fast kernels want exactly [batch, heads, positions, features].
    batch = batch if is_uniform else broadcast_shapes(batch, keys.shape[:-2], values.shape[:-2])

    def four_axes(x: torch.Tensor) -> torch.Tensor:
        return x.expand(*batch, -1, -1).reshape(math.prod(batch[:-1]), math.prod(batch[-1:]), *x.shape[-2:])

    mask = None if mask is None else four_axes(mask)
    result = F.scaled_dot_product_attention(
        four_axes(query), four_axes(keys), four_axes(values), mask, dropout, causal, scale=scale
    )
    return result.reshape(*batch, *result.shape[-2:])


def plain_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *,
    scale: float,
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    causal: bool = False,
    dropout: float = 0.0,
) -> torch.Tensor:
    """`attention`, step by step."""
    scores = (query * scale) @ keys.mT
    if causal:
        mask = _triangle(scores)
    if bias is not None:
        scores = scores + bias
    if mask is not None:  # not -inf, which would make NaN of a row without keys
        scores = scores + ~mask * scores.new_full((), torch.finfo(scores.dtype).min / 2)
    weights = scores.softmax(-1)
    result = (drop(weights, dropout) if dropout else weights) @ values
    if mask is None or causal:
        return result
    sees = mask.any(-1, keepdim=True)
    return result if is_eager() and sees.is_cpu and sees.all() else result * sees


def _triangle(scores: torch.Tensor) -> torch.Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()


def distances_to_positions(scores: torch.Tensor) -> torch.Tensor:
    """From [..., Q, Q+K-1] by distance to [..., Q, K] by key: `result[i, j] = scores[i, j - i + Q - 1]`.

    Reading the rows with a stride that is one too short shifts each by one, so this is a view.
    """
    queries, distances = scores.shape[-2:]
    if queries <= 1:
        return scores
    if is_eager() and scores.is_contiguous():  # One view has a cheaper gradient than the two below.
        strides, start = (*scores.stride()[:-2], distances - 1, 1), scores.storage_offset() + queries - 1
        return scores.as_strided((*scores.shape[:-1], distances - queries + 1), strides, start)
    flat = scores.flatten(-2).narrow(-1, queries - 1, queries * (distances - 1))
    return flat.unflatten(-1, (queries, distances - 1))[..., : distances - queries + 1]


def shared_matmul(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """`rows @ columns`. If the columns go by the first batch axis at most, it takes fewer and larger products."""
    if rows.ndim <= 3 or torch.jit.is_tracing() or any(size != 1 for size in columns.shape[1:-2]):
        return rows @ columns
    return (rows.flatten(1, -2) @ columns.flatten(1, -2)).view(*rows.shape[:-1], columns.shape[-1])
