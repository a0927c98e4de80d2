"""The settings that `ritorno new --size` chooses from. "small" is tuned for a CPU, and the others are for one GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ritorno.new.project import choose_num_epochs, format_arguments


@dataclass(frozen=True, kw_only=True)
class Size:
    """The settings of a model and its training.

    Attributes:
        model: The keyword arguments of the ready model.
        max_subwords: The most subwords beyond the text's characters. For speech, 0 means characters alone.
        batch_size: The subwords of a batch, or for speech the most frames.
        wanted_steps: The number of epochs is chosen to give about so many updates.
        min_epochs: The number of epochs for a large corpus.
        torch_amp: The config's option of that name.
    """

    model: Mapping[str, float]
    max_subwords: int
    batch_size: int
    learning_rate: float
    wanted_steps: int
    min_epochs: int
    torch_amp: str | None = "bfloat16"

    def make_values(self, batches_per_epoch: float) -> dict[str, object]:
        """Return the values that the config templates share."""
        return {
            "model_settings": format_arguments(self.model),
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "num_epochs": choose_num_epochs(batches_per_epoch, self.wanted_steps, self.min_epochs),
            "torch_amp": repr(self.torch_amp).replace("'", '"'),
        }


@dataclass(frozen=True, kw_only=True)
class SpeechSize(Size):
    """The settings of a speech model.

    Attributes:
        decoders: The further keyword arguments for each value of `--model`.
        num_mel_filters: The number of log-mel features.
        max_stride: The subsampling factor for subwords, if it leaves CTC enough frames.
        batch_seqs: A batch has the frames of so many recordings of the mean length, up to `batch_size`.
        augment: The training set's option of that name.
    """

    decoders: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    num_mel_filters: int
    max_stride: int = 4
    batch_seqs: int
    augment: Mapping[str, Any] = field(default_factory=dict)


_LARGER_CONFORMER = {"conv_kernel_size": 31, "subsampling_channels": 128, "time_mask_size": 20, "feature_mask_size": 16}
_MEDIUM_SPEECH = SpeechSize(
    model={"width": 256, "num_layers": 12, "num_heads": 4, **_LARGER_CONFORMER, "intermediate_ctc_weight": 0.3},
    decoders={"transducer": {"joiner_width": 320}, "attention": {"num_decoder_layers": 3}},
    num_mel_filters=80,
    augment={"speed": (0.9, 1.1)},
    max_subwords=500,
    batch_seqs=32,
    batch_size=20_000,
    learning_rate=2e-3,
    wanted_steps=50_000,
    min_epochs=20,
)

SPEECH_SIZES = {
    "small": SpeechSize(
        model={
            "width": 96,
            "num_layers": 4,
            "attention_dropout": 0,
            "batch_norm": False,
            "subsampling_kernel_size": 9,
            "intermediate_ctc_weight": 0.3,
            "time_mask_size": 10,
            "mask_warmup_steps": 600,
        },
        num_mel_filters=40,
        augment={"speed": (0.85, 1.15), "gain": (-6, 6)},
        max_subwords=300,
        max_stride=6,
        batch_seqs=18,
        batch_size=10_000,
        learning_rate=5e-3,
        wanted_steps=3600,
        min_epochs=10,
        torch_amp=None,
    ),
    "medium": _MEDIUM_SPEECH,
    "large": replace(
        _MEDIUM_SPEECH,
        model={**_MEDIUM_SPEECH.model, "width": 512, "num_layers": 17, "num_heads": 8},
        decoders={"transducer": {"joiner_width": 640}, "attention": {"num_decoder_layers": 6}},
        max_subwords=1000,
        batch_seqs=64,
        batch_size=40_000,
        learning_rate=1e-3,
        wanted_steps=200_000,
    ),
}

TRANSLATION_SIZES = {
    "small": Size(
        model={"width": 128, "num_layers": 2, "num_heads": 4},
        max_subwords=8000,
        batch_size=1500,
        learning_rate=6e-3,
        wanted_steps=1500,
        min_epochs=3,
        torch_amp=None,
    ),
    "medium": Size(
        model={"width": 512, "num_layers": 6, "num_heads": 8},
        max_subwords=16_000,
        batch_size=8000,
        learning_rate=1e-3,
        wanted_steps=50_000,
        min_epochs=10,
    ),
    "large": Size(
        model={"width": 1024, "num_layers": 6, "num_heads": 16, "dropout": 0.2},
        max_subwords=32_000,
        batch_size=16_000,
        learning_rate=5e-4,
        wanted_steps=150_000,
        min_epochs=10,
    ),
}

LM_SIZES = {
    "small": Size(
        model={"width": 128, "num_layers": 3, "num_heads": 4},
        max_subwords=8000,
        batch_size=1500,
        learning_rate=6e-3,
        wanted_steps=1500,
        min_epochs=3,
        torch_amp=None,
    ),
    "medium": Size(
        model={"width": 512, "num_layers": 8, "num_heads": 8},
        max_subwords=16_000,
        batch_size=16_000,
        learning_rate=1e-3,
        wanted_steps=20_000,
        min_epochs=3,
    ),
    "large": Size(
        model={"width": 768, "num_layers": 12, "num_heads": 12},
        max_subwords=32_000,
        batch_size=32_000,
        learning_rate=1e-3,
        wanted_steps=50_000,
        min_epochs=2,
    ),
}
