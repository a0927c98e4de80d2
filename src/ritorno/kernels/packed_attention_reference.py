"""Packed attention in plain torch. It pads the sequences, and drops the very weights that the kernels drop."""

from typing import Any

import torch
from torch import Tensor

_WORD = 2**32 - 1


def reference(
    options: tuple[Any, ...],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    position_queries: Tensor | None = None,
    position_encodings: Tensor | None = None,
) -> Tensor:
    """Return what `packed_attention` does, computed in float32. `seed`, the last option, is None without dropout."""
    q_offsets, k_offsets, q_width, k_width, scale, causal, dropout, seed = options
    i, j = torch.arange(q_width, device=q.device)[:, None], torch.arange(k_width, device=q.device)
    (q_rows, is_query), (k_rows, is_key) = _rows(q_offsets, q_width), _rows(k_offsets, k_width)
    with torch.autocast(q.device.type, enabled=False):
        scores = _pad(q, q_rows, is_query) @ _pad(k, k_rows, is_key).mT * scale
        if position_queries is not None and position_encodings is not None:
            by_distance = _pad(position_queries, q_rows, is_query) @ position_encodings.float().mT
            scores = scores + by_distance.gather(3, (j - i + q_width - 1).expand_as(scores))
        allowed = is_key[:, None, None, :] & (j <= i) if causal else is_key[:, None, None, :]
        weights = scores.masked_fill(~allowed, -1e30).softmax(3) * allowed
        if seed is not None:
            weights = weights * _kept(seed, q_rows, q.shape[1], k_width, dropout) / (1 - dropout)
        padded = (weights @ _pad(v, k_rows, is_key)).transpose(1, 2)
    result = padded.new_zeros(len(q), *padded.shape[2:])
    return result.index_put((q_rows[is_query],), padded[is_query]).to(torch.result_type(q, v))


def _rows(offsets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the row of each position [sequences, width], and whether the position is within its sequence."""
    rows = offsets[:-1, None] + torch.arange(width, device=offsets.device)
    return rows, rows < offsets[1:, None]


def _pad(x: Tensor, rows: Tensor, is_real: Tensor) -> Tensor:
    """Return [sequences, heads, width, features], with zeros as padding."""
    return torch.where(is_real[..., None, None], x[rows * is_real].float(), 0).transpose(1, 2)


def _kept(seed: Tensor, q_rows: Tensor, heads: int, k_width: int, dropout: float) -> Tensor:
    """Return the dropout mask [sequences, heads, queries, keys], from Philox 4x32 with 10 rounds."""
    quad = torch.arange(-(-k_width // 4), device=seed.device)
    head = torch.arange(heads, device=seed.device)[:, None, None]
    words = torch.broadcast_tensors(quad, q_rows[:, None, :, None], head, torch.zeros_like(seed))
    low_key, high_key = seed & _WORD, seed >> 32
    for _ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57  # They wrap around, and keep their 64 bits.
        mixed = (second >> 32) ^ words[1] ^ low_key, second, (first >> 32) ^ words[3] ^ high_key, first
        words = [word & _WORD for word in mixed]
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return torch.stack(words, -1).flatten(-2)[..., :k_width] >> 8 >= int(dropout * 2**24)
