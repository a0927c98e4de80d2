"""From a batch's loss to new weights: accumulation, loss scaling, clipping and the step's learning rate."""

from collections.abc import Mapping
from typing import Any

import torch

from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, UserError, brief
from ritorno.system.log import warn_once
from ritorno.train.model import Model
from ritorno.train.optimizer import Optimizer
from ritorno.train.options import UpdateOptions

_MOMENT = "global_train_step", "epoch", "epoch_continuous"


class Updater:
    def __init__(self, options: UpdateOptions, model: Model, amp: str | Mapping[str, Any] | None) -> None:
        self.optimizer = Optimizer(options.optimizer, model.torch_module)
        self.learning_rate = self._epoch_rate = options.learning_rate
        self._options = options
        self._pending = 0
        schedule, batches = options.dynamic_learning_rate, options.accum_grad_multiple_step
        self._schedule = schedule and with_keywords(schedule, "dynamic_learning_rate", *_MOMENT, "learning_rate")
        self._batches_per_update = (
            with_keywords(batches, "accum_grad_multiple_step", *_MOMENT) if callable(batches) else lambda **_: batches
        )
        scaler = options.grad_scaler or ({} if model.autocast_dtype == torch.float16 else None)
        scaler = amp.get("grad_scaler", scaler) if isinstance(amp, Mapping) else scaler
        try:
            self._scaler = torch.amp.GradScaler(model.device.type, **{"enabled": scaler is not None, **(scaler or {})})
        except TypeError as error:
            raise ConfigError(f"grad_scaler: {error}") from None

    def start_epoch(self, epoch: int, step: int, learning_rate: float) -> None:
        """As in RETURNN, batches at the end of the last epoch that made no full update are not carried over."""
        self._epoch_rate, self._pending = learning_rate, 0
        self.optimizer.torch_optimizer.zero_grad()
        self._set_rate(global_train_step=step, epoch=epoch, epoch_continuous=epoch - 1)

    def end_epoch(self, num_steps: int) -> None:
        if self._pending == num_steps:
            warn_once(
                f"An epoch has only {num_steps} batches, too few for accum_grad_multiple_step: nothing is learned."
            )

    def step(self, loss: torch.Tensor, *, epoch: int, step: int, done: float) -> None:
        """`done` is the share of the epoch that is through with this batch."""
        if not loss.requires_grad:
            raise UserError("The loss does not depend on any trainable parameter. Is it detached, or marked as_error?")
        moment = {"epoch": epoch, "epoch_continuous": epoch - 1 + done}
        self._scaler.scale(loss).backward()
        self._pending += 1
        if self._pending >= self._batches_per_update(global_train_step=step, **moment):
            self._update()
        if self._schedule:
            self._set_rate(global_train_step=step + 1, **moment)

    def _update(self) -> None:
        optimizer, options = self.optimizer.torch_optimizer, self._options
        if self.learning_rate < 0:  # no error, since a schedule that ends at 0 may overshoot by a hair
            warn_once("The learning rate has fallen below 0, so updates now raise the loss. Check the schedule.")
        if options.gradient_clip or options.gradient_clip_global_norm:
            self._scaler.unscale_(optimizer)
        if options.gradient_clip:
            torch.nn.utils.clip_grad_value_(self.optimizer.parameters, options.gradient_clip)
        if options.gradient_clip_global_norm:
            torch.nn.utils.clip_grad_norm_(self.optimizer.parameters, options.gradient_clip_global_norm)
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.zero_grad()
        self._pending = 0

    def _set_rate(self, **moment: float) -> None:
        rate = self._schedule(learning_rate=self._epoch_rate, **moment) if self._schedule else self._epoch_rate
        if not hasattr(rate, "__float__"):
            raise ConfigError(f"dynamic_learning_rate returned {brief(rate)}, but must return a number.")
        self.learning_rate = float(rate)
        self.optimizer.set_learning_rate(self.learning_rate)
