"""From losses to new weights: loss scaling, noise, clipping, the step's learning rate, and the moving average."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from ritorno.checkpoint.format import Checkpoint
from ritorno.distributed.collectives import all_gather_object
from ritorno.distributed.dtensor import is_dtensor, local
from ritorno.runtime.metrics import LossAccumulator
from ritorno.runtime.model import ModelRunner
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, UserError, brief
from ritorno.system.log import warn_once
from ritorno.system.ranks import own_rank
from ritorno.train.optim.ema import EMA
from ritorno.train.optim.optimizer import Optimizer
from ritorno.train.options import RateOptions, UpdateOptions

_MOMENT = "global_train_step", "epoch", "epoch_continuous"


class Updater:
    """An update is `backward` for each of its batches, `prepare`, and then `apply` or `skip`."""

    def __init__(self, options: UpdateOptions, rates: RateOptions, model: ModelRunner) -> None:
        self.optimizer = Optimizer(options.optimizer, model.torch_module, rates.learning_rate)
        self.learning_rate = self.epoch_rate = rates.learning_rate
        decay = options.model_average_decay
        self.average = EMA(model.torch_module, decay) if decay else None
        self._options, self._model = options, model
        schedule, batches = rates.dynamic_learning_rate, options.accum_grad_multiple_step
        self._schedule = schedule and with_keywords(schedule, "dynamic_learning_rate", *_MOMENT, "learning_rate")
        self._batches_per_update = (
            with_keywords(batches, "accum_grad_multiple_step", *_MOMENT) if callable(batches) else lambda **_: batches
        )
        self.follows_progress = any(
            callable(each) and "epoch_continuous" in inspect.signature(each).parameters for each in (schedule, batches)
        )
        self._scaler = _grad_scaler(options, model)
        self._norm: torch.Tensor | None = None
        self._is_sharded = any(map(is_dtensor, self.optimizer.parameters))

    @property
    def scales_loss(self) -> bool:
        """If so, a gradient that overflows now and then is as it should be: the scaler skips it and scales less."""
        return self._scaler.is_enabled()

    def set_rate(self, done: float) -> None:
        """For the model's next step, with the share `done` of the epoch behind it."""
        rate = (
            self._schedule(learning_rate=self.epoch_rate, **self._moment(done)) if self._schedule else self.epoch_rate
        )
        if not hasattr(rate, "__float__") or not math.isfinite(rate):
            raise ConfigError(f"dynamic_learning_rate returned {brief(rate)}, but must return a finite number.")
        self.learning_rate = float(rate)
        self.optimizer.set_learning_rate(self.learning_rate)

    def batches_per_update(self, done: float) -> int:
        count = self._batches_per_update(**self._moment(done))
        if not hasattr(count, "__float__"):
            raise ConfigError(f"accum_grad_multiple_step returned {brief(count)}, but must return a number.")
        return count

    def backward(self, loss: torch.Tensor) -> None:
        if not loss.requires_grad:
            raise UserError("The loss does not depend on any trainable parameter. Is it detached, or marked as_error?")
        self._scaler.scale(loss).backward()

    def prepare(self) -> LossAccumulator:
        """Bring the gradient into its final form. Returns its norm, if that is to be scored."""
        options, scores = self._options, LossAccumulator()
        self._scaler.unscale_(self.optimizer.torch_optimizer)
        self._norm = None
        if options.log_grad_norm:
            order = 2 if options.log_grad_norm is True else options.log_grad_norm
            norm = self._total_norm(order)
            is_sound = norm.isfinite()  # an overflow under the scaler would spoil the epoch's mean
            scores.totals[f"grad_norm:p{order:g}"] = norm.double().where(is_sound, 0.0), is_sound.double(), False
            self._norm = norm if order == 2 and not (options.gradient_noise or options.gradient_clip) else None
        if deviation := options.gradient_noise:
            if self._is_sharded:
                self._model.reseed("noise", self._model.step, own_rank().index)
            for gradient in self._gradients():
                noise = torch.empty_like(gradient)
                gradient += torch.nn.init.trunc_normal_(noise, std=deviation, a=-2 * deviation, b=2 * deviation)
        if options.gradient_clip:
            for gradient in self._gradients():
                gradient.clamp_(-options.gradient_clip, options.gradient_clip)
        if limit := options.gradient_clip_global_norm:
            factor = (limit / (self.gradient_norm() + 1e-6)).clamp(max=1.0)  # All ranks take part in the norm.
            if gradients := self._gradients():
                torch._foreach_mul_(gradients, factor)
        return scores

    def gradient_norm(self) -> torch.Tensor:
        """Of the prepared gradient, before `gradient_clip_global_norm`."""
        if self._norm is None:
            self._norm = self._total_norm(2)
        return self._norm

    def apply(self) -> None:
        if self.learning_rate < 0:  # no error, since a schedule that ends at 0 may overshoot by a hair
            warn_once("The learning rate has fallen below 0, so updates now raise the loss. Check the schedule.")
        self._scaler.step(self.optimizer.torch_optimizer)
        if self.average:
            self.average.update()
        self.skip()

    def skip(self) -> None:
        self._scaler.update()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for parameter in self.optimizer.parameters:
            parameter.grad = None

    def state(self) -> dict[str, Any]:
        """What the optimizer's checkpoint holds."""
        state = self.optimizer.state() | {"grad_scaler": self._scaler.state_dict()}
        return state | {"model_average": self.average.state() if self.average else None}

    def load_state(self, saved: Checkpoint) -> None:
        self.optimizer.load_state(saved)
        self.learning_rate = float(saved.content.get("effective_learning_rate") or self.learning_rate)
        if scaler := saved.content.get("grad_scaler"):  # its settings are the config's
            counters = {key: scaler[key] for key in ("scale", "_growth_tracker")}
            self._scaler.load_state_dict(self._scaler.state_dict() | counters)
        if self.average and saved.content.get("model_average"):
            self.average.load_state(saved.content["model_average"])

    def _moment(self, done: float) -> dict[str, float]:
        epoch = self._model.epoch
        return {"global_train_step": self._model.step, "epoch": epoch, "epoch_continuous": epoch - 1 + done}

    def _gradients(self) -> list[torch.Tensor]:
        """This rank's part of them."""
        gradients = [each.grad for each in self.optimizer.parameters if each.grad is not None]
        if self._is_sharded:
            return [part for part in map(local, gradients) if part.numel()]
        return [each._values() if each.is_sparse else each for each in gradients]

    def _total_norm(self, order: float) -> torch.Tensor:
        gradients, device = self._gradients(), self._model.device
        norms = torch.stack(torch._foreach_norm(gradients, order)) if gradients else torch.zeros(1, device=device)
        norm = torch.linalg.vector_norm(norms, order)
        return (
            torch.linalg.vector_norm(norm.new_tensor(all_gather_object(float(norm))), order)
            if self._is_sharded
            else norm
        )


def _grad_scaler(options: UpdateOptions, model: ModelRunner) -> torch.amp.GradScaler:
    amp = model.options.torch_amp
    settings: Any = options.grad_scaler or ({} if model.autocast_dtype == torch.float16 else None)
    settings = amp.get("grad_scaler", settings) if isinstance(amp, Mapping) else settings
    try:
        return torch.amp.GradScaler(model.device.type, **{"enabled": settings is not None, **(settings or {})})
    except (TypeError, ValueError, AssertionError) as error:
        raise ConfigError(f"grad_scaler: {error}") from None
