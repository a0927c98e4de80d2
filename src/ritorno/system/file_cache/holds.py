"""The copies that one FileCache has in use, and the thread that keeps them fresh."""

import errno
import resource
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO

from ritorno.system.file_cache.entry import Entry, Version
from ritorno.system.log import warn_once

Take = Callable[[Entry, Version], FileIO]
"""Has the copy made if it is not there, and returns the lock that keeps it."""

_TOUCH_SECONDS = 5.0  # RETURNN's jobs, which may share the folder, take a file for unused after 10.


@dataclass
class _Hold:
    entry: Entry
    version: Version
    lock: FileIO
    count: int


class Holds:
    """They end with the object that `take` is a method of."""

    def __init__(self, take: Take) -> None:
        self._take = weakref.WeakMethod(take)
        self._by_path: dict[str, _Hold] = {}
        self._mutex = threading.Lock()
        self._keeper: threading.Thread | None = None

    def add(self, entry: Entry, version: Version) -> str:
        """Returns the copy's path."""
        _allow_open_files(len(self._by_path))
        take = self._take()
        assert take is not None
        path, lock = str(entry.copy_of(version)), take(entry, version)
        with self._mutex:
            earlier = self._by_path.get(path)
            self._by_path[path] = _Hold(entry, version, lock, earlier.count + 1 if earlier else 1)
            if earlier:
                earlier.lock.close()
            if self._keeper is None or not self._keeper.is_alive():
                self._keeper = threading.Thread(target=self._keep, name="ritorno-file-cache", daemon=True)
                self._keeper.start()
        return path

    def release(self, path: str) -> None:
        with self._mutex:
            if hold := self._by_path.get(path):
                hold.count -= 1
                if not hold.count:
                    self._by_path.pop(path).lock.close()

    def release_all(self) -> None:
        """Without the mutex, since the garbage collector may call it in a thread that has it."""
        while self._by_path:
            self._by_path.popitem()[1].lock.close()

    def _keep(self) -> None:
        while self._take() is not None:
            time.sleep(_TOUCH_SECONDS)
            for path, hold in self._by_path.copy().items():
                try:
                    hold.entry.touch(hold.version)
                except OSError:
                    with suppress(OSError):  # The next round tries again.
                        self._restore(path, hold)

    def _restore(self, path: str, hold: _Hold) -> None:
        """Someone has removed files of the cache behind its back."""
        if (take := self._take()) is None or path not in self._by_path:
            return
        warn_once(f"File cache: {path} was removed while in use. It is copied again, unless its source has changed.")
        if Version.of(hold.version.path) == hold.version:
            lock = take(hold.entry, hold.version)
            with self._mutex:
                if self._by_path.get(path) is hold:
                    lock, hold.lock = hold.lock, lock
            lock.close()


def _allow_open_files(held: int) -> None:
    """Each held copy takes a file descriptor. Half of them are left for all else."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and held >= soft // 2:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (2 * held + 2, hard))
        except ValueError:
            raise OSError(errno.EMFILE, f"{held} copies are in use, and `ulimit -n` is {soft}") from None
