"""The removal of utterances that are too long for a project's model."""

from collections.abc import Callable
from dataclasses import replace
from itertools import filterfalse

from ritorno.data.sources.speech import Utterance
from ritorno.new.project import encode_lines
from ritorno.new.speech_corpus import SpeechCorpus
from ritorno.system.errors import DataError


def leave_out_long_recordings(corpus: SpeechCorpus, max_seconds: float) -> SpeechCorpus:
    """Return the corpus without the recordings that last over `max_seconds`, as `leave_out` does."""
    return leave_out(
        corpus,
        lambda each: (each.duration or 0) > max_seconds,
        f"the model trains on at most {max_seconds} s at a time",
        "Give it the columns start and end, or cut the recordings with `ritorno align`.",
    )


def leave_out(corpus: SpeechCorpus, is_too_long: Callable[[Utterance], bool], limit: str, advice: str) -> SpeechCorpus:
    """Return the corpus without the utterances that exceed a `limit`. Raise `DataError` if a set has no others.

    Only the dev set gets a list of its ids, since the training drops such utterances by `max_seq_length`.
    """
    project = corpus.project
    train, dev = (list(filterfalse(is_too_long, part.utterances)) for part in (corpus.train, corpus.dev))
    if not (train and dev):
        use = "for the dev set" if train else "to train on"
        raise DataError(f"{corpus.manifest} has no recording {use}, since {limit}. {advice}")
    num_long = len(corpus.train.utterances) + len(corpus.dev.utterances) - len(train) - len(dev)
    if num_long:
        project.summary += f" {num_long:,} of the recordings are left out, since {limit}."
    options = corpus.dev.options
    if len(dev) < len(corpus.dev.utterances):
        project.files["short_dev.ids"] = encode_lines([each.tag for each in dev])
        options = options | {"segment_file": "short_dev.ids"}
    return replace(
        corpus, train=replace(corpus.train, utterances=train), dev=replace(corpus.dev, utterances=dev, options=options)
    )
