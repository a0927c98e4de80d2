"""A project that trains a speech recogniser from scratch: its vocabulary, its features and its model."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np

from ritorno.data.audio.extract import ExtractAudioFeatures
from ritorno.data.ragged import Ragged
from ritorno.data.sources.speech import UNDECODABLE_MESSAGE, SpeechSource, Utterance, probe_sample_rate
from ritorno.new.project import NewProject, format_dict
from ritorno.new.sizes import SpeechSize
from ritorno.new.speech_corpus import SpeechCorpus, add_character_vocabulary
from ritorno.new.speech_limits import leave_out_long_recordings
from ritorno.new.subwords import count_frequent_subwords, load_subwords, train_subwords
from ritorno.system.errors import DataError, short_repr
from ritorno.text import normalize_transcript

_MODEL_CLASSES = {"ctc": "ConformerCtc", "transducer": "ConformerTransducer", "attention": "ConformerAttention"}
_BEAM_SIZES = {"ctc": 1, "transducer": 1, "attention": 8}
_CHARACTERS = '{"class": "CharacterTargets", "vocab_file": folder / "characters.vocab", "unknown_label": "<unk>"}'
_SUBWORDS = '{"class": "SentencePieces", "model_file": folder / "text.subwords"}'

_MAX_RATE = 16_000
_FRAMES_PER_SECOND = 100
_MAX_SECONDS = 120  # The memory of attention grows with the square of a recording's length.
_MIN_BATCH_SIZE = 2000
_MAX_UNALIGNABLE_FRACTION = 0.001
_MIN_STRIDE = 2
_MAX_CHARACTER_STRIDE = 4
_MIN_SUBWORDS = 20
_MIN_SUBWORD_COUNT = 10
_NUM_PROBES = 50
_STREAMING_GAIN = -6, 6  # Without peak normalization, the model must learn to ignore the volume.
_STREAMING_LATENCY = 64  # in frames of the features. Training draws chunks of up to this size.


def make_speech_project(corpus: SpeechCorpus, size: SpeechSize, model: str, *, streaming: bool) -> NewProject:
    """Return a project for a Conformer. `model` is "ctc", "transducer" or "attention"."""
    corpus = leave_out_long_recordings(corpus, _MAX_SECONDS)
    project, train = corpus.project, corpus.train.utterances
    texts = [normalize_transcript(each.text) for each in train]
    subwords = _train_frequent_subwords(corpus, texts, size.max_subwords)
    labels = _add_vocabulary(corpus, texts, subwords)
    max_stride = size.max_stride if subwords else _MAX_CHARACTER_STRIDE
    stride = _choose_stride(corpus, labels, max_stride, highest_speed=max(size.augment.get("speed", [1])))

    settings = {**size.model, **size.decoders.get(model, {}), "stride": stride}
    augment = dict(size.augment)
    search_options = [f'beam_size=config.int("beam_size", {_BEAM_SIZES[model]}),  # 1 is greedy']
    if streaming:
        chunk_size = _STREAMING_LATENCY // stride
        settings.pop("batch_norm", None)  # A streaming model has none.
        settings |= {"streaming": True, "max_chunk_size": chunk_size}
        augment.setdefault("gain", _STREAMING_GAIN)
        search_options.append(
            f'max_latency_frames=config.int("max_latency_frames", {chunk_size * stride}) or None,'
            "  # as a stream, in 10 ms; 0 is offline"
        )
    num_frames = sum(map(_count_frames, train))
    wanted_batch_size = int(round(num_frames / len(train) * size.batch_seqs, -3))
    batch_size = min(max(wanted_batch_size, _MIN_BATCH_SIZE), size.batch_size)
    project.values = replace(size, model=settings, batch_size=batch_size).make_values(num_frames / batch_size)
    project.values |= corpus.format_values() | {
        "max_frames": _MAX_SECONDS * _FRAMES_PER_SECOND,
        "vocab": _SUBWORDS if subwords else _CHARACTERS,
        "audio": _format_audio_options(corpus, size.num_mel_filters, streaming=streaming),
        "augment": format_dict(augment),
        "model_class": _MODEL_CLASSES[model],
        "search_options": "\n    ".join(search_options),
    }
    return project


def _train_frequent_subwords(corpus: SpeechCorpus, texts: list[str], max_subwords: int) -> bytes | None:
    """Return a SentencePiece model without rare pieces, or None if the transcripts have too few frequent ones.

    A model cannot learn the sound of a rare piece, and its bundle would show that part of a transcript.
    """
    dev_texts = [normalize_transcript(each.text) for each in corpus.dev.utterances]
    while max_subwords >= _MIN_SUBWORDS:
        model = train_subwords(texts, dev_texts, max_subwords, corpus.manifest)
        num_frequent, num_merged = (count_frequent_subwords(model, texts, count) for count in (_MIN_SUBWORD_COUNT, 0))
        if num_frequent == num_merged:
            return model if num_merged else None
        max_subwords = num_frequent
    return None


def _add_vocabulary(corpus: SpeechCorpus, texts: list[str], subwords: bytes | None) -> list[list[str]]:
    """Add a vocabulary of `subwords`, or else of characters, to the project. Return each training text's labels."""
    project = corpus.project
    if subwords is None:
        project.summary += f" The vocabulary has {len(add_character_vocabulary(corpus))} characters."
        return list(map(list, texts))
    project.files["text.subwords"] = subwords
    pieces = load_subwords(subwords)
    project.summary += f" The vocabulary has {len(pieces):,} subwords."
    return pieces.encode(texts, out_type=str)


def _count_frames(utterance: Utterance) -> float:
    return (utterance.duration or 0) * _FRAMES_PER_SECOND


def _choose_stride(corpus: SpeechCorpus, labels: list[list[str]], max_stride: int, *, highest_speed: float) -> int:
    """Return the largest subsampling stride that lets CTC align nearly all training utterances with their `labels`.

    CTC needs a frame for each label, and a blank between two equal labels. All of the models have a CTC loss.
    Utterances that fit no stride do not lower it, and are named in the summary. Raise `DataError` if most are such.
    """
    largest_strides, unalignable = [], []
    for utterance, own_labels in zip(corpus.train.utterances, labels, strict=True):
        num_needed = len(own_labels) + sum(first == second for first, second in pairwise(own_labels))
        frames_per_label = _count_frames(utterance) / max(num_needed, 1)
        if frames_per_label < _MIN_STRIDE:
            unalignable.append(utterance.tag)
        else:
            largest_strides.append(int(frames_per_label / highest_speed))
    if unalignable:
        problem = (
            f"{len(unalignable):,} transcripts, such as that of {short_repr(unalignable[0])}, "
            "are too long for their recordings"
        )
        if len(unalignable) > len(largest_strides):
            raise DataError(f"{corpus.manifest}: {problem}. Check the column of the text, and any times.")
        corpus.project.summary += f" {problem}, so CTC cannot learn them."
    stride = sorted(largest_strides)[int(_MAX_UNALIGNABLE_FRACTION * len(largest_strides))]
    return min(max(stride, _MIN_STRIDE), max_stride)


def _format_audio_options(corpus: SpeechCorpus, num_mel_filters: int, *, streaming: bool) -> str:
    """Return the lines of the dict `audio`. For streaming, no feature depends on later audio."""
    train = corpus.train.utterances
    options: dict[str, Any] = {
        "sample_rate": min(probe_sample_rate(train, corpus.manifest), _MAX_RATE),
        "features": "db_mel_filterbank",
        "num_feature_filters": num_mel_filters,
    }
    mean, std_dev = -50, 35  # These suit any speech whose peak is normalised.
    if streaming:
        options["peak_normalization"] = False
        mean, std_dev = _measure_features(train, ExtractAudioFeatures(**options), str(corpus.manifest))
    options |= {"norm_mean": mean, "norm_std_dev": std_dev}
    return "\n    ".join(f"{name!r}: {value!r}," for name, value in options.items()).replace("'", '"')


def _measure_features(utterances: list[Utterance], audio: ExtractAudioFeatures, origin: str) -> tuple[int, int]:
    """Return the rounded mean and standard deviation of the features of a few utterances."""
    probes = utterances[:: len(utterances) // _NUM_PROBES + 1]
    rows = np.arange(len(probes))
    block = SpeechSource(probes, audio, None, origin=origin, skip_damaged=True).read(rows, seeds=rows)
    features = cast(Ragged, block.columns["data"]).values
    if not features.size:
        raise DataError(f"{origin}: {UNDECODABLE_MESSAGE.format(short_repr(probes[0].tag))}")
    return round(float(features.mean())), max(round(float(features.std())), 1)
