"""Run a config's search over a dataset, and turn its labels into text."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

import ritorno.frontend as rf
from ritorno.data.batching import Batch, Cursor
from ritorno.data.dataset import Dataset
from ritorno.data.loader import Loader
from ritorno.dims.dim import as_vocabulary
from ritorno.search import Hypotheses
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, brief
from ritorno.system.log import warn_once
from ritorno.text import Vocabulary
from ritorno.text.scoring import Score, score
from ritorno.text.spelling import spell
from ritorno.text.transcripts import Transcript, read_transcripts
from ritorno.train.feed import Feed, declare
from ritorno.train.memory import in_parts, is_out_of_memory
from ritorno.train.model import Model
from ritorno.train.progress import Pass, Watch
from ritorno.train.scores import Scores
from ritorno.train.search_options import SearchOptions
from ritorno.train.search_order import EPOCH

_WIDTHS = 16, 256, 4096  # enough for convolutions over labels, over frames, and for a window over samples


class Decoded(NamedTuple):
    tag: str
    position: int
    """In the order of decoding."""
    texts: Sequence[str]
    """The best one first."""
    scores: Sequence[float]
    cut_off: bool
    reference: str | None


def decode(
    model: Model, data: Loader, options: SearchOptions, watch: Watch, done: Collection[int] = ()
) -> Generator[Decoded, None, None]:
    """One result for each sequence whose position is not `done`."""
    step = with_keywords(options.search_step, "search_step", "model", "extern_data")
    templates, target = declare("extern_data", model.options.extern_data), options.search_target
    speller = _Speller(data.dataset, templates.data, options)
    if target not in data.dataset.spec:
        templates.data.pop(target, None)
    feed = Feed(templates, data.dataset, model.device, with_targets=False)

    def run(batch: Batch) -> list[Decoded]:
        found = _with_room(partial(_search, model, step, feed), batch)
        return [
            Decoded(tag, position, [speller.text(labels) for _, labels in own], [s for s, _ in own], cut_off, reference)
            for tag, position, own, cut_off, reference in zip(
                batch.tags.tolist(),
                batch.positions.tolist(),
                found.n_best(),
                found.cut_off[:, 0].tolist(),
                speller.references(batch),
                strict=True,
            )
        ]

    start = Cursor(EPOCH, next(position for position in count() if position not in done))
    with (
        model.mode(training=False),
        closing(data),
        watch(Pass("Search", model.device)) as meter,
        closing(data.batches(EPOCH, start)) as batches,
    ):
        for batch in batches:
            for key in batch.lengths.keys() & templates.data.keys() - {target}:
                for tag in batch.tags[batch.lengths[key] == 0].tolist():
                    warn_once(f"The sequence {tag!r} has nothing in {key!r}.")
            for part in in_parts(run, batch):
                yield from (result for result in part if result.position not in done)
            meter(batch, Scores(), Scores())


def given_references(options: SearchOptions) -> Mapping[str, Transcript] | None:
    given = options.search_references
    return given if given is None or isinstance(given, Mapping) else read_transcripts(given)


def score_of(results: Iterable[Decoded], options: SearchOptions) -> Score | None:
    """None if there are no references. `search_references` may have more than were decoded."""
    results, clean = list(results), options.search_postprocess or str
    references: dict[str, Transcript] = {each.tag: each.reference for each in results if each.reference is not None}
    if (given := given_references(options)) is not None:
        listed = {each.tag: given[each.tag] for each in results if each.tag in given}
        references = {tag: clean(own) if isinstance(own, str) else [*map(clean, own)] for tag, own in listed.items()}
    elif not any(references.values()):
        return None
    hypotheses = {each.tag: each.texts[0] for each in results if given is not None or each.tag in references}
    return score(references, hypotheses, options.search_metric)


def _search(model: Model, step: Callable[..., Any], feed: Feed, batch: Batch) -> Hypotheses:
    returned: list[Any] = []
    rf.init_forward_step_run_ctx(step=max(model.step - 1, 0), epoch=model.epoch)
    model.run(lambda **arguments: returned.append(step(**arguments)), feed, batch)
    if not isinstance(found := returned[0], Hypotheses):
        raise ConfigError(f"search_step returned {brief(found)}, but must return what a search of ritorno.search does.")
    if len(found.labels) != len(batch.tags):
        raise ConfigError(
            f"search_step returned hypotheses for {len(found.labels)} sequences, but its batch has {len(batch.tags)}. "
            "Give the search something of each: an encoder's output, a prompt, lengths or seeds."
        )
    return found


def _with_room(search: Callable[[Batch], Hypotheses], batch: Batch) -> Hypotheses:
    """A batch of short inputs may be narrower than a model's kernels. It gets the padding that mates would bring."""
    try:
        return search(batch)
    except (RuntimeError, ValueError, IndexError) as error:
        narrowest = min((batch.arrays[key].shape[1] for key in batch.lengths), default=_WIDTHS[-1])
        for width in (width for width in _WIDTHS if width > narrowest and not is_out_of_memory(error)):
            wider = {key: _widened(batch.arrays[key], width) for key in batch.lengths}
            with suppress(RuntimeError, ValueError, IndexError):
                return search(replace(batch, arrays=batch.arrays | wider))
        raise


def _widened(array: np.ndarray, width: int) -> np.ndarray:
    return np.pad(array, [(0, max(width - size, 0) if axis == 1 else 0) for axis, size in enumerate(array.shape)])


class _Speller:
    """From labels to the text that is written and scored."""

    def __init__(self, dataset: Dataset, templates: Mapping[str, Any], options: SearchOptions) -> None:
        self._target, self._clean = options.search_target, options.search_postprocess or str
        self._scores_labels = options.search_references is None
        if self._target not in {"classes", *dataset.spec, *templates}:
            raise ConfigError(f"search_target is {self._target!r}, but the dataset has {', '.join(dataset.spec)}.")

        def vocab_of(key: str) -> Vocabulary | None:
            field, labels = dataset.spec.get(key), getattr(templates.get(key), "sparse_dim", None)
            return (field and field.vocab) or (labels and labels.vocab)

        is_language_model = len(templates) == 1 and self._target not in dataset.spec
        keys = [self._target, "classes", *(templates if is_language_model else ())]
        self._vocab = as_vocabulary(options.search_vocab) or next(filter(None, map(vocab_of, keys)), None)
        self._reference_vocab = vocab_of(self._target) or self._vocab
        if self._vocab is None:
            warn_once(f"{self._target!r} has no vocabulary, so labels stay numbers. Set search_target or search_vocab.")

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
