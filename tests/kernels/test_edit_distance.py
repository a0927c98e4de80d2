import torch
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from ritorno.kernels.edit_distance import edit_distance

labels = st.lists(st.integers(0, 3), max_size=9)


def padded(rows):
    width = max(map(len, rows))
    return torch.tensor([row + [1] * (width - len(row)) for row in rows]), torch.tensor(list(map(len, rows)))


@given(st.lists(st.tuples(labels, labels), min_size=1, max_size=4))
def test_it_agrees_with_rapidfuzz(pairs):
    first, second = zip(*pairs, strict=True)
    assert edit_distance(*padded(first), *padded(second)).tolist() == [Levenshtein.distance(*pair) for pair in pairs]
