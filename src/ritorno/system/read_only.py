"""The mode of `ritorno check`, in which caches are not filled."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Mode:
    is_on = False


def is_read_only() -> bool:
    return _Mode.is_on


@contextmanager
def read_only() -> Iterator[None]:
    """It holds for all threads, and also keeps Python from writing `__pycache__` beside the user's modules."""
    before = _Mode.is_on, sys.dont_write_bytecode
    _Mode.is_on = sys.dont_write_bytecode = True
    try:
        yield
    finally:
        _Mode.is_on, sys.dont_write_bytecode = before
