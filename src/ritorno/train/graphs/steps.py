"""A shape's first batch warms up under watch, its second is captured, and later ones are replayed."""

import copy
import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

import ritorno.frontend as rf
from ritorno.data.batching import Batch
from ritorno.dims import TensorDict
from ritorno.frontend.ops.unfit import count_targets, latest_fits, uncounted
from ritorno.frontend.run_ctx import Loss, set_run_ctx
from ritorno.kernels import ranks
from ritorno.kernels.eager import NotCapturableError, capturing
from ritorno.system.frames import is_users_file
from ritorno.system.log import log, warn_once
from ritorno.train.feed import Feed
from ritorno.train.graphs.host import CapturedCtx, Clock, Traffic
from ritorno.train.graphs.inputs import Inputs, Shape
from ritorno.train.graphs.options import GraphOptions
from ritorno.train.graphs.recorder import Recorder
from ritorno.train.memory import is_out_of_memory
from ritorno.train.model import Model
from ritorno.train.scores import Scores
from ritorno.train.unfit import noting_unfit
from ritorno.train.updater import Updater


class _Result(NamedTuple):
    """What a pass leaves on the device. Its gradients it has added to the sums of the parameters `used`."""

    losses: dict[str, Loss]
    fits: list[torch.Tensor]
    used: list[int]


class CapturedSteps:
    def __init__(
        self,
        options: GraphOptions,
        model: Model,
        updater: Updater,
        train_step: Callable[..., Any],
        feed: Feed,
        limits: Mapping[str, float],
    ) -> None:
        self._options, self._model, self._updater, self._train_step = options, model, updater, train_step
        self._feed, self._inputs = feed, Inputs(feed, model.device, limits, options.widths_per_octave)
        self._parameters = list(model.torch_module.parameters())
        self._sums: dict[int, torch.Tensor] = {}
        self._is_checked = self._has_failed = False
        self.forget()

    def forget(self) -> None:
        """Drop all graphs. They have frozen the model's Python attributes, such as a dropout rate."""
        device = self._model.device
        self._graphs: dict[Shape, tuple[Callable[[], None], _Result] | None] = {}
        self._recorder = Recorder(device) if self._options.capture else None
        self._clock, self._traffic, self._layout = Clock(device), Traffic(device), self._model_layout()

    def begin_epoch(self, *, had_hooks: bool) -> None:
        if had_hooks or self._layout != self._model_layout():
            self.forget()

    def add_gradient(self, batch: Batch, step: int, reseed: Callable[[], None], *, with_exp: bool) -> Scores | None:
        """None means that nothing was changed, and that the batch must take the usual way."""
        if self._has_failed:
            return None
        now = {"step": step, "epoch": self._model.epoch}
        self._clock.set_to(**now)
        if not self._clock.conditions_hold():
            self.forget()
            self._clock.set_to(**now)
        shape = self._inputs.load(batch)
        self._start_sums()
        result = None if self._graphs.get(shape) else self._tried(shape, batch, reseed)
        if graph := self._graphs.get(shape):
            replay, result = graph
            reseed()
            replay()
        if result is None:
            return None
        for index in result.used:
            self._parameters[index].grad = self._sums[index]
        with noting_unfit(batch.tags):
            for fits in result.fits:
                count_targets(fits.clone(), "sequence loss's")
        return Scores.of(_copies(result.losses), with_exp=with_exp)

    def _tried(self, shape: Shape, batch: Batch, reseed: Callable[[], None]) -> _Result | None:
        """Any failure leaves the verdict to the usual step, which shows whether the mistake is the user's."""
        restore = self._model.snapshot_buffers()
        is_widened = any(batch.arrays[key].shape != sizes for key, sizes in shape if key in batch.lengths)
        try:
            if is_widened and not self._is_checked:
                self._compare_losses(shape, batch, reseed)
                restore()
            reseed()
            return self._capture_or_warm_up(shape, batch)
        except Exception as error:
            restore()
            if not is_out_of_memory(error) or shape in self._graphs:
                self._has_failed = True
                self.forget()
                warn_once(f"torch_cuda_graph cannot capture the step, which runs as usual: {_cause(error)}")
            return None

    def _capture_or_warm_up(self, shape: Shape, batch: Batch) -> _Result | None:
        set_run_ctx(CapturedCtx(self._clock))  # which frees the last step's autograd nodes, bound to their stream
        recorder = self._recorder
        if recorder and shape in self._graphs:
            self._graphs[shape] = recorder.record(partial(self._pass, shape, batch, is_warm_up=False))
            log.debug("Captured the step for %s", dict(shape))
            return None
        with recorder.aside() if recorder else nullcontext():
            result = self._pass(shape, batch, is_warm_up=True)
        if recorder and len(self._graphs) < self._options.max_graphs:
            self._graphs[shape] = None
        elif recorder:
            warn_once(
                f"The batches have over {len(self._graphs)} shapes, and the others run without a graph. "
                "In torch_cuda_graph, raise max_graphs or lower widths_per_octave."
            )
        return result

    def _pass(self, shape: Shape, batch: Batch, *, is_warm_up: bool) -> _Result:
        parameters, earlier = self._parameters, [parameter.grad for parameter in self._parameters]
        self._model.torch_module.zero_grad()
        try:
            with capturing(), uncounted(), self._traffic.watching(is_warm_up=is_warm_up):
                ctx = self._model.run(self._train_step, partial(self._inputs.extern_data, shape), batch)
                self._updater.backward(ctx.total_loss().raw_tensor)
            gradients = {index: each.grad for index, each in enumerate(parameters) if each.grad is not None}
        finally:
            for parameter, gradient in zip(parameters, earlier, strict=True):
                parameter.grad = gradient
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise NotCapturableError("it has a sparse gradient")
        for index in gradients.keys() - self._sums.keys():
            own = earlier[index]
            self._sums[index] = torch.zeros_like(parameters[index]) if own is None else own
        torch._foreach_add_([self._sums[index] for index in gradients], list(gradients.values()))
        return _Result(_copies(ctx.losses), list(latest_fits), list(gradients))

    def _start_sums(self) -> None:
        """Graphs add to fixed tensors, which carry the gradient from batch to batch of an update."""
        unused = []
        for index, total in self._sums.items():
            if (gradient := self._parameters[index].grad) is None:
                unused.append(total)
            elif gradient is not total:
                self._parameters[index].grad = total.copy_(gradient)
        if unused:
            torch._foreach_zero_(unused)

    @torch.no_grad()
    def _compare_losses(self, shape: Shape, batch: Batch, reseed: Callable[[], None]) -> None:
        """Wider padding changes the results of a model that reads it."""

        def losses(feed: Callable[[Batch], TensorDict]) -> dict[str, float]:
            reseed()
            rf.init_train_step_run_ctx(train_flag=False, **self._clock.now)
            with uncounted(), ranks.alone():
                return Scores.of(self._model.run(self._train_step, feed, batch).losses, with_exp=False).read()

        modes = {module: module.training for module in self._model.torch_module.modules()}
        self._model.torch_module.eval()
        try:
            usual = losses(self._feed)
            with capturing():
                wide = losses(partial(self._inputs.extern_data, shape))
        finally:
            for module, was_training in modes.items():
                module.training = was_training
        self._is_checked, tolerance = True, 0.02 if self._model.autocast_dtype else 1e-3
        for name in (name for name in usual if not math.isclose(usual[name], wide[name], rel_tol=tolerance)):
            warn_once(
                f"With the padding that torch_cuda_graph adds, the loss {name!r} is {wide[name]:.4g} and not "
                f"{usual[name]:.4g}. `ritorno check` finds where the model reads padding."
            )

    def _model_layout(self) -> list[tuple[int, bool]]:
        module = self._model.torch_module
        return [(each.data_ptr(), each.requires_grad) for each in (*module.parameters(), *module.buffers())]


def _copies(losses: Mapping[str, Loss]) -> dict[str, Loss]:
    """Just their sums and counts, in memory of their own."""
    copies = {name: copy.copy(loss) for name, loss in losses.items()}
    for loss in copies.values():
        vars(loss).update(loss=None, scale=None, custom_inv_norm_factor=None)
        loss.summed = loss.summed.detach().clone()
        loss.count = loss.count.detach().clone() if isinstance(loss.count, torch.Tensor) else loss.count
    return copies


def _cause(error: Exception) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    message = str(error.args[0] if error.args else type(error).__name__).strip().partition("\n")[0]
    return f"{message[:200].rstrip('.')}{place}."
