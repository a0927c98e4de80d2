"""What every random-access store of sequences offers."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from ritorno.data.block import Block, Ragged
from ritorno.data.tags import Tags
from ritorno.text import Vocabulary

T = TypeVar("T")

_BLOCK_BYTES = 2**22
_MAX_BLOCK_SIZE = 8192
_MAX_OPEN_FILES = 128


@dataclass(frozen=True)
class Field:
    """One key of a source."""

    dtype: str
    """NumPy's name, or "string"."""
    shape: tuple[int | None, ...]
    """Of one sequence, with None for time."""
    num_classes: int | None = None
    """For sparse data, where it is known."""
    vocab: Vocabulary | None = None

    @classmethod
    def of_labels(cls, vocab: Vocabulary, dtype: str) -> "Field":
        return cls(dtype, (None,), vocab.num_labels, vocab)


class Source(ABC):
    """Sequences by index. It knows nothing of epochs, and several threads may read at once."""

    spec: Mapping[str, Field]
    tags: Tags
    block_size: int
    """How many sequences to read at a time."""
    num_readers: int = 0
    """How many threads can usefully read ahead. None are needed where reading is cheap."""

    def __len__(self) -> int:
        return len(self.tags)

    @abstractmethod
    def sort_keys(self) -> np.ndarray:
        """For each sequence, the measure of its length by which orderings sort."""

    @abstractmethod
    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Block:
        """The sequences at `indices`, which is not empty. All that is random in one follows from its seed."""

    def lengths(self, key: str) -> np.ndarray:
        """The true length of each sequence. Sources that don't store it have to read everything."""
        lengths = np.ones(len(self), np.int64)
        for start in range(0, len(self), self.block_size):
            indices = np.arange(start, min(start + self.block_size, len(self)))
            if isinstance(column := self.read(indices, seeds=indices).columns[key], Ragged):
                lengths[indices] = column.lengths
        return lengths


def block_size_for(total_bytes: float, num_seqs: int) -> int:
    """Enough sequences to spread the cost of a read, and few enough to hold many blocks in memory."""
    return int(np.clip(_BLOCK_BYTES * num_seqs / max(total_bytes, 1), 1, _MAX_BLOCK_SIZE))


class OpenFiles(Generic[T]):
    """Opens files on first use, anew in each process, and keeps only the latest open. Use a file under `lock`."""

    def __init__(self, open_file: Callable[[str], T]) -> None:
        self._open_file = open_file
        self._cached = lru_cache(_MAX_OPEN_FILES)(lambda path, _process: open_file(path))
        self.lock = threading.Lock()

    def __getitem__(self, path: str) -> T:
        return self._cached(path, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self._open_file,)
