"""`Trainer`: the loop over epochs, which trains, saves, evaluates and cleans up. It can resume after any update."""

import copy
import dataclasses
import socket
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ritorno import __version__
from ritorno.checkpoint.history import EpochRecord
from ritorno.checkpoint.identity import KEY as IDENTITY_KEY
from ritorno.checkpoint.identity import Settings
from ritorno.checkpoint.manager import CheckpointManager
from ritorno.checkpoint.ownership import claim_history, make_owner_meta
from ritorno.checkpoint.recovery import StartPoint, recover_history
from ritorno.checkpoint.select import find_training_start
from ritorno.data.loading.batch import Batch
from ritorno.data.loading.loader import Loader
from ritorno.dims.context import current_mode
from ritorno.distributed.collectives import all_gather_object, on_any_failure, rank_zero_first
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.options import ModelOptions
from ritorno.runtime.passes import PassCallback, PassInfo
from ritorno.runtime.preload import Purpose
from ritorno.runtime.weights import assign_weights, load_model
from ritorno.system.errors import DataError
from ritorno.system.log import log, warn_once
from ritorno.system.rank import get_current_rank
from ritorno.system.signals import Stopped, defer_stop
from ritorno.train.evaluation import DevSearch, EpochHooks, Evaluator
from ritorno.train.learnability import LearningGuard
from ritorno.train.optim.epoch_lr import EpochLRScheduler
from ritorno.train.optim.updater import Updater
from ritorno.train.options import ResumeOptions, TrainOptions, UpdateOptions
from ritorno.train.run_identity import RunIdentity
from ritorno.train.save_schedule import SaveScheduler
from ritorno.train.state import EpochProgress, TrainingRun
from ritorno.train.step import TrainStep, apply_fast_paths
from ritorno.train.strategies.factory import make_strategy
from ritorno.train.strategies.options import ParallelOptions
from ritorno.train.strategies.rank_batches import RankLoader


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """The options, data and checkpoint manager of a training. `evaluation` holds the dev sets by name."""

    model: ModelOptions
    update: UpdateOptions
    rates: EpochLRScheduler
    options: TrainOptions
    resume: ResumeOptions
    checkpoints: CheckpointManager
    data: Loader
    evaluation: Mapping[str, Loader]
    search: DevSearch | None = None
    parallel: ParallelOptions = field(default_factory=ParallelOptions)
    settings: Settings = field(default_factory=Settings)


def recover_start(checkpoints: CheckpointManager, parallel: ParallelOptions) -> StartPoint:
    """Return the state that a training starts from, and read its history. Raise `DataError` if the ranks disagree."""
    if checkpoints.prefix is None:
        warn_once('The config sets no `model`, so nothing will be saved. Set it, such as model = "run/model".')
    checkpoints.is_sharded = parallel.fsdp and get_current_rank().count > 1
    with rank_zero_first():  # It may set damaged files aside.
        start = find_training_start(checkpoints)
        recover_history(checkpoints, start)
        claim_history(checkpoints, start, is_dry=checkpoints.options.dry_run)
    if len(set(all_gather_object((start.epoch, start.weights and start.weights.step)))) > 1:
        raise DataError(f"The ranks find different checkpoints of {checkpoints.prefix}. All must share that folder.")
    return start


class Trainer:
    """Trains from the newest checkpoint, or from `start`, to the last epoch.

    The constructor builds the model and loads its state. Construct and run it within `training.checkpoints.locked()`.
    """

    def __init__(self, training: TrainingSetup, start: StartPoint | None = None) -> None:
        self._training, self.checkpoints = training, training.checkpoints
        self._last_epoch = self.checkpoints.options.num_epochs
        start = start or recover_start(self.checkpoints, training.parallel)

        purpose: Purpose = "continued training" if start.epoch else "new training"
        # FSDP shards the model before its weights are loaded, unless the user's hooks need them in full.
        shards_first = self.checkpoints.is_sharded and not self.checkpoints.options.load_model_post_hooks
        self.model = model = load_model(
            training.model, self.checkpoints.options, start, purpose, shard=self._distribute if shards_first else None
        )
        self._identity = RunIdentity(model, self.checkpoints, start, training.settings, training.data.dataset.spec)
        self._inputs = model.make_input_builder(training.data, with_targets=True)
        self._evaluator = Evaluator(model, training.evaluation, training.options)
        self._loader = RankLoader(training.data, training.parallel)
        self._hooks = EpochHooks(training.options, model)
        model.allow_present_nonfinite()
        if not shards_first:
            self._distribute(model)
        self.updater = Updater(training.update, training.rates.options, model)
        has_learned = self._identity.record.has_learned
        self._learning = LearningGuard(training.rates, training.update, self.checkpoints, has_learned=has_learned)
        if not start.is_own:
            self._learning.check_rate_is_given(start.epoch + 1, self.updater.optimizer.torch_optimizer)
        self._step = TrainStep(model, self.updater, self._inputs, training.options, self._strategy, training.data)
        self._resumed = start.weights if start.is_resume else None
        if start.optimizer and (self._resumed or start.epoch < self.checkpoints.options.num_epochs or self.updater.ema):
            self.updater.load_state_dict(start.optimizer.content, start.optimizer.path)

        progress = self._resumed and self._resumed.content["place"]
        self._progress = EpochProgress.from_saved(progress) if progress else None
        self._save_scheduler = SaveScheduler(training.resume, model.step, has_deadline=self.checkpoints.is_saving)
        self._saved = self._get_position()
        loaders = {"train": training.data, **training.evaluation}
        self._run = TrainingRun(
            model, self.updater, self.checkpoints, loaders, training.search.latest if training.search else {}
        )

    def _distribute(self, model: ModelRunner) -> None:
        """Wrap the model's blocks, and make the strategy."""
        options = self._training.options
        apply_fast_paths(model, options)
        model.freezing.apply(1)  # DDP's buckets, and so the order of its sums, must not depend on where a job resumes.
        self._strategy = make_strategy(model, self._training.parallel, is_captured=options.wants_cuda_graph)
        model.freezing.apply(model.epoch)

    def run(self, callback: PassCallback, *, one_epoch: bool = False, until: int | None = None) -> None:
        """Train up to the last epoch, or for one epoch. With `until`, that epoch is the last, and is always saved.

        After a signal or near a time limit, save and raise `Stopped`.
        """
        model = self.model
        last = self._last_epoch = self.checkpoints.options.num_epochs if until is None else until
        callback = self._run.attach_to(callback)
        if one_epoch:
            last = min(last, model.epoch + (not self._resumed))
        self._identity.compare_settings()
        with ExitStack() as stack:
            stack.enter_context(defer_stop() if self.checkpoints.is_saving else nullcontext())
            for loader in self._training.data, *self._training.evaluation.values():
                stack.callback(loader.close)
            if until is None and (model.epoch > last or (model.epoch == last and not self._resumed)):
                finished_epoch = model.epoch - 1 if self._progress else model.epoch
                log.info("Epoch %d is already trained. To train more, raise num_epochs.", finished_epoch)
            try:
                self._finish_interrupted_work(callback)
                while model.epoch < last:
                    model.epoch += 1
                    self._train_epoch(callback)
                    self._finish_epoch(callback)
            except Stopped:
                self._save_resume()
                raise

    def evaluate(self, callback: PassCallback, *, again: bool = False) -> None:
        """Score and search the dev sets that this epoch has no scores for. With `again`, redo all of them."""
        history, epoch, ema = self.checkpoints.history, self.model.epoch, self.updater.ema
        if epoch not in history:
            history[epoch] = EpochRecord(self._training.rates.get_lost_rate(max(epoch, 1), self.updater.learning_rate))
        passes = [(name, name) for name in self._training.evaluation]
        passes += [(name, f"avg_{name}") for name in self._training.evaluation if ema]
        entry, search = history[epoch], self._training.search
        check_stop = self._save_scheduler.stop_if_asked
        for name, label in passes:
            meta = self._training.settings.get_data_meta(name, label)
            with ema.swap_in() if ema and label != name else nullcontext(), self._strategy.evaluating():
                if again or not entry.has_scores(label):
                    scores = self._evaluator.score(name, callback, label=label, check_stop=check_stop)
                    entry.record(label, scores.read(), **meta)
                    self.checkpoints.save_history()
                if search and name in search.loaders and (again or f"{label}_{search.metric}" not in entry.scores):
                    score = search.score(self.model, name, callback, label=label, check_stop=check_stop)
                    entry.record_metric(label, search.metric, score)
                    self.checkpoints.save_history()

    def _finish_interrupted_work(self, callback: PassCallback) -> None:
        """Finish the epoch that the last job was stopped in: its remaining steps, its evaluation and its clean-up."""
        checkpoints, epoch = self.checkpoints, self.model.epoch
        if self._resumed and epoch <= checkpoints.options.num_epochs:
            log.info("Resuming in epoch %d at step %d", epoch, self.model.step)
            if self._progress:
                self._train_epoch(callback)
            self._resumed = None
            self._finish_epoch(callback)
        elif epoch and not self._resumed:
            needs_scores = checkpoints.cleanup or self._training.rates.follows_scores
            if checkpoints.history_path or needs_scores:
                if not checkpoints.has_train_scores(epoch):
                    warn_once(f"{checkpoints.history_path or 'The checkpoint'} has no scores up to epoch {epoch}.")
                self.evaluate(callback)
            checkpoints.drop_outdated(epoch)
            checkpoints.clean_up()

    def _train_epoch(self, callback: PassCallback) -> None:
        model, step = self.model, self._step
        is_resumed = self._resumed is not None
        with model.scope(training=True):
            progress = self._progress = self._begin_epoch()
            began = time.monotonic() - progress.seconds
            title = f"Epoch {model.epoch} train"
            with (
                callback(PassInfo(title, model.device, is_training=True, done=progress.done)) as on_batch,
                closing(self._load_batches(progress)) as batches,
            ):
                cursor = progress.cursor
                for rank_batch in self._strategy.iterate(self._run.time_batches(batches)):
                    batch = rank_batch.batch
                    on_batch(batch, step.run(rank_batch), step.metrics.scores)
                    cursor = batch.cursor if rank_batch.is_own else cursor
                    if step.is_mid_update:
                        continue
                    progress.cursor, progress.done = cursor, batch.progress
                    progress.seconds = time.monotonic() - began
                    if self._save_scheduler.is_sync_step(model.step):
                        self._sync_ranks()
                self._loader.reduce_drop_stats()
                num_unused = step.end_epoch()
        step.metrics.unalignable.report(title, nonzero_objectives=step.metrics.list_nonzero_objectives())
        num_steps = model.step - progress.first_step
        self._learning.end_epoch(
            model.epoch, num_steps, has_updated=num_unused < num_steps, has_learned=step.has_learned
        )
        self._record_epoch(progress, time.monotonic() - began)
        self._progress = None
        with on_any_failure(self._save_resume):  # An error in the hook must not lose the epoch.
            self._hooks.call("epoch_end", "train", model.step, resumed=is_resumed)

    def _begin_epoch(self) -> EpochProgress:
        """Bring all parts into the state of the epoch's start, or of the step at which it was interrupted."""
        model, updater = self.model, self.updater
        progress = self._progress or EpochProgress(model.step)
        model.freezing.begin_epoch(model.epoch)
        self._hooks.call("epoch_start", "train", progress.first_step, resumed=self._resumed is not None)
        model.placement.require_still_frozen()
        if self._resumed:  # The checkpoint already includes the hook's changes, which must not apply twice.
            assign_weights(model, self._resumed.weights, self._resumed.path)
            updater.load_state_dict(self._resumed.content, self._resumed.path)
            self._resumed = None
        fingerprint = self._loader.fingerprint(model.epoch) if self.checkpoints.is_saving or progress.cursor else None
        if any(all_gather_object(bool(progress.cursor and progress.fingerprint != fingerprint))):
            is_distributed = get_current_rank().count > 1
            changed = "The data, the batching or the ranks" if is_distributed else "The data or the batching"
            warn_once(
                f"{changed} have changed since epoch {model.epoch} was interrupted. "
                "The weights are kept, and the epoch's data starts over, so that none of it is left out."
            )
            progress = EpochProgress(progress.first_step, progress.first_rate)
        self._strategy.load_state_dict(progress.tally)
        self._step.load_state_dict(vars(progress))
        self._step.begin_epoch()
        updater.begin_epoch(self._training.rates.get_rate(model.epoch, self.checkpoints.history), progress.done)
        self._learning.begin_epoch(model.epoch, model.step, updater.learning_rate)
        first_rate = updater.learning_rate if progress.first_rate is None else progress.first_rate
        return dataclasses.replace(progress, first_rate=first_rate, fingerprint=fingerprint)

    def _load_batches(self, progress: EpochProgress) -> Generator[Batch, None, None]:
        """Yield the epoch's batches. If reading fails, save the steps so far, since the model is intact."""
        batches = self._loader.batches(self.model.epoch, progress.cursor)
        sends_ahead = self._training.data.pin_memory or current_mode().custom_kernels
        try:
            with closing(batches):
                yield from self._inputs.send_ahead(batches) if sends_ahead else batches
        except Exception:
            if progress.cursor and not self._step.is_mid_update and get_current_rank().count == 1:
                self._save_resume()
            raise

    def _record_epoch(self, progress: EpochProgress, seconds: float) -> None:
        model, scores, steps = self.model, self._step.metrics.scores, self.model.step - progress.first_step
        rates = " to ".join(dict.fromkeys(f"{rate:.3g}" for rate in (progress.first_rate, self.updater.learning_rate)))
        log.info(
            "Epoch %d train: %s (%d steps in %.1f s, learning rate %s)", model.epoch, scores, steps, seconds, rates
        )
        self.checkpoints.record_training(
            model.epoch,
            self.updater.epoch_rate,
            scores.read(),
            effective_learning_rate=progress.first_rate,
            epoch_num_train_steps=steps,
            epoch_train_time_secs=round(seconds),
            global_train_step=progress.first_step,
            global_train_step_end=model.step,
            time=time.strftime("%Y-%m-%d-%H-%M-%S (UTC%z)", time.localtime(time.time() - seconds)),
            hostname=socket.gethostname(),
            device=str(model.device),
            torch=str(torch.__version__),
            ritorno=__version__,
            **make_owner_meta(self.checkpoints, self._identity.record.run),
        )

    def _finish_epoch(self, callback: PassCallback) -> None:
        """Save the trained epoch, evaluate it, and delete old checkpoints."""
        options, epoch, ema = self.checkpoints.options, self.model.epoch, self.updater.ema
        if self.checkpoints.is_saving and (epoch % options.save_interval == 0 or epoch == self._last_epoch):
            with self._save_scheduler.saving(self.model.step):
                with ema.swap_in() if ema else nullcontext():
                    averaged = copy.deepcopy(self.model.collect_weights()) if ema else None
                self.checkpoints.save_epoch(
                    self.make_metadata(), self.model.collect_weights(), self.updater.state_dict(), averaged
                )
            self._saved = self._get_position()
        self.evaluate(callback)
        self.checkpoints.clean_up()
        if epoch < options.num_epochs:
            self._save_if_due()

    def _sync_ranks(self) -> None:
        """Add up the ranks' scores between two updates, and save or stop if any rank asks for it."""
        self._step.metrics.reduce_over_ranks()
        try:
            self._save_if_due()
        except Stopped:
            self._step.flush()  # The diagnosis of a failed check needs the model's scope, which is still open here.
            raise

    def _save_if_due(self) -> None:
        if self._save_scheduler.is_save_due(self.model.step):
            self._save_resume()

    def _save_resume(self) -> None:
        """Write the resume file, unless the state is unchanged since the last save."""
        if not self.checkpoints.is_saving or self._saved == self._get_position():
            return
        with self._save_scheduler.saving(self.model.step):
            progress = None
            if self._progress:
                progress = dataclasses.asdict(self._progress) | self._step.state_dict()
                progress["tally"] = self._strategy.state_dict()
            state = {"model": self.model.collect_weights(), **self.updater.state_dict(), "place": progress}
            self.checkpoints.save_resume(state | self.make_metadata(), self._select_rank_state(state))
        self._saved = self._get_position()

    def _select_rank_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the part of a resume file's content that differs from rank to rank."""
        if self._strategy.has_own_weights:
            return state
        shared = {name for name, _ in self.model.torch_module.named_parameters(remove_duplicate=False)}
        buffers = {name: value for name, value in state["model"].items() if name not in shared}
        return {"model": buffers, "place": state["place"]}

    def make_metadata(self) -> dict[str, Any]:
        """Return all that a checkpoint of the present state holds besides the weights."""
        has_learned = self._learning.has_learned or self._step.has_learned
        return {
            "epoch": self.model.epoch,
            "step": self.model.step,
            "effective_learning_rate": self.updater.learning_rate,
            IDENTITY_KEY: dataclasses.replace(self._identity.record, has_learned=has_learned).to_json(),
            **self.model.external_weights.record.to_entry(),
        }

    def _get_position(self) -> tuple[int, int, bool]:
        return self.model.epoch, self.model.step, self._progress is None
