"""The first stage of a Transformer encoder or decoder."""

from typing import Any

from ritorno.dims import Dim, Tensor
from ritorno.frontend.nn.linear import Linear
from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.position import build_position_encoding
from ritorno.frontend.ops.binary import combine_bc
from ritorno.frontend.ops.dropout import dropout
from ritorno.frontend.packed import (
    pack_in_packed_mode,
)


class TransformerInput(Module):
    """Embedding, scale, position encoding, dropout and, with an `embed_dim`, a projection to `model_dim`."""

    def _set_up(
        self,
        vocab_dim: Dim,
        model_dim: Dim,
        embed_dim: Dim | None,
        embedding: Any,
        scale: float,
        pos_enc: Any,
        dropout_rate: float,
    ) -> None:
        self.vocab_dim = vocab_dim
        self.model_dim = model_dim
        self.embed_dim = embed_dim
        self.input_embedding = embedding
        self.input_embedding_scale = scale
        self.input_embedding_proj = Linear(embed_dim, model_dim, with_bias=False) if embed_dim else None
        self.pos_enc = build_position_encoding(pos_enc, embed_dim or model_dim)
        self.input_dropout = dropout_rate

    def _embed(self, source: Tensor, *, scale: float, **position: Any) -> Tensor:
        x = pack_in_packed_mode(source)
        x = x if self.input_embedding is None else self.input_embedding(x)
        if scale != 1:
            x = x * scale
        if self.pos_enc is not None:
            x = combine_bc(x, "+", self.pos_enc(**position))
        x = dropout(x, self.input_dropout)
        return x if self.input_embedding_proj is None else self.input_embedding_proj(x)
