"""A training's own files: which to go on from, how they are committed, and when they go."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from os import fspath, sep
from pathlib import Path
from typing import Any

from ritorno.system.atomic import DamagedError, DiskFullError, discard, require_writable, set_aside
from ritorno.system.errors import ConfigError, DataError
from ritorno.system.lock import InUseError, sole_writer
from ritorno.system.log import log, warn_once
from ritorno.system.signals import requests
from ritorno.train import checkpoint, history
from ritorno.train.checkpoint import Checkpoint, average_path, model_path, optimizer_path, resume_path, saved_epochs
from ritorno.train.cleanup import Cleanup
from ritorno.train.history import Epoch
from ritorno.train.options import CheckpointOptions

RESUME_FORMAT = 1
_SECONDS_PER_RETRY = 5.0


@dataclass(frozen=True)
class Start:
    """What a job starts from. In a resume file, `epoch` may be unfinished, and weights and optimizer are one file."""

    epoch: int = 0
    weights: Checkpoint | None = None
    optimizer: Checkpoint | None = None
    is_own: bool = False


class Store:
    """`history` has each epoch's rate and scores. Every optimizer's file holds a copy, to rebuild a lost one from."""

    def __init__(self, options: CheckpointOptions) -> None:
        if options.model and (fspath(options.model).endswith(sep) or not Path(options.model).name):
            raise ConfigError(
                f"model is {str(options.model)!r}, a folder. Add the start of a file name, such as epoch."
            )
        self.options = options
        self.prefix = Path(options.model).expanduser() if options.model else None
        self.history_path = Path(options.learning_rate_file).expanduser() if options.learning_rate_file else None
        self.history: dict[int, Epoch] = {}
        self.cleanup = Cleanup.from_option(options.cleanup_old_models)

    @property
    def saves(self) -> bool:
        return self.prefix is not None and not self.options.dry_run

    def locked(self) -> AbstractContextManager[None]:
        return sole_writer(self.prefix) if self.prefix and self.saves else nullcontext()

    def read(self, path: Path) -> Checkpoint:
        return checkpoint.read(path, allow_pickle=self.options.allow_pickle_in_checkpoints)

    def progress(self) -> object:
        """A value that changes with each save."""
        resume = resume_path(self.prefix) if self.prefix else None
        return saved_epochs(self.prefix)[-1:], resume.stat().st_mtime_ns if resume and resume.exists() else None

    def newest(self) -> Start | None:
        """The latest state that is whole and sound. Later ones are set aside, so that nothing overwrites them."""
        if self.prefix is None:
            return None
        epochs = saved_epochs(self.prefix)
        if (resume := self._resume_state(resume_path(self.prefix))) and resume.epoch > max(epochs, default=0):
            return resume
        problems: dict[int, str] = {}
        for epoch in reversed(epochs):
            try:
                start = self._epoch_state(self.prefix, epoch, epochs)
                break
            except DamagedError as error:
                problems[epoch] = str(error)
        else:
            start = None
            if problems and max(problems) > self.options.save_interval:
                raise DataError(
                    f"{problems[max(problems)]} No earlier checkpoint is sound. "
                    "Restore one, or move them all away to start anew."
                )
        for epoch, problem in problems.items():
            path = model_path(self.prefix, epoch)
            self._set_aside(f"{problem} Epoch {epoch} is not used.", path, optimizer_path(path), average_path(path))
        return start

    def _resume_state(self, path: Path) -> Start | None:
        if not path.exists():
            return None
        try:
            saved = self.read(path)
        except DamagedError as error:
            self._set_aside(f"{error} Its steps are trained again.", path)
            return None
        if saved.content.get("ritorno_resume_format") != RESUME_FORMAT:
            raise DataError(f"{path} is no resume file of this Ritorno. Upgrade, or move it away.")
        return Start(saved.content["epoch"], saved, saved, is_own=True)

    def _epoch_state(self, prefix: Path, epoch: int, epochs: list[int]) -> Start:
        """Without its optimizer, a model gives way to the whole checkpoint before it, and else goes on alone."""
        weights = self.read(model_path(prefix, epoch))
        path = optimizer_path(weights.path)
        try:
            if not path.exists():
                raise DamagedError(f"There is no {path}.")
            optimizer = self.read(path)
        except DamagedError as error:
            if epoch < self.options.num_epochs:
                recent = [other for other in epochs if epoch - self.options.save_interval <= other < epoch]
                if any(self._is_whole(model_path(prefix, other)) for other in recent):
                    raise
                self._set_aside(f"{error} So the optimizer starts afresh.", path)
            return Start(epoch, weights, is_own=True)
        for name in optimizer.content.get("param_names") or ():  # RETURNN saves such weights
            if name in weights.weights and weights.weights[name].isnan().any():
                raise DamagedError(f"{weights.path} has NaN in {name}.")
        return Start(epoch, weights, optimizer, is_own=True)

    def _is_whole(self, path: Path) -> bool:
        try:
            return optimizer_path(path).exists() and all(map(self.read, (path, optimizer_path(path))))
        except DamagedError:
            return False

    def _set_aside(self, problem: str, *paths: Path) -> None:
        moved = [set_aside(path).name for path in paths if path.exists() and not self.options.dry_run]
        log.warning("%s", f"{problem} Set aside: {', '.join(moved)}." if moved else problem)

    def load_history(self, start: Start) -> None:
        """What the learning-rate file lacks comes from the copy in the checkpoint."""
        path, saved = self.history_path, start.optimizer if start.is_own else None
        copy = history.from_text(saved.content.get("history", ""), saved.path) if saved else {}
        if path and not self.options.dry_run:
            require_writable(path)
        try:
            self.history = history.read(path) if path and path.exists() else {}
        except DamagedError as error:
            if not (path and copy):
                raise
            self._set_aside(str(error).removesuffix(history.ADVICE).rstrip(), path)
        lost = {number: epoch for number, epoch in copy.items() if not self.history.get(number, Epoch(0)).scores}
        lost = {number: epoch for number, epoch in lost.items() if epoch.scores}
        self.history |= lost
        if path and saved and lost:
            log.warning("The scores of %d epochs in %s are rebuilt from %s.", len(lost), path, saved.path)
            self.save_history()

    def save_history(self) -> None:
        if self.history_path and not self.options.dry_run:
            self._patiently(partial(history.write, self.history_path, self.history))

    def add_scores(self, epoch: int, dataset_name: str, scores: Mapping[str, float]) -> None:
        """For a job other than the training: add to an epoch that the learning-rate file has."""
        if not (self.history_path and self.history_path.exists()):
            return
        try:
            with self.locked():
                self.history = history.read(self.history_path)
                if epoch in self.history:
                    self.history[epoch].record(dataset_name, scores)
                    self.save_history()
        except InUseError:
            warn_once(f"The scores are not added to {self.history_path}, since its training is running.")

    def save_epoch(
        self, stamp: Mapping[str, Any], weights: object, optimizer: Mapping[str, Any], average: object | None
    ) -> None:
        """The model's file comes last: once it is there, the epoch is whole."""
        assert self.prefix is not None
        path = model_path(self.prefix, stamp["epoch"])
        self._write(optimizer_path(path), {**optimizer, **stamp, "history": history.to_text(self.history)})
        if average is not None:
            self._write(average_path(path), {"model": average, **stamp})
        self._write(path, {"model": weights, **stamp})
        log.info("Saved %s", path)
        self.drop_outdated(stamp["epoch"])

    def drop_outdated(self, epoch: int) -> None:
        """Delete what the checkpoint of `epoch` has made needless."""
        if self.prefix and self.saves:
            discard(resume_path(self.prefix))
            if not self.options.apply_cleanup_old_models_to_optim_states:
                discard(optimizer_path(model_path(self.prefix, epoch - 2)))

    def save_resume(self, content: Mapping[str, Any]) -> None:
        assert self.prefix is not None
        extras = {"history": history.to_text(self.history), "ritorno_resume_format": RESUME_FORMAT}
        self._write(resume_path(self.prefix), {**content, **extras})
        log.info("Saved %s in epoch %d at step %d", resume_path(self.prefix), content["epoch"], content["step"])

    def clean_up(self) -> None:
        if not (self.cleanup and self.prefix and self.saves):
            return
        surplus = self.cleanup.surplus(saved_epochs(self.prefix), self.history)
        for path in (model_path(self.prefix, epoch) for epoch in surplus):
            for file in optimizer_path(path), average_path(path), path:
                file.unlink(missing_ok=True)
        if surplus:
            log.info("Deleted the checkpoints of epochs %s", ", ".join(map(str, surplus)))

    def _write(self, path: Path, content: Mapping[str, Any]) -> None:
        self._patiently(partial(checkpoint.write, path, content))

    def _patiently(self, write: Callable[[], None]) -> None:
        """On a shared disk, space often comes back. A job that was told to stop has no time to wait for that."""
        minutes = self.options.wait_for_disk_minutes
        deadline = time.monotonic() + 60 * minutes
        while True:
            try:
                return write()
            except DiskFullError as error:
                if requests.stop or time.monotonic() >= deadline:
                    raise
                warn_once(f"{error} Free some space: the job tries again for {minutes:g} minutes.")
            time.sleep(_SECONDS_PER_RETRY)
