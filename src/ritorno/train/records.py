"""The results of training steps: on the device until their update is read, and then in the epoch's metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ritorno.distributed.collectives import all_gather_object
from ritorno.runtime.metrics import LossAccumulator
from ritorno.runtime.transfer import HostCopy
from ritorno.runtime.unalignable import UnalignableCounter
from ritorno.system.errors import short_repr
from ritorno.system.rank import get_current_rank
from ritorno.train.executor import MicroBatch
from ritorno.train.optim.updater import UpdateChecks
from ritorno.train.strategies.rank_batches import RankBatch


@dataclass
class StepRecord:
    """A step, kept until its update is checked so that it can be run again.

    `parts` holds its batch, or the parts of the batch after an OOM. `alignable` holds the alignability flags of each
    part, and `objectives` is that of `StepOutput`.
    """

    batch: RankBatch
    parts: list[MicroBatch]
    scores: LossAccumulator = field(default_factory=lambda: LossAccumulator(is_final=False))
    alignable: list[list[torch.Tensor]] = field(default_factory=list)
    objectives: frozenset[str] = frozenset()

    @property
    def step(self) -> int:
        return self.parts[0].step

    def __str__(self) -> str:
        return f"step {self.step}, on {short_repr(self.batch.batch.tags.tolist())}"


class PendingUpdate:
    """An update's checks, loss sums and alignability flags, which one asynchronous copy brings to the host."""

    def __init__(self, records: Sequence[StepRecord], checks: UpdateChecks) -> None:
        self.records, self.checks = records, checks
        values = list(checks)
        for record in records:
            values += [value for summed, count, _ in record.scores.totals.values() for value in (summed, count)]
            values += [flags for part in record.alignable for flags in part]
        self._copy = HostCopy(values)

    def read(self, logged_norm_name: str | None) -> None:
        """Wait for the copy, and replace the device's tensors in `checks` and in the records by the host's values."""
        values = iter(self._copy.read())
        self.checks = UpdateChecks(*(_to_float(next(values)) for _ in self.checks))
        for record in self.records:
            record.scores.totals = {
                name: (float(next(values)), float(next(values)), with_exp)
                for name, (_, _, with_exp) in record.scores.totals.items()
            }
            record.alignable = [[next(values) for _ in part] for part in record.alignable]
            record.scores.is_final = True
        norm = self.checks.logged_norm
        if logged_norm_name and norm is not None:
            # An overflow under the gradient scaler would spoil the epoch's mean.
            total = (norm, 1.0, False) if math.isfinite(norm) else (0.0, 0.0, False)
            self.records[-1].scores.totals[logged_norm_name] = total


class EpochMetrics:
    """The training scores and the count of unalignable targets of one epoch.

    `scores` covers the updates that were applied. On several ranks, it covers those up to the last `reduce_over_ranks`.
    """

    def __init__(self) -> None:
        self.scores, self.unalignable = LossAccumulator(), UnalignableCounter()
        self._objectives: set[str] = set()
        self._unreduced: list[tuple[int, dict[str, Any]]] = []

    def add(self, records: Sequence[StepRecord], *, with_scores: bool) -> None:
        """Add the steps of an update that has been read."""
        for record in records:
            self._objectives |= record.objectives
            for part, flags in zip(record.parts, record.alignable, strict=True):
                self.unalignable.add(part.batch.tags, flags)
            if with_scores and get_current_rank().count == 1:
                self.scores.add(record.scores)
            elif with_scores:
                self._unreduced.append((record.step, record.scores.totals))

    def reduce_over_ranks(self) -> None:
        """Add the new scores of all ranks, in step order, so that the sums do not depend on when this is called."""
        entries = [entry for of_rank in all_gather_object(self._unreduced) for entry in of_rank]
        for _, totals in sorted(entries, key=lambda entry: entry[0]):
            self.scores.add(LossAccumulator(totals))
        self._unreduced = []

    def list_nonzero_objectives(self) -> list[str]:
        """Return the names of the minimised losses that were not 0 throughout the epoch. All ranks must call this."""
        objectives = set().union(*all_gather_object(self._objectives))
        return [name for name, (summed, _, _) in self.scores.read_totals().items() if summed and name in objectives]

    def state_dict(self) -> dict[str, Any]:
        return {
            "scores": self.scores.read_totals(),
            "unfit_targets": self.unalignable.read_counts(),
            "objectives": sorted(self._objectives),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scores = LossAccumulator(dict(state["scores"]))
        self.unalignable = UnalignableCounter(state["unfit_targets"])
        self._objectives = set(state["objectives"])


def _to_float(value: Any) -> Any:
    return value if value is None else float(value)
