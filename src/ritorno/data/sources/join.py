"""Several sources side by side, matched by tag: RETURNN's MetaDataset."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ritorno.data.block import Block
from ritorno.data.source import Source
from ritorno.data.tags import NumberedTags, Tags
from ritorno.system.errors import DataError, brief
from ritorno.system.log import warn_once


class JoinedSource(Source):
    """Sequence i consists of the sequence named `tags[part][i]` in each part, and has the leader's tag.

    `keys` says for each key from which part it comes, and its name there.
    Orderings sort by the true lengths of the leader's key `sort_by`, or else as the leader's own do.
    """

    def __init__(
        self,
        parts: Mapping[str, Source],
        keys: Mapping[str, tuple[str, str]],
        tags: Mapping[str, Tags],
        *,
        leader: str,
        sort_by: str | None = None,
    ) -> None:
        self._parts, self._keys, self._wanted, self._leader, self._sort_by = parts, keys, tags, leader, sort_by
        self._read_parts = list(dict.fromkeys(part for part, _ in keys.values()))
        self._rows = {name: _match(name, part.tags, tags[name]) for name, part in parts.items()}
        self.tags = tags[leader]
        self.spec = {key: parts[part].spec[name] for key, (part, name) in keys.items()}
        self.block_size = min(part.block_size for part in parts.values())
        self.num_readers = max(part.num_readers for part in parts.values())

    def require(self, indices: np.ndarray) -> None:
        """Raise unless each part has these sequences."""
        for name in self._parts:
            self._rows_in(name, indices)

    def _rows_in(self, name: str, indices: np.ndarray) -> np.ndarray:
        if (all_rows := self._rows[name]) is None:
            return indices
        rows = all_rows[indices]
        if len(missing := indices[rows < 0]):
            own = self._parts[name].tags
            example = f" Its first is {brief(own[0])}." if len(own) else ""
            raise DataError(
                f"The part {name!r} lacks {len(missing)} of the {len(self)} sequences to join, such as "
                f"{brief(self._wanted[name][missing[0]])}. It has {len(own)}.{example} All parts need the same tags."
            )
        return rows

    def sort_keys(self) -> np.ndarray:
        return self._sort_keys

    @cached_property
    def _sort_keys(self) -> np.ndarray:
        leader = self._parts[self._leader]
        keys = leader.sort_keys() if self._sort_by is None else leader.lengths(self._sort_by)
        return keys[self._rows_in(self._leader, np.arange(len(self)))]

    def lengths(self, key: str) -> np.ndarray:
        part, name = self._keys[key]
        return self._parts[part].lengths(name)[self._rows_in(part, np.arange(len(self)))]

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Block:
        blocks = {name: self._parts[name].read(self._rows_in(name, indices), seeds) for name in self._read_parts}
        invalid = [block.invalid for block in blocks.values() if block.invalid is not None]
        columns = {key: blocks[part].columns[name] for key, (part, name) in self._keys.items()}
        return Block(columns, np.logical_or.reduce(invalid) if invalid else None)


def _match(name: str, own: Tags, wanted: Tags) -> np.ndarray | None:
    """The row of each wanted tag, or -1. None if each is in its own place."""
    if isinstance(own, NumberedTags) and isinstance(wanted, NumberedTags):
        if len(own) > len(wanted):
            warn_once(f"The part {name!r} has {len(own)} lines, but is joined with {len(wanted)}. Are they parallel?")
        elif len(own) == len(wanted) and not np.array_equal(own.gaps, wanted.gaps):
            warn_once(
                f"The part {name!r} has blank lines in other places than the text that it is joined with. "
                "They are skipped, which shifts the lines after them. To keep them, set skip_empty_lines=False."
            )
    return None if own.same_as(wanted) else own.find(wanted)
