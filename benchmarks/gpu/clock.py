"""Times a training from within, the same way under both frameworks."""

import time

import torch

from benchmarks.gpu.scheduler import report, wait_for_turn

TIMED_EPOCH = 3  # By then all is compiled and captured.
START_STEPS = 4  # Both frameworks compile and capture within their first steps.
UNTIMED_FIRST, UNTIMED_LAST = 3, 2  # steps, for the loader's start and for the epoch's last, smaller batch


class StepClock:
    """A learning-rate schedule that keeps the time. A replayed step runs no other Python of the config."""

    def __init__(self, *, only_start):
        self._only_start, self._marks, self._figures = only_start, {}, {}

    def tick(self, epoch, step):
        """Note that `step` is next. The frameworks ask for a rate more than once at an epoch's start and end."""
        if step >= START_STEPS and "started" not in self._figures:
            self._figures["started"] = time.time()
            if self._only_start:
                report(self._figures)
        if epoch == TIMED_EPOCH and step not in self._marks:
            if not self._marks:
                wait_for_turn()
            self._marks[step] = mark()
        elif epoch > TIMED_EPOCH and "ms" not in self._figures:
            steps = range(min(self._marks), step)
            if len(steps) <= UNTIMED_FIRST + UNTIMED_LAST:
                raise RuntimeError(f"An epoch of {len(steps)} steps is too short to be timed.")
            first, last = steps[UNTIMED_FIRST], steps[-UNTIMED_LAST]
            self._figures["ms"] = milliseconds_between(self._marks[first], self._marks[last]) / (last - first)
            report(self._figures | {"steps": len(steps)} | memory_figures())


def mark():
    """Return a point in time. On a GPU it is an event, since the host may run ahead and must not be made to wait."""
    if not torch.cuda.is_available():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def milliseconds_between(first, last):
    if not torch.cuda.is_available():
        return 1000 * (last - first)
    last.synchronize()
    return first.elapsed_time(last)


def memory_figures():
    """A run that had to free its cache, or to split a batch, has not shown its own speed and memory."""
    if not torch.cuda.is_available():
        return {}
    stats = torch.cuda.memory_stats()
    lacked_memory = stats["num_ooms"] + stats["num_alloc_retries"] > 0
    return {"gib": torch.cuda.max_memory_reserved() / 2**30, "lacked_memory": lacked_memory}
