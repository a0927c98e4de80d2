"""`UnalignableCounter`: counts targets that are too long for their input, whose loss of 0 would look like success."""

from collections.abc import Sequence

import numpy as np
import torch

from ritorno.distributed.collectives import all_gather_object
from ritorno.system.errors import DataError
from ritorno.system.log import log

_ADVICE = "Subsample less, use larger units, speed the audio up less, or drop those sequences."
_NUM_EXAMPLES = 3
_MAX_PENDING = 1024


class UnalignableCounter:
    """Counts unalignable targets over a pass. Flags on a device are read only when the counts are needed."""

    def __init__(self, counts: Sequence[int] = (0, 0)) -> None:
        self._num_unalignable, self._num_targets = counts
        self._examples: dict[str, None] = {}
        self._pending: list[tuple[np.ndarray, Sequence[torch.Tensor]]] = []

    def add(self, tags: np.ndarray, alignable: Sequence[torch.Tensor]) -> None:
        """Count the flags of a `StepOutput`, whose batch has the sequences `tags`."""
        if alignable:
            self._pending.append((tags, tuple(alignable)))
            if alignable[0].is_cpu or len(self._pending) >= _MAX_PENDING:
                self._read()

    def read_counts(self) -> tuple[int, int]:
        """Return how many targets had no alignment, and how many there were."""
        self._read()
        return self._num_unalignable, self._num_targets

    def report(self, title: str, *, nonzero_objectives: Sequence[str] | None = None) -> None:
        """Warn of the unalignable targets of all ranks.

        A training pass gives the names of its minimised losses that were not 0. Raise `DataError` if it has none, and
        could align no target.
        """
        reports = all_gather_object((*self.read_counts(), list(self._examples)))
        unalignable, total = sum(report[0] for report in reports), sum(report[1] for report in reports)
        tags = [tag for report in reports for tag in report[2]]
        if unalignable and unalignable == total and nonzero_objectives is not None:
            problem = f"{title}: all {total} targets are too long for their input"
            if not nonzero_objectives:
                raise DataError(f"{problem}, so nothing is learned. {_ADVICE}")
            names = ", ".join(map(repr, nonzero_objectives))
            log.warning("%s, so the model learns only from %s. %s", problem, names, _ADVICE)
        elif unalignable:
            examples = f", such as {', '.join(map(repr, tags[:_NUM_EXAMPLES]))}" if tags else ""
            message = "%s: %d of %d targets are too long for their input, and count as 0%s. %s"
            log.warning(message, title, unalignable, total, examples, _ADVICE)

    def _read(self) -> None:
        for tags, alignable in self._pending:
            # Losses with equal flags count once, such as the CTC losses of two layers for the same targets.
            distinct = {flags.tobytes(): flags for flags in (each.cpu().numpy() for each in alignable)}
            for flags in distinct.values():
                self._count(tags, flags)
        self._pending = []

    def _count(self, tags: np.ndarray, is_alignable: np.ndarray) -> None:
        if is_alignable.ndim == 2:  # The rows beyond the batch's own are of empty filler sequences.
            is_alignable = is_alignable[: len(tags)].ravel()
        self._num_targets += len(is_alignable)
        self._num_unalignable += len(is_alignable) - int(is_alignable.sum())
        if len(is_alignable) == len(tags) and len(self._examples) < _NUM_EXAMPLES:
            self._examples |= dict.fromkeys(map(str, tags[~is_alignable][:_NUM_EXAMPLES]))
