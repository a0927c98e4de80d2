"""Random data with about the lengths of LibriSpeech's utterances and of WMT's sentences."""

import numpy as np

from benchmarks.corpus import write_hdf

SAMPLE_RATE, SUBWORDS, WORDS = 16_000, 10_240, 32_000
MAX_SECONDS, MAX_SUBWORDS, MAX_SOURCE_WORDS, MAX_TARGET_WORDS = 17, 80, 80, 88


def write_corpus(folder, *, utterances, sentences):
    """Write `speech-data.hdf`, `speech-classes.hdf`, and the same two files for `text`."""
    random = np.random.default_rng(0)

    # Most of LibriSpeech is cut near 14 seconds, and the rest is spread out below that.
    seconds = random.normal(14.3, 1.3, utterances).clip(1, MAX_SECONDS)
    is_short = random.random(utterances) < 0.3
    seconds[is_short] = random.uniform(1.5, 12, is_short.sum())
    samples = (SAMPLE_RATE * seconds).astype(int)
    audio = 0.1 * random.standard_normal((samples.sum(), 1), dtype="float32")
    write_hdf(folder / "speech-data.hdf", audio, samples, 1)

    source = random.gamma(3.5, 8, sentences).clip(3, MAX_SOURCE_WORDS).astype(int)
    label_files = {
        "speech-classes": (seconds * random.uniform(2.6, 4, utterances), SUBWORDS),
        "text-data": (source, WORDS),
        "text-classes": ((source * random.normal(1, 0.12, sentences)).clip(2, MAX_TARGET_WORDS), WORDS),
    }
    for name, (lengths, size) in label_files.items():
        lengths = lengths.astype(int)
        write_hdf(folder / f"{name}.hdf", (random.zipf(1.2, lengths.sum()) % size).astype("int32"), lengths, size)
