"""From label ids to the text that people read, and to the labels of each of its words."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from ritorno.text.vocabulary import Vocabulary


def spell(vocab: Vocabulary, labels: list[int]) -> str:
    """With subwords joined, and without the `seq_postfix`."""
    return vocab.joined(_without_postfix(vocab, labels))


def words_of(vocab: Vocabulary, labels: list[int]) -> Iterator[tuple[str, slice]]:
    """Each word, and its place in `labels`. To suit any vocabulary, it looks at what each prefix of them spells."""
    labels = _without_postfix(vocab, labels)
    words = vocab.joined(labels).split()
    letters, counts, sizes = "".join(words), [], []
    for count in range(len(labels) + 1):
        if letters.startswith(prefix := "".join(vocab.joined(labels[:count]).split())):  # not within a character
            counts.append(count)
            sizes.append(len(prefix))
    start = 0
    for word in words:
        end = start + len(word)
        yield word, slice(counts[bisect_right(sizes, start) - 1], counts[bisect_left(sizes, end)])
        start = end


def _without_postfix(vocab: Vocabulary, labels: list[int]) -> list[int]:
    size = len(vocab.seq_postfix)
    return labels[:-size] if size and labels[-size:] == vocab.seq_postfix else labels
