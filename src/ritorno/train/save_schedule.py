"""When a training saves between epochs, and when it stops early. This is the one place where either is decided."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ritorno.distributed.collectives import all_gather_object
from ritorno.system import slurm
from ritorno.system.signals import Stopped, requests
from ritorno.train.options import ResumeOptions

OUT_OF_TIME = 75
"""The exit code near Slurm's time limit. It is EX_TEMPFAIL of sysexits.h, which means "try again"."""

_DEFAULT_SECONDS = 600
_WORK_PER_SAVE = 150  # by default, so many times a save's length pass between two
_SECONDS_TO_EXIT = 60


class SaveScheduler:
    def __init__(self, options: ResumeOptions, step: int, *, minds_deadline: bool = True) -> None:
        self._options = options
        self._saved_step = step
        self._saved_at = self._asked_at = time.monotonic()
        self._longest_save = self._longest_work = 0.0
        self._deadline = time.monotonic() + slurm.seconds_left() if minds_deadline else math.inf

    def stop_if_asked(self) -> None:
        """Raises `Stopped` after a signal and near the time limit. Call it wherever the state can be saved."""
        self._agree(wants_save=False)

    def save_is_due(self, step: int) -> bool:
        """It also stops if asked."""
        minutes, steps = self._options.save_interval_minutes, self._options.save_interval_steps
        seconds = max(_DEFAULT_SECONDS, _WORK_PER_SAVE * self._longest_save) if minutes is None else 60 * minutes
        return self._agree(0 < steps <= step - self._saved_step or 0 < seconds <= time.monotonic() - self._saved_at)

    def _agree(self, wants_save: bool) -> bool:
        """Ranks differ in their signals and clocks. What any of them wants holds for all."""
        stop = requests.stop
        if not stop and self._is_near_deadline():
            if self._options.stop_for_resubmission_when_low_time_left is False:
                self._deadline, requests.save = math.inf, True
            else:
                stop = Stopped("Slurm's time limit", OUT_OF_TIME)
        wishes = all_gather_object((stop and (str(stop), stop.code), wants_save or requests.save))
        if cause := next((cause for cause, _ in wishes if cause), None):
            raise stop or Stopped(*cause)
        return any(save for _, save in wishes)

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        began, requests.save = time.monotonic(), False
        yield
        self._saved_step = step
        self._saved_at = self._asked_at = time.monotonic()
        self._longest_save = max(self._longest_save, self._saved_at - began)

    def _is_near_deadline(self) -> bool:
        now = time.monotonic()
        self._longest_work, self._asked_at = max(self._longest_work, now - self._asked_at), now
        factor = self._options.stop_for_resubmission_safety_factor
        needed = _SECONDS_TO_EXIT + factor * (self._longest_work + self._longest_save)
        if now + needed >= self._deadline:
            self._deadline = now + slurm.seconds_left()  # it may have been raised
        return now + needed >= self._deadline
