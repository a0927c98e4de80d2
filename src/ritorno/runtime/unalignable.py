"""Targets that are too long for their input. Their loss is 0, which would otherwise pass for success."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ritorno.distributed.collectives import all_gather_object
from ritorno.frontend.ops.alignable import is_counting, latest_fits, take_unfit_targets
from ritorno.frontend.run_ctx import get_run_ctx
from ritorno.system.errors import DataError
from ritorno.system.log import log

_ADVICE = "Subsample less, use larger units, or drop those sequences."

# Tags, and which of them fit. On a GPU, those are read only for a report, so that no step waits for them.
_suspects: deque[tuple[np.ndarray, torch.Tensor]] = deque(maxlen=4096)


@contextmanager
def noting_unfit(tags: np.ndarray) -> Iterator[None]:
    """The scope of a step on the sequences `tags`."""
    latest_fits.clear()
    yield
    for fits in latest_fits if get_run_ctx().stage == "train_step" and is_counting() else ():
        if len(fits) == len(tags) and not (fits.is_cpu and fits.all()):
            _suspects.append((tags, fits))


def count_unfit(so_far: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """How many targets did not fit, and how many there were: `so_far`, plus those since the last call."""
    unfit, total = take_unfit_targets()
    return so_far[0] + unfit, so_far[1] + total


def report_unfit(title: str, counts: tuple[int, int], *, learns: bool) -> None:
    """For all ranks together."""
    named = {str(tag): None for own, fits in _suspects if counts[0] for tag in own[~fits.numpy(force=True)]}
    _suspects.clear()
    reports = all_gather_object((*counts, list(named)[:3]))
    unfit, total = sum(report[0] for report in reports), sum(report[1] for report in reports)
    tags = [tag for report in reports for tag in report[2]]
    if unfit and unfit == total and learns:
        raise DataError(f"{title}: all {total} targets are too long for their input, so nothing is learned. {_ADVICE}")
    if unfit:
        examples = f", such as {', '.join(map(repr, tags[:3]))}" if tags else ""
        message = "%s: %d of %d targets are too long for their input, and count as 0%s. %s"
        log.warning(message, title, unfit, total, examples, _ADVICE)
