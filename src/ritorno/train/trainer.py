"""The loop over epochs: train, save, score the dev sets."""

import math
import socket
import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

import ritorno.frontend as rf
from ritorno import __version__
from ritorno.data.batching import Batch
from ritorno.data.loader import Loader
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import UserError, brief
from ritorno.system.lock import sole_writer
from ritorno.system.log import log, warn_once
from ritorno.train import checkpoint
from ritorno.train.history import History
from ritorno.train.model import Model
from ritorno.train.options import CheckpointOptions, ModelOptions, TrainOptions, UpdateOptions
from ritorno.train.progress import Watch
from ritorno.train.scores import Scores, format_scores
from ritorno.train.start import model_prefix, training_start
from ritorno.train.updater import Updater

_GPU_STEPS_PER_CHECK = 100  # a look at the losses makes the host wait for the device


@dataclass(frozen=True, kw_only=True)
class Training:
    """All that a training needs. `evaluation` holds the dev sets by name."""

    model: ModelOptions
    checkpoints: CheckpointOptions
    update: UpdateOptions
    options: TrainOptions
    data: Loader
    evaluation: Mapping[str, Loader]


def train(training: Training, watch: Watch) -> None:
    """Train up to the last epoch, going on from the newest checkpoint if there is one."""
    prefix = model_prefix(training.checkpoints)
    if prefix is None:
        warn_once('The config sets no `model`, so nothing will be saved. Set it, such as model = "run/model".')
    with sole_writer(prefix) if prefix else nullcontext():
        _Trainer(training, watch, prefix).run()


class _Trainer:
    def __init__(self, training: Training, watch: Watch, prefix: Path | None) -> None:
        self._training = training
        self._watch = watch
        self._prefix = prefix
        self._loaders = {"train": training.data, **training.evaluation}
        options, update = training.options, training.update
        self._train_step = with_keywords(options.train_step, "train_step", "model", "extern_data")
        self._hooks = {
            name: with_keywords(hook, name, "epoch", "step", "model", "dataset_name")
            for name, hook in (("epoch_start", options.epoch_start), ("epoch_end", options.epoch_end))
            if hook
        }
        self._history = History(
            Path(update.learning_rate_file).expanduser() if update.learning_rate_file else None,
            update.learning_rate,
            update.learning_rates,
        )

        self._epoch, weights = training_start(training.checkpoints)
        self._step = weights.step if weights else 0
        self._model = Model(training.model, epoch=self._epoch or 1, step=max(self._step - 1, 0))
        self._feeds = {
            name: self._model.feed(loader.dataset, with_targets=True) for name, loader in self._loaders.items()
        }
        self._updater = Updater(update, self._model, training.model.torch_amp)
        if weights:
            self._model.load_weights(weights.state, weights.path)
        if weights and 0 < self._epoch < training.checkpoints.num_epochs:
            path = checkpoint.optimizer_path(weights.path)
            if path.exists():
                self._updater.optimizer.load_state(checkpoint.read(path), path)
            else:
                warn_once(f"There is no {path}, so the optimizer starts afresh.")

    def run(self) -> None:
        last = self._training.checkpoints.num_epochs
        if self._epoch and self._training.update.learning_rate_file:
            if not self._history.has_scores(self._epoch, "train"):
                warn_once(f"{self._training.update.learning_rate_file} has no scores up to epoch {self._epoch}.")
            self._evaluate()  # what a job that was stopped after saving had left undone
        if self._epoch >= last:
            log.info("Epoch %d is already trained. To go on, raise num_epochs.", self._epoch)
        while self._epoch < last:
            self._epoch += 1
            self._train_epoch()
            if self._prefix and (self._epoch % self._training.checkpoints.save_interval == 0 or self._epoch == last):
                self._save(self._prefix)
            self._evaluate()

    def _train_epoch(self) -> None:
        self._updater.start_epoch(self._epoch, self._step, self._history.start(self._epoch))
        first_step, rate, began = self._step, self._updater.learning_rate, time.monotonic()
        facts = {"time": time.strftime("%Y-%m-%d-%H-%M-%S (UTC%z)"), "hostname": socket.gethostname()}
        facts |= {"device": str(self._model.device), "torch": str(torch.__version__), "ritorno": __version__}
        scores = self._pass("train")
        steps, seconds = self._step - first_step, time.monotonic() - began
        self._updater.end_epoch(steps)
        rates = " to ".join(dict.fromkeys(f"{value:.3g}" for value in (rate, self._updater.learning_rate)))
        summary = f"{steps} steps in {seconds:.1f} s, learning rate {rates}"
        log.info("Epoch %d train: %s (%s)", self._epoch, format_scores(scores), summary)
        self._history.record(
            self._epoch,
            "train",
            scores,
            effective_learning_rate=rate,
            epoch_num_train_steps=steps,
            epoch_train_time_secs=round(seconds),
            global_train_step=first_step,
            global_train_step_end=self._step,
            **facts,
        )
        self._call_hook("epoch_end", "train")

    def _evaluate(self) -> None:
        for name in self._training.evaluation:
            if not self._history.has_scores(self._epoch, name):
                scores = self._pass(name)
                log.info("Epoch %d %s: %s", self._epoch, name, format_scores(scores))
                self._history.record(self._epoch, name, scores)
                self._call_hook("epoch_end", name)

    def _pass(self, name: str) -> dict[str, float]:
        """One pass over a dataset. It learns from the one called "train"."""
        model, feed, scores, training = self._model, self._feeds[name], Scores(), name == "train"
        check = training and self._training.options.stop_on_nonfinite_train_score
        steps_per_check = 1 if model.device.type == "cpu" else _GPU_STEPS_PER_CHECK
        model.reseed(name, self._epoch, self._step)
        with model.mode(training=training):
            self._call_hook("epoch_start", name)
            with (
                self._watch(f"Epoch {self._epoch} {name}") as meter,
                closing(self._loaders[name].batches(self._epoch)) as batches,
            ):
                for batch in batches:
                    rf.init_train_step_run_ctx(train_flag=training, step=self._step, epoch=self._epoch)
                    ctx = model.run(self._train_step, feed(batch))
                    scores.add(ctx.losses)
                    if check and self._step % steps_per_check == 0:
                        self._require_finite(scores, batch if steps_per_check == 1 else None)
                    if training:
                        self._updater.step(
                            ctx.total_loss().raw_tensor, epoch=self._epoch, step=self._step, done=batch.progress
                        )
                        self._step += 1
                    meter.advance(len(batch.tags), batch.progress, scores.read)
        if check:
            self._require_finite(scores, None)
        return scores.read()

    def _require_finite(self, scores: Scores, batch: Batch | None) -> None:
        if broken := {name: value for name, value in scores.read().items() if not math.isfinite(value)}:
            when = (
                f"by step {self._step}" if batch is None else f"at step {self._step}, on {brief(batch.tags.tolist())}"
            )
            raise UserError(
                f"The loss is not finite ({format_scores(broken)}) in epoch {self._epoch} {when}. {_ADVICE}"
            )

    def _save(self, prefix: Path) -> None:
        module = self._model.torch_module
        if self._training.options.stop_on_nonfinite_train_score:
            for name, parameter in module.named_parameters():
                if parameter.requires_grad and not parameter.isfinite().all():
                    raise UserError(f"The parameter {name} is not finite after epoch {self._epoch}. {_ADVICE}")
        path = checkpoint.model_path(prefix, self._epoch)
        # The model file comes last: once it is there, the epoch is whole.
        for target, content in (
            (checkpoint.optimizer_path(path), self._updater.optimizer.state()),
            (path, {"model": module.state_dict()}),
        ):
            checkpoint.write(
                target, content, epoch=self._epoch, step=self._step, learning_rate=self._updater.learning_rate
            )
        log.info("Saved %s", path)
        checkpoint.optimizer_path(checkpoint.model_path(prefix, self._epoch - 2)).unlink(missing_ok=True)

    def _call_hook(self, hook: str, dataset_name: str) -> None:
        if hook in self._hooks:
            rf.init_train_step_run_ctx(train_flag=dataset_name == "train", step=self._step, epoch=self._epoch)
            self._hooks[hook](epoch=self._epoch, step=self._step, model=self._model.module, dataset_name=dataset_name)


_ADVICE = "This epoch was not saved. Check the data, or try a lower learning_rate or gradient_clip_global_norm."
