"""`ConformerModel`: the encoder, the augmentation and the CTC loss that the ready speech models share."""

from typing import Any, NamedTuple

import ritorno.frontend as rf
from ritorno.dims import Dim, Tensor
from ritorno.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder
from ritorno.frontend.encoder.streaming_conformer import (
    INITIAL_SUBSAMPLING_BIAS,
    CausalConformerConvSubsample,
    StreamingConformerEncoder,
)
from ritorno.models.base import ReadyModel, get_time_dim
from ritorno.models.streaming import Chunking
from ritorno.search import Hotwords, Scorer
from ritorno.search.scorer import make_fusion_scorer
from ritorno.system.errors import ConfigError, UserError
from ritorno.system.log import warn_once

_STREAMING_DEFAULTS = {"left_context": 64, "max_chunk_size": 16, "full_context_share": 0.4}
_SECOND_MASKING_STEP = 300  # SpecAugment is mild before this step, so that CTC finds its first alignments.


class Encoded(NamedTuple):
    """The outputs of the encoder's last layer and of its middle layer, and their time dim."""

    last: Tensor
    middle: Tensor
    frames: Dim


class ConformerModel(ReadyModel):
    """The base of the speech models: a Conformer over features such as log-mel energies, with a CTC output.

    The blank is an extra label after those of `label_dim`. Each of the models takes these settings:

    - `width`, `num_layers`, `num_heads` and `conv_kernel_size` give the size of the encoder, and `dropout` and
      `attention_dropout` its dropout rates.
    - `batch_norm` chooses the norm of the convolution blocks. Without it, and always with `streaming`, that is a layer
      norm, which suits small batches.
    - `stride` is the subsampling factor over time. CTC needs a frame for each label, so it limits the labels per
      second. The subsampling first convolves `subsampling_kernel_size` frames, and ends in `subsampling_channels`.
    - `intermediate_ctc_weight` is the weight of a second CTC loss, on the middle layer (Lee and Watanabe, 2021).
    - SpecAugment masks spans of up to `time_mask_size` frames and `feature_mask_size` features, or none for 0. The
      number of masks grows until the training step `mask_warmup_steps`.
    - With `streaming`, the encoder is a `StreamingConformerEncoder` with `left_context`, `max_chunk_size` and
      `full_context_share`. The same weights then serve whole recordings, and streams at any latency.
    """

    def __init__(
        self,
        feature_dim: Dim,
        label_dim: Dim,
        *,
        width: int = 96,
        num_layers: int = 3,
        num_heads: int = 4,
        conv_kernel_size: int = 9,
        dropout: float = 0.1,
        attention_dropout: float = 0.1,
        batch_norm: bool = True,
        stride: int = 4,
        subsampling_kernel_size: int = 5,
        subsampling_channels: int = 32,
        intermediate_ctc_weight: float = 0.0,
        time_mask_size: int = 5,
        feature_mask_size: int = 5,
        mask_warmup_steps: int = 5000,
        streaming: bool = False,
        left_context: int = 64,
        max_chunk_size: int = 16,
        full_context_share: float = 0.4,
    ) -> None:
        super().__init__(feature_dim, label_dim)
        self._add_settings(
            at_least=1,
            width=width,
            num_layers=num_layers,
            num_heads=num_heads,
            conv_kernel_size=conv_kernel_size,
            stride=stride,
            subsampling_kernel_size=subsampling_kernel_size,
            subsampling_channels=subsampling_channels,
            max_chunk_size=max_chunk_size,
        )
        self._add_settings(
            at_least=0,
            dropout=dropout,
            attention_dropout=attention_dropout,
            batch_norm=batch_norm,
            intermediate_ctc_weight=intermediate_ctc_weight,
            time_mask_size=time_mask_size,
            feature_mask_size=feature_mask_size,
            mask_warmup_steps=mask_warmup_steps,
            streaming=streaming,
            left_context=left_context,
            full_context_share=full_context_share,
        )
        self.feature_dim, self.output_dim = feature_dim, label_dim + 1
        self.blank = int(label_dim.get_dim_value())
        self.encoder = _build_encoder(feature_dim, self.settings)
        self.output = rf.Linear(self.encoder.out_dim, self.output_dim)

    def augment(self, features: Tensor) -> Tensor:
        """Return the features with SpecAugment's masks in training, and unchanged otherwise."""
        warmup_steps = self.settings["mask_warmup_steps"]
        return rf.audio.specaugment(
            features,
            spatial_dim=get_time_dim(features),
            feature_dim=self.feature_dim,
            max_consecutive_spatial_dims=self.settings["time_mask_size"],
            max_consecutive_feature_dims=self.settings["feature_mask_size"],
            steps=(0, min(_SECOND_MASKING_STEP, warmup_steps), warmup_steps),
        )

    def encode(self, features: Tensor, max_latency_frames: int | None = None) -> Encoded:
        """Encode whole sequences of `features` [batch, time, feature], which are augmented in training.

        With `max_latency_frames`, the result is that of a stream at this latency.
        """
        options: dict[str, Any] = {}
        if max_latency_frames is not None:
            options["chunk_size"] = self.get_chunking(max_latency_frames).encoder_frames
        by_layer: dict[str, Tensor] = {}
        time = get_time_dim(features)
        last, frames = self.encoder(self.augment(features), in_spatial_dim=time, collected_outputs=by_layer, **options)
        return Encoded(last, list(by_layer.values())[(len(by_layer) - 1) // 2], frames)

    def get_chunking(self, max_latency_frames: int | None = None) -> Chunking:
        """Return the largest chunks of at most `max_latency_frames` feature frames, by default of `max_chunk_size`.

        Raise a `UserError` if the model cannot stream, or if the latency is less than `stride`.
        """
        if not self.settings["streaming"]:
            raise UserError(
                f"This {type(self).__name__} cannot stream, since its encoder sees the whole recording. "
                "Train it with streaming=True."
            )
        stride = self.settings["stride"]
        if max_latency_frames is None:
            max_latency_frames = self.settings["max_chunk_size"] * stride
        return Chunking.for_latency(max_latency_frames, stride=stride, left_context=self.settings["left_context"])

    def create_stream_state(self, batch_dim: Dim, chunking: Chunking) -> rf.State:
        """Return the state of new streams, as `StreamingModel` describes it."""
        return self.encoder.create_stream_state(batch_dim)

    def encode_chunk(self, features: Tensor, state: rf.State, chunking: Chunking) -> tuple[Tensor, rf.State]:
        """Return the search's input for the next chunk and the new state, as `StreamingModel` describes them."""
        encoded, frames, state = self.encoder.forward_chunk(features, state, in_spatial_dim=get_time_dim(features))
        output = self._to_search_input(encoded)
        batch = features.dims[0]
        return output.copy_transpose([batch, frames, *output.remaining_dims([batch, frames])]), state

    def _to_search_input(self, encoded: Tensor) -> Tensor:
        """Return the CTC log probabilities of the encoder's output."""
        return rf.log_softmax(self.output(encoded), axis=self.output_dim)

    def _mark_ctc_losses(self, encoded: Encoded, targets: Tensor, weight: float) -> None:
        """Mark the losses "ctc" with `weight`, and "intermediate_ctc". A loss of the weight 0 is not computed."""
        intermediate = "intermediate_ctc", encoded.middle, self.settings["intermediate_ctc_weight"]
        for name, layer_output, scale in ("ctc", encoded.last, weight), intermediate:
            if scale:
                mark_ctc_loss(self.output(layer_output), encoded.frames, targets, self.blank, name=name, scale=scale)

    def _add_settings(self, *, at_least: int, **settings: float) -> None:
        """Add to `settings`. Raise a `ConfigError` for a value below `at_least`."""
        for name, value in settings.items():
            if not value >= at_least:
                raise ConfigError(f"{type(self).__name__}'s {name} must be at least {at_least}, not {value}.")
        self.settings |= settings


def combine_scorers(
    lm: Scorer | None, lm_weight: float, label_bonus: float, hotwords: Hotwords | None, beam_size: int
) -> tuple[Scorer | None, int]:
    """Return the scorer of a stream's search, and its beam size, which hotwords raise above 1."""
    scorer = make_fusion_scorer(lm, lm_weight, label_bonus)
    return (scorer, beam_size) if hotwords is None else hotwords.add_to(scorer, beam_size)


def mark_ctc_loss(
    logits: Tensor, frames: Dim, targets: Tensor, blank: int, *, name: str = "ctc", scale: float = 1.0
) -> None:
    """Mark the CTC loss of `logits` over the time dim `frames`, normalised by the number of target labels."""
    positions = get_time_dim(targets)
    loss = rf.ctc_loss(
        logits=logits, targets=targets, blank_index=blank, input_spatial_dim=frames, targets_spatial_dim=positions
    )
    mark_loss_per_label(loss, name, targets, scale)


def mark_loss_per_label(loss: Tensor, name: str, targets: Tensor, scale: float = 1.0) -> None:
    """Mark a loss of each sequence, normalised by the number of labels in `targets`."""
    num_labels = get_time_dim(targets).get_size_tensor()
    loss.mark_as_loss(name, scale=scale, custom_inv_norm_factor=num_labels, use_normalized_loss=True)


def _build_encoder(feature_dim: Dim, settings: dict[str, Any]) -> Any:
    """Return the `ConformerEncoder` or the `StreamingConformerEncoder` of a model's settings."""
    channels = settings["subsampling_channels"]
    subsampling: dict[str, Any] = {
        "out_dims": [max(channels // 2, 1), channels],
        "filter_sizes": [(settings["subsampling_kernel_size"], 3), 3],
        "strides": [(settings["stride"], 2), (1, 2)],
    }
    options = {name: settings[name] for name in ("num_layers", "num_heads", "conv_kernel_size", "dropout")}
    options |= {"input_dropout": settings["dropout"], "att_dropout": settings["attention_dropout"]}
    options["out_dim"] = Dim(settings["width"], name="model")
    if settings["streaming"]:
        options |= {name: settings[name] for name in _STREAMING_DEFAULTS}
        causal_subsampling = CausalConformerConvSubsample(feature_dim, **subsampling)
        return StreamingConformerEncoder(feature_dim, input_layer=causal_subsampling, **options)
    for name, default in _STREAMING_DEFAULTS.items():
        if settings[name] != default:
            warn_once(f"{name}={settings[name]} has no effect without streaming=True.")
    if not settings["batch_norm"]:
        options["conv_norm"] = rf.LayerNorm
    input_layer = ConformerConvSubsample(feature_dim, **subsampling)
    input_layer.conv_layers[-1].bias.initial = INITIAL_SUBSAMPLING_BIAS
    return ConformerEncoder(feature_dim, input_layer=input_layer, **options)
