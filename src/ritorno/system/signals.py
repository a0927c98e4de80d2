"""What signals do to a job."""

import faulthandler
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_STDERR = 2


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds a job as Ctrl-C does."""


def _terminate(*_: object) -> None:
    raise Terminated


@contextmanager
def handling_signals() -> Iterator[None]:
    """SIGTERM raises `Terminated`. SIGUSR1 prints all threads' stacks and lets the job go on, as under RETURNN."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        if hasattr(signal, "SIGUSR1"):
            faulthandler.register(signal.SIGUSR1, _STDERR)
            undo.callback(faulthandler.unregister, signal.SIGUSR1)
        yield
