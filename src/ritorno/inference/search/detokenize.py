"""From the labels of hypotheses and references to the text that is written and scored."""

from collections.abc import Mapping, Sequence

from ritorno.data.batching import Batch
from ritorno.data.source import Field
from ritorno.dims import Tensor
from ritorno.dims.dim import as_vocabulary
from ritorno.inference.search.options import SearchOptions
from ritorno.system.errors import ConfigError
from ritorno.system.log import warn_once
from ritorno.text import Vocabulary
from ritorno.text.spelling import spell


def label_key(target: str, templates: Mapping[str, Tensor]) -> str:
    """The key of the labels that the model gives. "raw" and "orth" are only the text of an audio corpus."""
    is_text = target in ("raw", "orth") and not (target in templates and templates[target].sparse_dim)
    return "classes" if is_text else target


class Detokenizer:
    def __init__(self, spec: Mapping[str, Field], templates: Mapping[str, Tensor], options: SearchOptions) -> None:
        self._target, self._clean = options.search_target, options.search_postprocess or str
        self._scores_labels = options.search_references is None
        if self._target not in {"classes", *spec, *templates} and not options.search_input:
            raise ConfigError(f"search_target is {self._target!r}, but the dataset has {', '.join(spec)}.")

        def vocab_of(key: str) -> Vocabulary | None:
            field, labels = spec.get(key), getattr(templates.get(key), "sparse_dim", None)
            return (field and field.vocab) or (labels and labels.vocab)

        key = label_key(self._target, templates)
        is_language_model = len(templates) == 1 and key not in spec
        self._vocab = as_vocabulary(options.search_vocab) or vocab_of(
            next(iter(templates)) if is_language_model else key
        )
        self._reference_vocab = vocab_of(self._target) or self._vocab
        if self._vocab is None:
            warn_once(f"{key!r} has no vocabulary, so labels stay numbers. Set search_target or search_vocab.")

    def text(self, labels: list[int]) -> str:
        return self._spelled(labels, self._vocab)

    def references(self, batch: Batch) -> Sequence[str | None]:
        if self._target not in batch.arrays:
            return [None] * len(batch.tags)
        rows, vocab = batch.arrays[self._target].tolist(), self._reference_vocab
        if self._target not in batch.lengths:
            return [self._clean(row) if isinstance(row, str) else self._spelled([row], vocab) for row in rows]
        rows = [row[:length] for row, length in zip(rows, batch.lengths[self._target].tolist(), strict=True)]
        if vocab and self._scores_labels and any(vocab.unknown_label_id in row for row in rows):
            warn_once(
                f"Some references have the unknown label {vocab.unknown_label!r}, which flatters the score. "
                'Score against their text: set search_references, or for audio search_target = "raw".'
            )
        return [self._spelled(row, vocab) for row in rows]

    def _spelled(self, labels: list[int], vocab: Vocabulary | None) -> str:
        if vocab is None:
            return self._clean(" ".join(map(str, labels)))
        if max(labels, default=0) >= vocab.num_labels:
            raise ConfigError(
                f"The search gave the label {max(labels)}, but {vocab!r} ends before it. Are `blank` and `end` right?"
            )
        return self._clean(spell(vocab, labels))
