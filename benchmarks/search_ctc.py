"""CTC prefix search against pyctcdecode at the same beam: `python -m benchmarks.search_ctc`.

It needs `pip install --no-deps pyctcdecode pygtrie`: the package's own pins would replace NumPy. pyctcdecode also
prunes by thresholds, as it does by default. Both sides have one thread, take turns, and keep their best time.
"""

import logging
import string

import torch

from benchmarks.search_gpt2 import best_times
from ritorno import search

NUM_SEQS, FRAMES, ROUNDS = 32, 300, 2
CASES = (29, 16), (29, 100), (1000, 16)  # labels and beam


def posteriors(num_labels):
    """As peaked as a trained model's: mostly blanks, and a close rival in some frames."""
    shape = NUM_SEQS, FRAMES, 1
    path = torch.randint(1, num_labels, shape) * (torch.rand(shape) < 0.35)
    logits = torch.randn(NUM_SEQS, FRAMES, num_labels).scatter_add(2, path, torch.full(shape, 12.0))
    return logits.scatter_add(2, torch.randint(num_labels, shape), 13 * torch.rand(shape)).log_softmax(-1)


def compare(num_labels, beam):
    from pyctcdecode import build_ctcdecoder

    symbols = ["", *string.ascii_letters, *map(chr, range(0x4E00, 0x9000))][:num_labels]
    peer, log_probs, lengths = build_ctcdecoder(symbols), posteriors(num_labels), [FRAMES] * NUM_SEQS
    results = best_times(
        {
            "ours": lambda: search.ctc_beam_search(log_probs, lengths=lengths, blank=0, beam_size=beam),
            "theirs": lambda: [peer.decode(each, beam_width=beam) for each in log_probs.numpy()],
        },
        ROUNDS,
    )
    (ours, found), (theirs, texts) = results.values()
    same = sum(labels == [*map(symbols.index, text)] for labels, text in zip(found.best(), texts, strict=True))
    print(
        f"{num_labels} labels, beam {beam}: {theirs / ours:.1f}x ({ours:.2f} s against {theirs:.2f} s), "
        f"{same} of {NUM_SEQS} outputs the same"
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # pyctcdecode misses KenLM, which is not used here
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{NUM_SEQS} sequences of {FRAMES} frames")
    for case in CASES:
        compare(*case)
