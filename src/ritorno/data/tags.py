"""The names of a source's sequences, without a Python object for each."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ritorno.system.errors import DataError, brief
from ritorno.system.log import warn_once
from ritorno.text.files import FilePath, read_text
from ritorno.text.literals import is_pickle, read_pickle

MAX_TAG_BYTES = 4096  # Each tag takes the room of the longest.


class Tags(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encoded(self, indices: np.ndarray | None = None) -> np.ndarray:
        """The tags at `indices`, or all, as an array of UTF-8 bytes."""

    def take(self, indices: np.ndarray) -> np.ndarray:
        """The tags at `indices`, as an array of str."""
        encoded = self.encoded(indices)
        try:
            return encoded.astype(str)  # Quick, but for ASCII only.
        except UnicodeDecodeError:
            return np.char.decode(encoded, "utf-8", "replace")

    def __getitem__(self, index: int | np.integer) -> str:
        return str(self.take(np.array([index]))[0])

    def same_as(self, other: "Tags") -> bool:
        return self is other or (len(self) == len(other) and np.array_equal(self.encoded(), other.encoded()))

    def find(self, wanted: "Tags") -> np.ndarray:
        """The index here of each wanted tag, or -1. Of equal tags, the last is found."""
        if not len(self):
            return np.full(len(wanted), -1)
        own, others = self.encoded(), wanted.encoded()
        order = np.argsort(own, kind="stable")
        found = order[np.searchsorted(own[order], others, side="right") - 1]
        return np.where(own[found] == others, found, -1)


class ListedTags(Tags):
    def __init__(self, encoded: np.ndarray) -> None:
        self._encoded = encoded

    @classmethod
    def of(cls, tags: Sequence[str] | Sequence[bytes], origin: FilePath) -> "ListedTags":
        encoded = [tag.encode() if isinstance(tag, str) else tag for tag in tags]
        if len(longest := max(encoded, key=len, default=b"")) > MAX_TAG_BYTES:
            raise DataError(f"{os.fspath(origin)}: the tag {brief(longest)} is longer than {MAX_TAG_BYTES} bytes.")
        return cls(np.array(encoded, f"S{max(len(longest), 1)}"))

    @classmethod
    def joined(cls, parts: Sequence[Tags]) -> "ListedTags":
        return cls(np.concatenate([np.empty(0, "S1"), *(part.encoded() for part in parts)]))

    def __len__(self) -> int:
        return len(self._encoded)

    def encoded(self, indices: np.ndarray | None = None) -> np.ndarray:
        return self._encoded if indices is None else self._encoded[indices]


class NumberedTags(Tags):
    """A prefix and the sequence's index. `gaps` holds the index that follows each line left out of the count."""

    def __init__(self, prefix: str, count: int, gaps: np.ndarray) -> None:
        self.prefix, self._count, self.gaps = prefix, count, gaps

    def __len__(self) -> int:
        return self._count

    def encoded(self, indices: np.ndarray | None = None) -> np.ndarray:
        numbers = np.arange(self._count) if indices is None else indices
        return np.char.add(self.prefix.encode(), numbers.astype(f"S{len(str(self._count))}"))

    def same_as(self, other: Tags) -> bool:
        if isinstance(other, NumberedTags):
            return (self.prefix, len(self)) == (other.prefix, len(other))
        return super().same_as(other)


def read_tags(path: FilePath) -> Tags:
    """A file with one tag a line, or a pickled list."""
    if is_pickle(path):
        return tags_from_list(read_pickle(path), path)
    return ListedTags.of([tag for line in read_text(path).splitlines() if (tag := line.strip())], path)


def tags_from_list(tags: Any, origin: FilePath) -> Tags:
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        raise DataError(f"{os.fspath(origin)} must hold a list of tags, not {brief(tags)}.")
    return ListedTags.of(tags, origin)


def select_listed(tags: Tags, path: FilePath) -> np.ndarray:
    """True for each of `tags` that the file lists. Warns of listed tags that are not among them."""
    listed = read_tags(path)
    chosen = listed.find(tags) >= 0
    absent = np.flatnonzero(tags.find(listed) < 0)
    if len(tags) and not chosen.any():
        theirs = f"Its first tag is {brief(listed[0])}" if len(listed) else "It is empty"
        raise DataError(
            f"{os.fspath(path)} lists none of the sequences. {theirs}; the data's first is {brief(tags[0])}."
        )
    if len(absent):
        warn_once(
            f"{os.fspath(path)}: {len(absent)} of its {len(listed)} tags are not in the data, "
            f"such as {brief(listed[absent[0]])}."
        )
    return chosen
