"""Multi-head attention modules. Within the fused projections, each head's parts lie side by side."""

import functools
from collections.abc import Sequence
from typing import Any

from ritorno.dims import Dim, Tensor, single_step_dim
from ritorno.dims.tensor import wrap
from ritorno.frontend.init import Glorot
from ritorno.frontend.nn.linear import Linear
from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.parameter import Parameter
from ritorno.frontend.nn.position import LearnedRelativePositionalEncoding, relative_positional_encoding
from ritorno.frontend.nn.state import State
from ritorno.frontend.ops.attention import attend, attention_dropout_is_shared
from ritorno.frontend.ops.binary import combine_bc
from ritorno.frontend.ops.create import range_over_dim, zeros
from ritorno.frontend.ops.join import concat, cum_concat_step
from ritorno.frontend.ops.random import dropout
from ritorno.frontend.ops.shape import merge_dims, replace_dim, split, split_dims
from ritorno.kernels.attention import distances_to_positions
from ritorno.system.errors import DimError


class _MultiHead(Module):
    """What all attention modules do once they have queries, keys and values by head."""

    proj: Linear | None

    def __init__(
        self,
        proj_dim: Dim | None,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: Dim | int,
        att_dropout: float,
        att_dropout_broadcast: bool | None,
    ) -> None:
        self.num_heads = num_heads if isinstance(num_heads, Dim) else Dim(num_heads, name="heads")
        for total in key_dim_total, value_dim_total:
            if (total.dimension or 0) % (self.num_heads.dimension or 1):
                raise DimError(f"num_heads={self.num_heads.dimension} must divide {total!r}.")
        self.out_dim = proj_dim or value_dim_total
        self.key_dim_total = key_dim_total
        self.value_dim_total = value_dim_total
        self.key_dim_per_head = key_dim_total.div_left(self.num_heads)
        self.value_dim_per_head = value_dim_total.div_left(self.num_heads)
        self.att_dropout = att_dropout
        is_open = att_dropout > 0 and att_dropout_broadcast is None
        self.att_dropout_broadcast = attention_dropout_is_shared() if is_open else att_dropout_broadcast

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, kv_axis: Dim) -> Tensor:
        """Attend, join the heads, and project."""
        return self._attention(q, k, v, kv_axis)

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, kv_axis: Dim, **options: Any) -> Tensor:
        heads = attend(
            q,
            k,
            v,
            key_dim=self.key_dim_per_head,
            axis=kv_axis,
            dropout_rate=self.att_dropout,
            dropout_broadcast=self.att_dropout_broadcast,
            **options,
        )
        parts = self.num_heads, self.value_dim_per_head
        if self.proj is None:
            return merge_dims(heads, dims=parts, out_dim=self.value_dim_total)[0]
        others = heads.remaining_dims(parts)  # joined as the last axis, the heads need no second copy to be projected
        joined = heads.copy_compatible_to_dims_raw([*others, *parts]).flatten(-2)
        return self.proj(wrap(joined, (*others, self.value_dim_total)))

    def _by_head(self, projected: Tensor, total: Dim, per_head: Dim, *parts: Dim) -> tuple[Tensor, ...]:
        by_head = split_dims(projected, axis=total, dims=(self.num_heads, per_head))
        return split(by_head, axis=per_head, out_dims=parts) if parts else (by_head,)


class SelfAttentionBase(_MultiHead):
    """Without `proj_dim` there is no output projection."""

    def __init__(
        self,
        in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: Dim | int,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(proj_dim, key_dim_total, value_dim_total, num_heads, att_dropout, att_dropout_broadcast)
        self.in_dim = in_dim
        self.qkv_dim_total = key_dim_total + key_dim_total + value_dim_total
        self.qkv_dim_per_head = self.key_dim_per_head + self.key_dim_per_head + self.value_dim_per_head
        self.qkv = Linear(in_dim, self.qkv_dim_total, with_bias=with_bias)
        self.proj = Linear(value_dim_total, proj_dim, with_bias=with_bias) if proj_dim else None

    def forward_qkv(self, source: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each with the dims (num_heads, its size per head) last."""
        parts = self.key_dim_per_head, self.key_dim_per_head, self.value_dim_per_head
        return self._by_head(self.qkv(source), self.qkv_dim_total, self.qkv_dim_per_head, *parts)


class SelfAttention(SelfAttentionBase):
    """Each frame attends to all frames of its sequence."""

    def __call__(self, source: Tensor, *, axis: Dim) -> Tensor:
        return self.attention(*self.forward_qkv(source), kv_axis=axis)


class CausalSelfAttention(SelfAttentionBase):
    """Each frame attends to itself, the frames before it, and those in `state`. `axis` may be `single_step_dim`."""

    def __call__(self, source: Tensor, axis: Dim, *, state: State | None = None) -> tuple[Tensor, State]:
        q, k, v = self.forward_qkv(source)
        if axis == single_step_dim:
            if not state:
                raise DimError("A single step needs a `state`: start with default_initial_state(batch_dims=...).")
            k, history = cum_concat_step(k, prev_accum=state.k_accum, axis=state.accum_axis)
            v, _ = cum_concat_step(v, prev_accum=state.v_accum, axis=state.accum_axis, out_spatial_dim=history)
            result = self.attention(q, k, v, kv_axis=history)
        elif not state or state.accum_axis.dimension == 0:
            history = axis
            result = self._attention(q, k, v, axis, causal_dim=axis)
        else:
            k, history = concat((state.k_accum, state.accum_axis), (k, axis))
            v, _ = concat((state.v_accum, state.accum_axis), (v, axis))
            earlier = state.accum_axis.get_size_tensor()
            visible = Dim(combine_bc(earlier, "+", range_over_dim(axis, device=earlier.device)) + 1, name="visible")
            keys, values = (replace_dim(x, in_dim=history, out_dim=visible)[0] for x in (k, v))
            result = self.attention(q, keys, values, kv_axis=visible)
        return result, State(k_accum=k, v_accum=v, accum_axis=history)

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State:
        history = Dim(0, name="history")
        keys, values = (
            zeros([*batch_dims, history, self.num_heads, features])
            for features in (self.key_dim_per_head, self.value_dim_per_head)
        )
        return State(k_accum=keys, v_accum=values, accum_axis=history)


class RelPosSelfAttention(SelfAttentionBase):
    """Self-attention whose scores also depend on the distance between frames, as in Transformer-XL."""

    def __init__(
        self,
        in_dim: Dim,
        proj_dim: Dim | None,
        *,
        with_linear_pos: bool = True,
        with_pos_bias: bool = True,
        learnable_pos_emb: bool = False,
        learnable_pos_emb_clipping: int = 16,
        separate_pos_emb_per_head: bool = True,
        pos_emb_dropout: float = 0.0,
        **options: Any,
    ) -> None:
        """Also takes the options of `SelfAttentionBase`."""
        super().__init__(in_dim, proj_dim, **options)
        self.separate_pos_emb_per_head = separate_pos_emb_per_head
        self.pos_emb_dropout = pos_emb_dropout
        key_dim = self.key_dim_total if separate_pos_emb_per_head else self.key_dim_per_head
        self.pos_emb_feat_dim = in_dim if with_linear_pos else key_dim
        self.linear_pos = Linear(in_dim, key_dim, with_bias=False) if with_linear_pos else None
        self.learned_pos_emb = (
            LearnedRelativePositionalEncoding(self.pos_emb_feat_dim, clipping=learnable_pos_emb_clipping)
            if learnable_pos_emb
            else None
        )
        self.pos_bias_u, self.pos_bias_v = (
            Parameter([self.num_heads, self.key_dim_per_head], initial=Glorot()) if with_pos_bias else None
            for _ in "uv"
        )

    def __call__(self, source: Tensor, *, axis: Dim) -> Tensor:
        q, k, v = self.forward_qkv(source)
        by_content = q if self.pos_bias_u is None else q + self.pos_bias_u
        by_distance = q if self.pos_bias_v is None else q + self.pos_bias_v
        return self._attention(by_content, k, v, axis, bias=self._distance_scores(by_distance, axis))

    def _distance_scores(self, q: Tensor, axis: Dim) -> Tensor:
        """[other dims, query position, key position]"""
        encode: Any = self.learned_pos_emb or functools.partial(
            relative_positional_encoding, feat_dim=self.pos_emb_feat_dim, device=q.device
        )
        encoding, distance = encode(query_spatial_dim=axis, key_value_spatial_dim=axis)
        encoding = dropout(encoding, self.pos_emb_dropout)
        if self.linear_pos is not None:
            encoding = self.linear_pos(encoding)
        if self.separate_pos_emb_per_head:
            (encoding,) = self._by_head(encoding, self.key_dim_total, self.key_dim_per_head)

        features = self.key_dim_per_head
        others = q.remaining_dims([axis, features])
        queries = q.copy_compatible_to_dims_raw([*others, axis, features])
        keys = encoding.copy_compatible_to_dims_raw([*others, features, distance]) * queries.shape[-1] ** -0.5
        return wrap(distances_to_positions(queries @ keys), (*others, axis, axis))


class CrossAttention(_MultiHead):
    """Attends to an encoder's output. `transform_encoder` computes its keys and values once for all steps."""

    def __init__(
        self,
        encoder_dim: Dim,
        query_in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: Dim | int,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(proj_dim, key_dim_total, value_dim_total, num_heads, att_dropout, att_dropout_broadcast)
        self.encoder_dim = encoder_dim
        self.query_in_dim = query_in_dim
        self.kv_dim_total = key_dim_total + value_dim_total
        self.kv_dim_per_head = self.key_dim_per_head + self.value_dim_per_head
        self.kv = Linear(encoder_dim, self.kv_dim_total, with_bias=with_bias)
        self.q = Linear(query_in_dim, key_dim_total, with_bias=with_bias)
        self.proj = Linear(value_dim_total, proj_dim, with_bias=with_bias) if proj_dim else None
        # With these scales, both start out like parts of self-attention's one wide projection.
        for projection, scale in (self.kv, 0.75), (self.q, 0.5):
            projection.weight.initial = Glorot(scale=scale)

    def forward_kv(self, source: Tensor) -> tuple[Tensor, ...]:
        parts = self.key_dim_per_head, self.value_dim_per_head
        return self._by_head(self.kv(source), self.kv_dim_total, self.kv_dim_per_head, *parts)

    def forward_query(self, source: Tensor) -> Tensor:
        return self._by_head(self.q(source), self.key_dim_total, self.key_dim_per_head)[0]

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        keys, values = self.forward_kv(encoder)
        return State(k=keys, v=values, kv_axis=axis)

    def __call__(self, q: Tensor, encoder: State) -> Tensor:
        return self.attention(self.forward_query(q), **encoder)
