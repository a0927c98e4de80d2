"""The state of a training: the progress that a resume file stores, and the view that callbacks get."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ritorno.checkpoint.manager import CheckpointManager
from ritorno.data.loading.batch import Batch, Cursor
from ritorno.data.loading.loader import Loader
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.passes import PassCallback
from ritorno.text.scoring import Score
from ritorno.train.optim.updater import Updater


@dataclass
class EpochProgress:
    """The progress of an unfinished epoch. `fingerprint` tells whether `cursor` still fits the data.

    A resume file stores these fields under the key "place", so their names are fixed, and a new one needs a default.
    `done` is the finished fraction of the epoch. `scores`, `num_skipped`, `unfit_targets` and `objectives` are the
    state of `TrainStep`, and `tally` is the state of `Strategy`.
    """

    first_step: int
    first_rate: float | None = None
    cursor: Cursor | None = None
    fingerprint: str | None = None
    done: float = 0.0
    seconds: float = 0.0
    scores: dict[str, Any] = field(default_factory=dict)
    num_skipped: int = 0
    unfit_targets: tuple[int, int] = (0, 0)
    objectives: list[str] = field(default_factory=list)
    tally: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_saved(cls, fields: Mapping[str, Any]) -> "EpochProgress":
        return cls(**{**fields, "cursor": fields["cursor"] and Cursor(**fields["cursor"])})


@dataclass
class TrainingRun:
    """The parts of a training that callbacks may read. `searches` has each dev set's latest search score and epoch."""

    model: ModelRunner
    updater: Updater
    checkpoints: CheckpointManager
    loaders: Mapping[str, Loader]
    searches: Mapping[str, tuple[int, Score]]
    seconds_waited: float = 0.0

    def attach_to(self, callback: PassCallback) -> PassCallback:
        """Return a callback that passes this run on to `callback`, in `PassInfo.run`."""
        return lambda current: callback(replace(current, run=self))

    def time_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches`, and add the time spent waiting for each to `seconds_waited`."""
        began = time.perf_counter()
        for batch in batches:
            self.seconds_waited += time.perf_counter() - began
            yield batch
            began = time.perf_counter()
