"""Run a config's search over a dataset, and score what it finds."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ritorno.data.batching import Batch, Cursor
from ritorno.data.loader import Loader
from ritorno.inference.search.detokenize import Detokenizer, label_key
from ritorno.inference.search.options import SearchOptions
from ritorno.inference.search.order import EPOCH
from ritorno.runtime.inputs import InputBuilder, declare
from ritorno.runtime.metrics import LossAccumulator
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.oom import in_parts
from ritorno.runtime.passes import PassCallback, PassInfo, split_pass
from ritorno.search import Hypotheses
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, brief
from ritorno.system.memory import is_out_of_memory
from ritorno.text.scoring import Score, score
from ritorno.text.transcripts import Transcript, read_transcripts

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
    model: ModelRunner, data: Loader, options: SearchOptions, watch: PassCallback, done: Collection[int] = ()
) -> Generator[Decoded, None, None]:
    """One result for each sequence whose position is not `done`. The ranks share the work, and each gets all."""
    step = with_keywords(options.search_step, "search_step", "model", "extern_data")
    templates, target = declare("extern_data", model.options.extern_data), options.search_target
    speller = Detokenizer(data.dataset.spec, templates.data, options)
    for key in {target, label_key(target, templates.data)} - data.dataset.spec.keys():
        templates.data.pop(key, None)  # Data to be decoded often has no targets.
    inputs = InputBuilder(templates, data.dataset, model.device, with_targets=False, pins_memory=data.pins_memory)

    def run(batch: Batch) -> list[Decoded]:
        found = _with_room(partial(_search, model, step, inputs), batch)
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

    def run_undone(batch: Batch, _: int) -> list[Decoded]:
        parts = () if all(position in done for position in batch.positions.tolist()) else in_parts(run, batch)
        return [result for part in parts for result in part if result.position not in done]

    start = Cursor(EPOCH, next(position for position in count() if position not in done))
    with (
        model.scope(training=False),
        closing(data),
        watch(PassInfo("Search", model.device)) as on_batch,
        closing(split_pass(data, start, run_undone)) as results,
    ):
        for found, batch in results:
            yield from found
            if batch:
                on_batch(batch, LossAccumulator(), LossAccumulator())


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


def _search(model: ModelRunner, step: Callable[..., Any], inputs: InputBuilder, batch: Batch) -> Hypotheses:
    returned: list[Any] = []
    model.run(lambda **arguments: returned.append(step(**arguments)), inputs, batch, stage="forward_step")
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
            with suppress(Exception):  # Then the padding was not the cause. One sequence shows that quickly.
                search(_widened(batch.take(slice(1)), width))
                return search(_widened(batch, width))
        raise


def _widened(batch: Batch, width: int) -> Batch:
    def padded(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, max(width - size, 0) if axis == 1 else 0) for axis, size in enumerate(array.shape)])

    return replace(batch, arrays=batch.arrays | {key: padded(batch.arrays[key]) for key in batch.lengths})
