"""Targets that have no alignment with their input. Their loss is 0, and they are counted for the trainer to report."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ritorno.system.log import warn_once


class _Tally:
    """`unfit` stays on the device until it is asked for."""

    unfit: Any = 0
    total = 0
    is_paused = False


_tally = _Tally()

latest_fits: deque[torch.Tensor] = deque(maxlen=16)
"""For each of the latest calls of a loss, which of its sequences had an alignment."""


def take_unfit_targets() -> tuple[int, int]:
    """How many targets since the last call had no alignment, and how many there were."""
    counts = int(_tally.unfit), _tally.total
    _tally.unfit = _tally.total = 0
    return counts


@contextmanager
def uncounted() -> Iterator[None]:
    """For a step that is only tried, or whose `latest_fits` are counted afterwards."""
    _tally.is_paused = True
    try:
        yield
    finally:
        _tally.is_paused = False


def is_counting() -> bool:
    return not _tally.is_paused


def count_targets(fits: torch.Tensor, kind: str) -> None:
    if fits.is_meta or torch.compiler.is_compiling():
        return
    latest_fits.append(fits)
    if _tally.is_paused:
        return
    unfit = len(fits) - fits.sum()
    _tally.unfit, _tally.total = _tally.unfit + unfit, _tally.total + len(fits)
    if fits.is_cpu and unfit:
        warn_once(f"A {kind} target is too long for its input, so its loss is 0. Subsample less, or use fewer labels.")


def counted_loss(log_likelihood: torch.Tensor, kind: str) -> torch.Tensor:
    """The negative, but 0 for what is impossible. NaN is a fault of another kind, and stays."""
    fits = log_likelihood != -math.inf
    count_targets(fits, kind)
    return torch.where(fits, -log_likelihood, 0)
