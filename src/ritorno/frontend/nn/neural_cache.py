"""`NeuralCache`, with which a language model copies from its context."""

from collections.abc import Sequence

from ritorno.dims import Dim, Tensor, single_step_dim
from ritorno.dims.dim import get_width
from ritorno.frontend.nn.block import as_dim
from ritorno.frontend.nn.linear import Embedding, Linear
from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.norm import RMSNorm
from ritorno.frontend.nn.self_attention import (
    CausalSelfAttentionState,
    QueryPositions,
    extend_kv_cache,
    limit_keys_per_query,
)
from ritorno.frontend.nn.state import State
from ritorno.frontend.ops.attention import dot_attention
from ritorno.frontend.ops.create import zeros
from ritorno.frontend.ops.pad import shift_right

__all__ = ["NeuralCache"]

_SHARPNESS = 1.5  # Scores are larger than in self-attention, so that an untrained cache prefers equal contexts.


class NeuralCache(Module):
    """Looks up which labels followed earlier hidden states like the current one (Grave et al., 2017).

    It is one causal attention head of the size `key_dim`. Queries and keys are the same normalised projection of the
    hidden states, and a key's value is the embedding of the next label. So it copies names and phrases from the start
    of a training, whereas self-attention needs much text to learn that. It uses no positions, so it also works on
    longer sequences than it was trained on. Unlike in the paper, its output is features, and is trained with the model.
    """

    def __init__(self, in_dim: Dim, label_dim: Dim, out_dim: Dim, *, key_dim: Dim | int = 64) -> None:
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.key_dim = as_dim(key_dim, "cache_key")
        self.key = Linear(in_dim, self.key_dim)
        self.key_norm = RMSNorm(self.key_dim)
        self.value = Embedding(label_dim, self.key_dim)
        self.value_norm = RMSNorm(self.key_dim)
        self.proj = Linear(self.key_dim, out_dim)

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State:
        """Return an empty KV cache over `batch_dims`."""
        history = Dim(0, name="history")
        empty = zeros([*batch_dims, history, self.key_dim])
        return CausalSelfAttentionState(k_accum=empty, v_accum=empty, accum_axis=history)

    def __call__(
        self, hidden: Tensor, labels: Tensor, *, spatial_dim: Dim, state: State | None = None
    ) -> tuple[Tensor, State]:
        """Return features of `out_dim` for predicting the label after each of `labels`, and the extended KV cache.

        `hidden` is the model's state after reading each label. The frames of `spatial_dim` follow those in `state`.
        For one step, `spatial_dim` is `single_step_dim`, and `state` is required.
        """
        queries = self.key_norm(self.key(hidden))
        cache = extend_kv_cache(queries, self.value_norm(self.value(labels)), spatial_dim, state)
        history, values = cache.accum_axis, cache.v_accum
        keys = shift_right(cache.k_accum, axis=history, pad_value=0.0)  # A label's key is the state before it.
        is_whole = history is spatial_dim
        if state is not None and not is_whole and spatial_dim != single_step_dim:
            positions = QueryPositions(spatial_dim, state.accum_axis, "cpu")
            keys, values, history = limit_keys_per_query(keys, values, history, positions)
        found = dot_attention(
            queries,
            keys,
            values,
            key_dim=self.key_dim,
            axis=history,
            causal_query_spatial_dim=spatial_dim if is_whole else None,
            scale=_SHARPNESS * get_width(self.key_dim) ** -0.5,
        )
        return self.proj(found), cache
