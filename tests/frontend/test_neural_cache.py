"""`rf.NeuralCache`: against a loop over positions, and in steps and chunks against the whole sequence."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import ritorno.frontend as rf
from ritorno import Dim, single_step_dim
from tests.support.streaming import randomize

BATCH, HIDDEN, LABELS, OUT = Dim(2, name="batch"), Dim(5, name="hidden"), Dim(7, name="labels"), Dim(3, name="out")


def run(cache, hidden, labels, lengths, state=None):
    time = Dim(rf.convert_to_tensor(lengths, dims=[BATCH]), name="time")
    width = max(lengths)
    output, state = cache(
        rf.convert_to_tensor(hidden[:, :width], dims=[BATCH, time, HIDDEN]),
        rf.convert_to_tensor(labels[:, :width], dims=[BATCH, time], sparse_dim=LABELS),
        spatial_dim=time,
        state=state,
    )
    return output.copy_compatible_to_dims_raw([BATCH, time, cache.out_dim]), state


def compute_by_loop(cache, hidden, labels):
    def normalize(x, norm):
        return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.scale.raw_tensor

    states = normalize(hidden @ cache.key.weight.raw_tensor + cache.key.bias.raw_tensor, cache.key_norm)
    values = normalize(cache.value.weight.raw_tensor[labels], cache.value_norm)
    found = []
    for position, query in enumerate(states):
        scores = [torch.zeros(()), *(1.5 * query @ key / len(key) ** 0.5 for key in states[:position])]
        found.append(torch.stack(scores).softmax(0) @ values[: position + 1])
    return torch.stack(found) @ cache.proj.weight.raw_tensor + cache.proj.bias.raw_tensor


@given(
    first=st.lists(st.integers(1, 6), min_size=2, max_size=2),
    second=st.lists(st.integers(1, 6), min_size=2, max_size=2),
)
def test_whole_sequences_and_chunks_equal_a_loop_over_positions(first, second):
    cache = randomize(rf.NeuralCache(HIDDEN, LABELS, OUT, key_dim=4))
    hidden, labels = torch.randn(2, 2, 6, 5), torch.randint(7, (2, 2, 6))
    for chunk, lengths in zip(hidden, (first, second), strict=True):
        for row, length in zip(chunk, lengths, strict=True):
            row[length:] = torch.nan
    start, state = run(cache, hidden[0], labels[0], first, cache.default_initial_state(batch_dims=[BATCH]))
    rest, _ = run(cache, hidden[1], labels[1], second, state)
    for row, (before, after) in enumerate(zip(first, second, strict=True)):
        joined = [torch.cat([x[0, row, :before], x[1, row, :after]]) for x in (hidden, labels)]
        actual = torch.cat([start[row, :before], rest[row, :after]])
        torch.testing.assert_close(actual, compute_by_loop(cache, *joined))


def test_steps_equal_the_whole_sequence():
    cache = randomize(rf.NeuralCache(HIDDEN, LABELS, OUT, key_dim=4))
    hidden, labels = torch.randn(2, 6, 5), torch.randint(7, (2, 6))
    expected, _ = run(cache, hidden, labels, [6, 6])
    state = cache.default_initial_state(batch_dims=[BATCH])
    for position in range(6):
        output, state = cache(
            rf.convert_to_tensor(hidden[:, position], dims=[BATCH, HIDDEN]),
            rf.convert_to_tensor(labels[:, position], dims=[BATCH], sparse_dim=LABELS),
            spatial_dim=single_step_dim,
            state=state,
        )
        torch.testing.assert_close(output.copy_compatible_to_dims_raw([BATCH, OUT]), expected[:, position])


def test_an_untrained_cache_recalls_the_label_that_followed_the_same_state():
    torch.manual_seed(0)
    cache = rf.NeuralCache(HIDDEN, LABELS, Dim(64, name="out"))
    labels = torch.tensor([[0, 1, 2, 3, 4, 1], [4, 3, 2, 1, 0, 3]])
    output, _ = run(cache, torch.eye(5)[labels], labels, [6, 6])
    all_labels = rf.range_over_dim(LABELS)
    features = cache.proj(cache.value_norm(cache.value(all_labels))).raw_tensor
    assert torch.cdist(output[:, -1], features).argmin(1).tolist() == [2, 2]
