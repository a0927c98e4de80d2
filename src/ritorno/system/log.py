"""Ritorno's logger. Without a set-up, as in a script, only warnings show."""

import logging

log = logging.getLogger("ritorno")

_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Warn, unless this process has already given the same warning."""
    if message not in _warned:
        _warned.add(message)
        log.warning("%s", message)


def forget_warnings() -> None:
    """Let every warning show again, as at the start of a job."""
    _warned.clear()
