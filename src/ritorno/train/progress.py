"""What a pass over a dataset tells whoever watches it."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from ritorno.data.batching import Batch
from ritorno.data.loader import Loader
from ritorno.text.scoring import Score
from ritorno.train.model import Model
from ritorno.train.scores import Scores
from ritorno.train.store import Store
from ritorno.train.updater import Updater


@dataclass
class Run:
    """A training, as its watches may read it. `searches` has each dev set's latest search, and the epoch of that."""

    model: Model
    updater: Updater
    store: Store
    loaders: Mapping[str, Loader]
    searches: Mapping[str, tuple[int, Score]]
    seconds_waited: float = 0.0

    def shown_to(self, watch: "Watch") -> "Watch":
        return lambda current: watch(replace(current, run=self))

    def timing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches. The time until each is there is added to `seconds_waited`."""
        asked = time.perf_counter()
        for batch in batches:
            self.seconds_waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()


@dataclass(frozen=True)
class Pass:
    """A pass that is resumed begins with the share `done`. Only the passes of a training have a `run`."""

    title: str
    device: torch.device
    learns: bool = False
    done: float = 0.0
    run: Run | None = None


Meter = Callable[[Batch, Scores, Scores], None]
"""Is told of each batch, with its own scores and those of the pass so far."""

Watch = Callable[[Pass], AbstractContextManager[Meter]]
"""Lasts as long as the pass does."""
