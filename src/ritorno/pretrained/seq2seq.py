"""Pretrained encoder-decoders: the loss and the search that they share, and `TextSeq2Seq` for models such as T5."""

from dataclasses import dataclass
from typing import Any

import torch

from ritorno import search
from ritorno.dims import Dim, Tensor, TensorDict
from ritorno.pretrained.autoregressive import AutoregressiveModel
from ritorno.pretrained.base import Lora
from ritorno.pretrained.output_loss import compute_losses
from ritorno.pretrained.repository import Repository
from ritorno.pretrained.scorer import DecoderScorer
from ritorno.pretrained.tensors import (
    attach_dims,
    get_batch_dim,
    make_attention_mask,
    mark_cross_entropy,
    pad_labels,
    split_labels,
)
from ritorno.search import Hypotheses
from ritorno.search.generated import convert_generated
from ritorno.search.inputs import Lengths, Values
from ritorno.text.files import FilePath

# These models move a target's last token to the start of the decoder's input, in place of a fixed start token.
_STARTS_WITH_LANGUAGE = "mbart", "plbart"


@dataclass(frozen=True)
class EncoderOutput:
    """The result of an encoder for a batch."""

    context: dict[str, Any]
    """The arguments with which the `transformers` model attends to it: `encoder_outputs`, and any `attention_mask`."""
    lengths: list[int]
    """The number of frames that stand for each sequence's input."""


class Seq2Seq(AutoregressiveModel):
    """The base class of the encoder-decoders. `encoder_dim` is the feature dim of the encoder's output.

    Each method takes a `Tensor` with a batch and a time dim, or a padded torch tensor with its `lengths`.
    """

    def __init__(self, source: Repository | FilePath, auto_class: str, **options: Any) -> None:
        super().__init__(source, auto_class, **options)
        self.encoder_dim = Dim(self.module.get_encoder().config.hidden_size, name="encoder")
        self._set_target_language()

    def encode(self, source: Values, lengths: Lengths | None = None) -> tuple[Tensor, Dim]:
        """Return the encoder's output [batch, frames, `encoder_dim`], and its time dim."""
        encoded = self._run_encoder(source, lengths)
        hidden = encoded.context["encoder_outputs"].last_hidden_state
        return attach_dims(hidden, torch.tensor(encoded.lengths), get_batch_dim(source), self.encoder_dim)

    def scorer(self, source: Values, lengths: Lengths | None = None) -> search.Scorer:
        """Return the decoder as a scorer for `beam_search`, `sample` and `forced_scores`."""
        encoded = self._run_encoder(source, lengths)
        return self._make_decoder(encoded, self._make_prefixes(encoded))

    def mark_losses(self, extern_data: TensorDict) -> None:
        """Mark the cross-entropy "ce" of the labels and the end. The prefix of special tokens has no loss."""
        encoded = self._run_encoder(extern_data["data"], None)
        labels = extern_data["classes"]
        inputs, targets = self._make_inputs_and_targets(self._make_prefixes(encoded), split_labels(labels))
        losses = compute_losses(self.module, targets, decoder_input_ids=inputs, use_cache=False, **encoded.context)
        mark_cross_entropy(losses, targets, get_batch_dim(labels))

    def search(
        self,
        extern_data: TensorDict,
        *,
        beam_size: int = 1,
        n_best: int = 1,
        length_exponent: float = 1.0,
        max_length: int | None = None,
        lm: search.Scorer | None = None,
        lm_weight: float = 1.0,
    ) -> search.Hypotheses:
        """Return the hypotheses of a beam search, which is greedy for `beam_size` 1. `lm` is a scorer to add.

        `max_length` is the most labels that a hypothesis may have. By default it follows from the input's length.
        """
        encoded = self._run_encoder(extern_data["data"], None)
        prefixes = self._make_prefixes(encoded)
        decoder = self._make_decoder(encoded, prefixes)
        wanted = [max_length or self._estimate_max_length(length) for length in encoded.lengths]
        return search.beam_search(
            decoder if lm is None else decoder + lm_weight * lm,
            max_length=self._limit_lengths(wanted, prefixes),
            beam_size=beam_size,
            n_best=n_best,
            length_exponent=length_exponent,
        )

    def generate(self, extern_data: TensorDict, **options: Any) -> Hypotheses:
        """Return the hypotheses that the library's `generate` gives with `options`, such as `repetition_penalty`."""
        encoded = self._run_encoder(extern_data["data"], None)
        output = self.module.generate(**encoded.context, **options)
        return convert_generated(output, self.module.generation_config, len(encoded.lengths))

    def _set_target_language(self) -> None:
        """Copy a multilingual tokenizer's target language to the generation config, from which `generate` takes it."""
        tokenizer, config = self.vocab.tokenizer, self.module.generation_config
        if not hasattr(tokenizer, "tgt_lang"):
            return
        leading, last = self._get_leading_special_tokens(), tokenizer(text_target="a")["input_ids"][-1]
        if leading:
            config.forced_bos_token_id = leading[-1]
        elif last not in self.end_labels:  # The tokenizer puts the language after the end token.
            if self.module.config.model_type in _STARTS_WITH_LANGUAGE:
                config.decoder_start_token_id, config.forced_bos_token_id = last, None
            else:  # This is NLLB with its tokenizer's `legacy_behaviour`.
                config.forced_bos_token_id = last

    def _run_encoder(self, source: Values, lengths: Lengths | None) -> EncoderOutput:
        raise NotImplementedError

    def _make_decoder(self, encoded: EncoderOutput, prefixes: list[list[int]]) -> DecoderScorer:
        return self._make_scorer(prefixes, encoded.context)

    def _estimate_max_length(self, num_frames: int) -> int:
        """Return a number of labels that no correct output for so many encoder frames exceeds."""
        raise NotImplementedError

    def _make_prefixes(self, encoded: EncoderOutput) -> list[list[int]]:
        """Return the special tokens that the decoder reads first, for each sequence."""
        config = self.module.generation_config
        start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        if config.forced_bos_token_id is not None:
            return [[start, config.forced_bos_token_id]] * len(encoded.lengths)
        leading = [label for label in self._get_leading_special_tokens() if label != start]
        return [[start, *leading]] * len(encoded.lengths)


class TextSeq2Seq(Seq2Seq):
    """A pretrained encoder-decoder for text, such as T5, BART or Marian.

    Its input has the labels of `Repository.load_vocab(source=True)`, and its targets those of `load_vocab()`. With
    `lora`, only adapters are trained. The other arguments are those of `PretrainedModel`.
    """

    def __init__(self, source: Repository | FilePath, *, lora: Lora = False, **options: Any) -> None:
        super().__init__(source, "AutoModelForSeq2SeqLM", **options)
        self._finish_loading(lora)

    def _run_encoder(self, source: Values, lengths: Lengths | None) -> EncoderOutput:
        rows, device = split_labels(source, lengths), self.module.device
        self._require_positions(rows)
        sizes = [len(row) for row in rows]
        mask = make_attention_mask(sizes, device)
        inputs = pad_labels(rows, device, self.vocab.pad_label_id or 0)
        output = self.module.get_encoder()(input_ids=inputs, attention_mask=mask)
        return EncoderOutput({"encoder_outputs": output, "attention_mask": mask}, sizes)

    def _estimate_max_length(self, num_frames: int) -> int:
        return 3 * num_frames + 20
