"""Against all paths, listed one by one."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ritorno.kernels import automaton, topologies

BLANK, CLASSES, FRAMES, LABELS = 1, 3, 5, 3
sequences = st.tuples(st.integers(0, FRAMES), st.lists(st.sampled_from([0, 2]), max_size=LABELS))


def paths_for(labels, frames, loop):
    for path in itertools.product(range(CLASSES), repeat=frames):
        merged = [label for label, _ in itertools.groupby(path)] if loop else path
        if [label for label in merged if label != BLANK] == labels:
            yield list(path)


@pytest.mark.parametrize("loop", [True, False])
@given(batch=st.lists(sequences, min_size=1, max_size=3))
def test_sums_and_best_paths(batch, loop):
    log_probs = torch.randn(len(batch), FRAMES, CLASSES).log_softmax(-1).requires_grad_()
    frames, lengths = torch.tensor([(count, len(labels)) for count, labels in batch]).T
    padded = torch.tensor([labels + [2] * (LABELS - len(labels)) for _, labels in batch])
    arguments = log_probs, frames, topologies.ctc(padded, lengths, BLANK, loop)
    sums, best = automaton.full_sum(*arguments), automaton.viterbi(*arguments).labels
    needed = topologies.ctc_frames_needed(padded, lengths) if loop else lengths
    for row, (count, labels) in enumerate(batch):
        paths = list(paths_for(labels, count, loop))
        assert bool(paths) == (needed[row] <= count)
        if not paths:
            assert best[row].tolist() == [0] * FRAMES
            continue
        scores = torch.stack([log_probs[row, range(count), path].sum() for path in paths])
        assert best[row].tolist() == paths[scores.argmax()] + [0] * (FRAMES - count)
        results = [(x, *torch.autograd.grad(x, log_probs, retain_graph=True)) for x in (sums[row], scores.logsumexp(0))]
        torch.testing.assert_close(*results)
