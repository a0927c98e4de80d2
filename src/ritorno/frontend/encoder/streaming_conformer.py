"""A Conformer that is trained once, and then runs on whole recordings or on streams at any latency.

Its convolutions are causal, and its attention sees a chunk and a limited left context. Training draws a chunk size for
each batch (Zhang et al., 2020, arXiv 2012.05481). Each part has `create_stream_state` and `forward_chunk`, which give
the results of a call on the whole sequence with the same chunk size.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ritorno.dims import Dim, Tensor
from ritorno.frontend.encoder.conformer import (
    DEFAULT_MODEL_DIM,
    ConformerConvBlock,
    ConformerConvSubsample,
    ConformerEncoder,
    ConformerEncoderLayer,
)
from ritorno.frontend.nn.causal_conv import CausalConv1d, CausalConv2d
from ritorno.frontend.nn.chunked_attention import RelPosChunkedSelfAttention, random_chunk_size
from ritorno.frontend.nn.containers import ModuleList
from ritorno.frontend.nn.norm import LayerNorm
from ritorno.frontend.nn.state import State
from ritorno.frontend.ops.activation import gating, relu, swish
from ritorno.frontend.run_ctx import get_run_ctx
from ritorno.system.errors import UserError
from ritorno.system.signatures import NotSpecified

__all__ = [
    "CausalConformerConvBlock",
    "CausalConformerConvSubsample",
    "StreamingConformerEncoder",
    "StreamingConformerEncoderLayer",
]

# SpecAugment may mask all of a first chunk or of a short clip. With all biases at 0, such an input would stay 0 in
# every layer, and each layer norm would multiply its gradient by 1,000.
INITIAL_SUBSAMPLING_BIAS = 0.1


class CausalConformerConvSubsample(ConformerConvSubsample):
    """A `ConformerConvSubsample` whose convolutions are causal over time. It subsamples by strides, without pooling."""

    def __init__(
        self,
        in_dim: Dim,
        *,
        out_dims: Sequence[Dim | int],
        filter_sizes: Sequence[int | tuple[int, int]],
        strides: Sequence[int | tuple[int, int]] | None = None,
        activation: Callable[[Tensor], Tensor] = relu,
    ) -> None:
        super().__init__(in_dim, out_dims=out_dims, filter_sizes=filter_sizes, strides=strides, activation=activation)
        self.conv_layers = ModuleList(
            CausalConv2d(conv.in_dim, conv.out_dim, conv.filter_size, strides=conv.strides) for conv in self.conv_layers
        )
        self.conv_layers[-1].bias.initial = INITIAL_SUBSAMPLING_BIAS

    def create_stream_state(self, batch_dim: Dim) -> list[Tensor]:
        """Return the state of new streams, which holds that of each convolution."""
        states, features = [], self.in_dim
        for conv in self.conv_layers:
            states.append(conv.create_stream_state(batch_dim, features))
            features = features.ceildiv_right(conv.strides[1])
        return states

    def forward_chunk(
        self, source: Tensor, state: Sequence[Tensor], *, in_spatial_dim: Dim
    ) -> tuple[Tensor, Dim, list[Tensor]]:
        """Subsample the next chunk of the streams in `state`. Return the output, its time dim and the new state."""
        x, dims = self._add_channel(source), [in_spatial_dim, self.in_dim]
        new_state = []
        for conv, cache in zip(self.conv_layers, state, strict=True):
            x, dims, cache = conv.forward_chunk(x, cache, in_spatial_dims=dims)
            x = self.activation(x)
            new_state.append(cache)
        return self._merge_channels(x, dims[1]), dims[0], new_state


class CausalConformerConvBlock(ConformerConvBlock):
    """A `ConformerConvBlock` with a causal convolution. Raise a `UserError` for a `norm` that runs over time."""

    depthwise_conv: CausalConv1d

    def __init__(self, out_dim: Dim, *, kernel_size: int, norm: Callable[..., Tensor]) -> None:
        super().__init__(out_dim, kernel_size=kernel_size, norm=norm)
        if self._norm_takes_time:
            raise UserError(f"conv_norm={type(norm).__name__} sees the future, so it cannot stream. Use rf.LayerNorm.")
        self.depthwise_conv = CausalConv1d(out_dim, out_dim, kernel_size, groups=out_dim.dimension)

    def create_stream_state(self, batch_dim: Dim) -> Tensor:
        """Return the state of new streams, which is that of the convolution."""
        return self.depthwise_conv.create_stream_state(batch_dim)

    def forward_chunk(self, inp: Tensor, state: Tensor, *, spatial_dim: Dim) -> tuple[Tensor, Tensor]:
        """Return the output for the next chunk of the streams in `state`, and the new state."""
        x, _ = gating(self.positionwise_conv1(inp), out_dim=self.out_dim)
        x, _, state = self.depthwise_conv.forward_chunk(x, state, in_spatial_dim=spatial_dim)
        return self.positionwise_conv2(swish(self.norm(x))), state


class StreamingConformerEncoderLayer(ConformerEncoderLayer):
    """A `ConformerEncoderLayer` with `rf.RelPosChunkedSelfAttention` over `left_context`, and a causal convolution.

    `conv_norm` defaults to `rf.LayerNorm`, since a batch norm's statistics include later frames in training.
    """

    conv_block: CausalConformerConvBlock

    def __init__(
        self,
        out_dim: Dim = DEFAULT_MODEL_DIM,
        *,
        left_context: int,
        conv_kernel_size: int = 15,
        conv_norm: Any = LayerNorm,
        self_att: Any = RelPosChunkedSelfAttention,
        self_att_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        options |= {"conv_kernel_size": conv_kernel_size, "conv_norm": conv_norm, "self_att": self_att}
        super().__init__(out_dim, self_att_opts={"left_context": left_context, **(self_att_opts or {})}, **options)
        self.conv_block = CausalConformerConvBlock(out_dim, kernel_size=conv_kernel_size, norm=self.conv_block.norm)

    def __call__(self, inp: Tensor, *, spatial_dim: Dim, chunk_size: Tensor | int | None = None) -> Tensor:
        """Return a Tensor with the dims of `inp`. Without `chunk_size`, the attention sees all frames."""
        x = self._add_first_ffn(inp)
        x = self._drop(self.self_att(self.self_att_layer_norm(x), axis=spatial_dim, chunk_size=chunk_size)) + x
        x = self._drop(self.conv_block(self.conv_layer_norm(x), spatial_dim=spatial_dim)) + x
        return self._add_last_ffn(x)

    def create_stream_state(self, batch_dim: Dim) -> State:
        """Return the state of new streams, which holds those of the attention and the convolution."""
        return State(
            self_att=self.self_att.create_stream_state(batch_dim), conv=self.conv_block.create_stream_state(batch_dim)
        )

    def forward_chunk(self, inp: Tensor, state: State, *, spatial_dim: Dim) -> tuple[Tensor, State]:
        """Return the output for the next chunk of the streams in `state`, and the new state."""
        x = self._add_first_ffn(inp)
        y, att_state = self.self_att.forward_chunk(self.self_att_layer_norm(x), state["self_att"], axis=spatial_dim)
        x = self._drop(y) + x
        y, conv_state = self.conv_block.forward_chunk(self.conv_layer_norm(x), state["conv"], spatial_dim=spatial_dim)
        return self._add_last_ffn(self._drop(y) + x), State(self_att=att_state, conv=conv_state)


class StreamingConformerEncoder(ConformerEncoder):
    """A `ConformerEncoder` of `StreamingConformerEncoderLayer`s, whose attention sees `left_context` past frames.

    `input_layer` is a `CausalConformerConvSubsample`, another module with its methods, or None. In training, a share of
    `full_context_share` of the batches sees whole sequences, and each other batch gets a chunk size from 1 to
    `max_chunk_size`. All sizes count the frames after the subsampling. Further `options` go to `ConformerEncoder`.
    """

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim | int = DEFAULT_MODEL_DIM,
        *,
        left_context: int = 64,
        max_chunk_size: int = 16,
        full_context_share: float = 0.4,
        encoder_layer: Any = StreamingConformerEncoderLayer,
        encoder_layer_opts: Mapping[str, Any] | None = None,
        pos_enc: Any = NotSpecified,
        **options: Any,
    ) -> None:
        if max_chunk_size < 1:
            raise UserError(f"max_chunk_size counts frames and must be at least 1, not {max_chunk_size}.")
        if not 0 <= full_context_share <= 1:
            raise UserError(f"full_context_share must be from 0 to 1, not {full_context_share}.")
        if pos_enc not in (NotSpecified, None):
            raise UserError("A stream has no end, so pos_enc must be None. The attention has relative positions.")
        layer_options = {"left_context": left_context, **(encoder_layer_opts or {})}
        super().__init__(in_dim, out_dim, encoder_layer=encoder_layer, encoder_layer_opts=layer_options, **options)
        if self.input_layer and not hasattr(self.input_layer, "forward_chunk"):
            raise UserError(
                f"input_layer={type(self.input_layer).__name__} has no method forward_chunk, so it cannot stream. "
                "Use CausalConformerConvSubsample."
            )
        self.left_context = left_context
        self.max_chunk_size = max_chunk_size
        self.full_context_share = full_context_share

    def __call__(
        self,
        source: Tensor,
        *,
        in_spatial_dim: Dim,
        chunk_size: Tensor | int | None = None,
        collected_outputs: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Dim]:
        """Return the output for whole sequences, and its time dim. `collected_outputs` gets each layer's output.

        With `chunk_size`, the output is that of a stream with such chunks. Without it, training draws a size, and
        evaluation sees all frames.
        """
        if chunk_size is None and get_run_ctx().is_train_flag_enabled(func=random_chunk_size):
            share = self.full_context_share
            chunk_size = random_chunk_size(self.max_chunk_size, full_context_share=share, device=source.device)
        x, frames = self._embed(source, in_spatial_dim)
        return self.layers(x, spatial_dim=frames, chunk_size=chunk_size, collected_outputs=collected_outputs), frames

    def create_stream_state(self, batch_dim: Dim) -> State:
        """Return the state of new streams. Each of its Tensors has `batch_dim` first, and a fixed shape."""
        return State(
            input_layer=self.input_layer.create_stream_state(batch_dim) if self.input_layer else [],
            layers=[layer.create_stream_state(batch_dim) for layer in self.layers],
        )

    def forward_chunk(self, source: Tensor, state: State, *, in_spatial_dim: Dim) -> tuple[Tensor, Dim, State]:
        """Encode the next chunk of the streams in `state`. Return the output, its time dim and the new state.

        The chunk's length must be a multiple of the subsampling factor, unless it is a stream's last chunk.
        """
        x, frames, input_state = source, in_spatial_dim, state["input_layer"]
        if self.input_layer:
            x, frames, input_state = self.input_layer.forward_chunk(x, input_state, in_spatial_dim=frames)
        x, frames = self._embed(x, frames)  # This skips the input layer, whose output dim `x` has.
        layer_states = []
        for layer, layer_state in zip(self.layers, state["layers"], strict=True):
            x, layer_state = layer.forward_chunk(x, layer_state, spatial_dim=frames)
            layer_states.append(layer_state)
        return x, frames, State(input_layer=input_state, layers=layer_states)
