"""Cut a run of blocks into padded batches."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from ritorno.data.block import Block, Column, Ragged, Rows, pad
from ritorno.data.source import Field
from ritorno.system.errors import ConfigError, brief, did_you_mean
from ritorno.system.log import warn_once

Limit = int | float | Mapping[str, int | float | None] | None
"""One number for all keys, or one for each key that it names. None, 0, a negative and infinity are no limit."""

_UNLIMITED = 2**62
_WIDER_IN_TORCH: dict[np.dtype, np.dtype] = {
    np.dtype("uint16"): np.dtype("int32"),
    np.dtype("uint32"): np.dtype("int64"),
}


@dataclass(frozen=True)
class BatchOptions:
    batch_size: Limit = None
    """The most frames in a batch, padding included. A longer sequence gets a batch of its own."""
    max_seqs: int | None = None
    min_seq_length: Limit = None
    max_seq_length: Limit = None


@dataclass(frozen=True)
class Cursor:
    """A place between two batches. The batcher forgets everything there, so it is all that a restart needs.

    Checkpoints store its fields, so they are builtins and each has a default.
    """

    epoch: int = 1
    position: int = 0
    """In the epoch's plan."""


@dataclass(frozen=True, eq=False)
class Batch:
    arrays: dict[str, np.ndarray]
    """Batch axis first, padded with zeros. The receiver owns them."""
    lengths: dict[str, np.ndarray]
    """As int32, for each key that has a time axis."""
    tags: np.ndarray
    cursor: Cursor
    """Where the next batch starts."""
    progress: float
    """The share of the epoch that is done after this batch."""

    def take(self, rows: slice) -> "Batch":
        """Some of the sequences, with no more padding than they need. Cursor and progress stay the whole batch's."""
        lengths = {key: values[rows] for key, values in self.lengths.items()}
        arrays = {key: array[rows] for key, array in self.arrays.items()}
        for key, values in lengths.items():
            arrays[key] = np.ascontiguousarray(arrays[key][:, : values.max(initial=0)])
        return replace(self, arrays=arrays, lengths=lengths, tags=self.tags[rows])


class Piece(NamedTuple):
    """Some sequences, and their positions in the plan."""

    positions: np.ndarray
    columns: dict[str, Column]

    def take(self, rows: Rows) -> "Piece":
        return Piece(self.positions[rows], {key: column[rows] for key, column in self.columns.items()})

    def lengths(self, key: str) -> np.ndarray:
        column = self.columns[key]
        assert isinstance(column, Ragged), "limits apply only to keys with a time axis"
        return column.lengths


class Batcher:
    """Greedy: a batch ends before the first sequence that would take it over a limit. It serves one epoch."""

    def __init__(self, options: BatchOptions, spec: Mapping[str, Field]) -> None:
        self._max_frames = _limits("batch_size", options.batch_size, spec)
        self._min_lengths = _limits("min_seq_length", options.min_seq_length, spec)
        self._max_lengths = _limits("max_seq_length", options.max_seq_length, spec)
        self._max_seqs = int(_bound("max_seqs", options.max_seqs) or _UNLIMITED)
        self.dropped: Counter[str] = Counter()
        """How many sequences were left out, by reason."""
        self.num_oversized = 0
        """How many sequences exceeded `batch_size` on their own."""

    def cut(self, blocks: Iterable[tuple[np.ndarray, Block]]) -> Iterator[list[Piece]]:
        """From blocks and their positions in the plan to the pieces of each batch."""
        pieces: list[Piece] = []
        count, room = 0, _UNLIMITED
        for positions, block in blocks:
            rest = self._filter(Piece(positions, block.columns), block.invalid)
            capacities, start = self._capacities(rest), 0
            while start < len(capacities):
                # The batch's capacity is the least among its members, so it only falls as the batch grows.
                ahead = capacities[start : start + min(room, capacities[start])]
                rooms = np.minimum(np.minimum.accumulate(ahead), room)
                taken = int(np.count_nonzero(rooms > np.arange(count, count + len(rooms))))
                if taken:
                    pieces.append(rest.take(slice(start, start + taken)))
                    start, count, room = start + taken, count + taken, int(rooms[taken - 1])
                if start < len(capacities) or count == room:
                    yield pieces
                    pieces, count, room = [], 0, _UNLIMITED
        if pieces:
            yield pieces

    def _filter(self, piece: Piece, invalid: np.ndarray | None) -> Piece:
        reasons = {} if invalid is None else {"with unknown symbols (error_on_invalid_seq=False)": invalid}
        for key, limit in self._min_lengths.items():
            reasons[f"with {key!r} shorter than min_seq_length ({limit:.10g})"] = piece.lengths(key) < limit
        for key, limit in self._max_lengths.items():
            reasons[f"with {key!r} longer than max_seq_length ({limit:.10g})"] = piece.lengths(key) > limit
        kept = np.ones(len(piece.positions), bool)
        for reason, applies in reasons.items():
            if count := int(np.count_nonzero(kept & applies)):
                self.dropped[reason] += count
                kept &= ~applies
        return piece.take(kept)

    def _capacities(self, piece: Piece) -> np.ndarray:
        """For each sequence, how many sequences a batch may hold that has it among them."""
        capacities = np.full(len(piece.positions), self._max_seqs)
        for key, limit in self._max_frames.items():
            lengths = piece.lengths(key)
            np.minimum(capacities, int(limit) // np.maximum(lengths, 1), out=capacities, where=lengths > 0)
        self.num_oversized += int(np.count_nonzero(capacities == 0))
        return np.maximum(capacities, 1)


def collate(pieces: list[Piece]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The arrays and the lengths of a batch."""
    arrays, lengths = {}, {}
    for key, first in pieces[0].columns.items():
        columns: list = [piece.columns[key] for piece in pieces]
        if isinstance(first, Ragged):
            arrays[key], lengths[key] = pad(columns, _WIDER_IN_TORCH.get(first.values.dtype, first.values.dtype))
        else:
            arrays[key] = np.concatenate(columns)
    return arrays, lengths


def _limits(option: str, limit: Limit, spec: Mapping[str, Field]) -> dict[str, float]:
    """The limit of each key that has one."""
    timed = [key for key, field in spec.items() if field.shape]
    by_key = limit if isinstance(limit, Mapping) else dict.fromkeys(timed, limit)
    for key in by_key:
        if key not in timed:
            hint = did_you_mean(str(key), timed)
            warn_once(f"{option} for {key!r} has no effect on a dataset without such sequences. {hint}")
    return {key: bound for key in timed if (bound := _bound(option, by_key.get(key)))}


def _bound(option: str, value: object) -> float | None:
    if value is None:
        return None
    if callable(value):
        raise ConfigError(f"A function as {option} is not supported yet. Give a number.")
    if not isinstance(value, Real) or math.isnan(value):
        raise ConfigError(f"{option} must be a number, not {brief(value)}.")
    return float(value) if 0 < float(value) < _UNLIMITED else None
