"""Times a training from within, the same way under both frameworks."""

import time

import torch

from benchmarks.gpu.scheduler import report, wait_for_turn

TIMED_EPOCH = 3  # By then all is compiled and captured.
START_STEPS = 4  # Both frameworks compile and capture within their first steps.
FIRST_TIMED, LAST_TIMED = 3, -2  # This leaves out the loader's start, and the epoch's last, smaller batch.


class StepClock:
    """A learning-rate schedule that keeps the time. A replayed step runs no other Python of the config."""

    def __init__(self, *, only_start):
        self._only_start, self._num_steps, self._marks, self._figures = only_start, 0, [], {}

    def tick(self, epoch):
        """Call it before each step. The first step after the timed epoch reports."""
        if self._num_steps == START_STEPS:
            self._figures["started"] = time.time()
            if self._only_start:
                report(self._figures)
        self._num_steps += 1
        if epoch == TIMED_EPOCH:
            if not self._marks:
                wait_for_turn()
            self._marks.append(mark())
        elif epoch > TIMED_EPOCH and "ms" not in self._figures:
            timed = self._marks[FIRST_TIMED : LAST_TIMED + 1]
            if len(timed) < 2:
                raise RuntimeError(f"An epoch of {len(self._marks)} steps is too short to be timed.")
            self._figures["ms"] = milliseconds_between(timed[0], timed[-1]) / (len(timed) - 1)
            report(self._figures | {"steps": len(self._marks)} | memory_figures())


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
