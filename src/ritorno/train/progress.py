"""What a pass over a dataset tells whoever watches it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

ReadScores = Callable[[], Mapping[str, float]]


class Meter(Protocol):
    def advance(self, num_seqs: int, done: float, read_scores: ReadScores) -> None:
        """One more batch is through, and the share `done` of the pass. Reading the scores waits for the device."""


Watch = Callable[[str], AbstractContextManager[Meter]]
"""Takes the title of a pass, and lasts as long as the pass does."""
