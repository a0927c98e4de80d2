"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ritorno.system.log import log
from ritorno.train.progress import Meter, ReadScores
from ritorno.train.scores import format_scores

_SECONDS_PER_REDRAW = 0.2
_SECONDS_PER_LINE = 20.0


class _Throttled:
    """Counts every batch, but reads the scores only when it is time to show them."""

    def __init__(self, interval: float, show: Callable[[float, str], None]) -> None:
        self._interval = interval
        self._show = show
        self._began = self._shown = time.monotonic()
        self._steps = self._seqs = 0

    def advance(self, num_seqs: int, done: float, read_scores: ReadScores) -> None:
        self._steps += 1
        self._seqs += num_seqs
        now = time.monotonic()
        if now - self._shown >= self._interval:
            self._shown, elapsed = now, now - self._began
            minutes, seconds = divmod(round(elapsed * (1 - done) / done), 60)
            clock = f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
            parts = (
                f"step {self._steps}",
                format_scores(read_scores()),
                f"{self._seqs / elapsed:.0f} seqs/s",
                f"{clock} left",
            )
            self._show(done, ", ".join(filter(None, parts)))


@contextmanager
def watch(title: str) -> Iterator[Meter]:
    """Shows one pass over a dataset. The scores are the means so far."""
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb" or not log.isEnabledFor(logging.INFO):
        yield _Throttled(_SECONDS_PER_LINE, lambda done, text: log.info("%s: %.0f%%, %s", title, 100 * done, text))
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn  # a batch job is spared the import

    title_column, text_column = (
        TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[text]}")
    )
    columns = title_column, BarColumn(bar_width=None), TaskProgressColumn(), text_column
    with Progress(
        *columns, auto_refresh=False, transient=True, expand=True, redirect_stderr=sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(title, total=1.0, text="")
        yield _Throttled(
            _SECONDS_PER_REDRAW, lambda done, text: bar.update(task, completed=done, text=text, refresh=True)
        )
