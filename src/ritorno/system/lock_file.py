"""Locks that the kernel holds, so that a killed process leaves none behind."""

import fcntl
import os
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Self


def take_lock(path: Path, *, shared: bool = False, wait: bool = True) -> FileIO | None:
    """Lock `path` until the returned file is closed. Without `wait`, None means that it is taken."""
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, "a+")
        try:
            fcntl.flock(file, mode)
            # A lock on a file that was removed meanwhile would exclude nobody.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except BaseException as error:
            file.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        file.close()


class LockFile:
    """One holder at a time, among threads and processes.

    `lock_timeout` is not needed: a lock ends with its holder, and is never taken from a living one.
    """

    def __init__(self, directory: str | os.PathLike, name: str = "lock_file", lock_timeout: float = 3600) -> None:
        self.directory, self.name, self.lock_timeout = directory, name, lock_timeout
        self.lockfile = f"{os.fspath(directory)}/{name}"
        self._file: FileIO | None = None

    def lock(self) -> None:
        self._file = take_lock(Path(self.lockfile))

    def try_lock(self) -> bool:
        """Take the lock if it is free. This never waits."""
        while not (file := take_lock(Path(self.lockfile), wait=False)):
            if self.is_locked():  # If not, it was only another's `is_locked` that stood in the way.
                return False
        self._file = file
        return True

    def unlock(self) -> None:
        file, self._file = self._file, None
        if file is None:
            raise RuntimeError(f"The lock {self.lockfile} is not held.")
        with file:
            Path(self.lockfile).unlink(missing_ok=True)  # To RETURNN's jobs, the file itself is the lock.
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may still have it open.

    def is_locked(self) -> bool:
        try:
            with Path(self.lockfile).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def __enter__(self) -> Self:
        self.lock()
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock()
