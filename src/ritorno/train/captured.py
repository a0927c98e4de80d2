"""A shape's first batch warms up under watch, its second is captured, and later ones are replayed."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from ritorno.data.batching import Batch, BatchOptions
from ritorno.data.loader import Loader
from ritorno.dims.context import execution_mode
from ritorno.frontend.run_ctx import reset_run_ctx
from ritorno.runtime.compile import compiled
from ritorno.runtime.cuda_graph.capturer import GraphCapturer
from ritorno.runtime.cuda_graph.guards import CapturedCtx, CapturedTensors, HostTransferGuard, StepCounters
from ritorno.runtime.cuda_graph.leaks import refuse_leaks
from ritorno.runtime.cuda_graph.options import GraphOptions
from ritorno.runtime.cuda_graph.static_inputs import Inputs, Shape
from ritorno.runtime.inputs import InputBuilder
from ritorno.runtime.metrics import StepOutput
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.oom import garbage_collect
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import NotCapturableError
from ritorno.system.frames import is_users_file
from ritorno.system.log import log, warn_once
from ritorno.system.memory import is_out_of_memory
from ritorno.train.executor import Executor, MicroBatch
from ritorno.train.optim.updater import Updater
from ritorno.train.options import TrainOptions
from ritorno.train.strategies.base import Strategy


def make_executor(
    model: ModelRunner,
    inputs: InputBuilder,
    updater: Updater,
    strategy: Strategy,
    options: TrainOptions,
    loader: Loader | None,
) -> Executor:
    """Return the executor that the options ask for. Without the training's `loader`, it is the eager one."""
    train_step = with_keywords(options.train_step, "train_step", "model", "extern_data")
    if loader and options.wants_cuda_graph:
        graph_options = GraphOptions.read(options.torch_cuda_graph or {})
        if graph_options.capture and not GraphCapturer.works_on(model.device):
            warn_once('torch_cuda_graph has no effect on the CPU. With {"capture": False} it tries its fixed shapes.')
        elif strategy.communicates_in_step:
            warn_once("torch_cuda_graph is ignored: FSDP communicates during the step, which is not captured.")
        else:
            if options.torch_compile is not False:
                warn_once("torch_compile has no effect beside torch_cuda_graph.")
            graphs = CapturedSteps(graph_options, model, updater, train_step, inputs, loader.options)
            return CapturedExecutor(model, train_step, inputs, updater, strategy, graphs=graphs)
    if options.torch_compile is not False:
        train_step = compiled(train_step, options.torch_compile)
    return Executor(model, train_step, inputs, updater, strategy)


class CapturedExecutor(Executor):
    def __init__(self, *arguments: Any, graphs: "CapturedSteps") -> None:
        super().__init__(*arguments)
        self._graphs = graphs

    def forward_backward(self, micro: MicroBatch) -> StepOutput:
        if micro.is_idle or micro.after_oom:
            return super().forward_backward(micro)
        output = self._graphs.add_gradient(micro.batch, micro.step, partial(self.begin, micro))
        return output or super().forward_backward(micro)

    def begin_epoch(self, *, had_hooks: bool) -> None:
        self._graphs.begin_epoch(had_hooks=had_hooks)

    def release(self) -> bool:
        return self._graphs.release()


class _Result(NamedTuple):
    """What a pass leaves on the device. Its gradients it has added to the sums of the parameters `used`."""

    output: StepOutput
    used: list[int]


class CapturedSteps:
    def __init__(
        self,
        options: GraphOptions,
        model: ModelRunner,
        updater: Updater,
        train_step: Callable[..., Any],
        feed: InputBuilder,
        batching: BatchOptions,
    ) -> None:
        self._options, self._model, self._updater, self._train_step = options, model, updater, train_step
        self._feed, self._inputs = feed, Inputs(feed, model.device, batching, options)
        self._recorder = GraphCapturer(model.device) if options.capture else None
        self._parameters = list(model.torch_module.parameters())
        self._sums: dict[int, torch.Tensor] = {}
        self._graphs: dict[Shape, tuple[Callable[[], None], _Result] | None] = {}  # None if it is just warmed up
        self._unchecked = set() if options.allow_leaks else {"widened", "as it is"}
        self._growing: set[Shape] = set()
        self._has_failed = False
        self.forget()

    def release(self) -> bool:
        """Free the graphs' memory, and tell whether they had any. Each is captured anew when its shape comes."""
        had_any, self._graphs = any(self._graphs.values()), dict.fromkeys(self._graphs)
        if self._recorder:
            self._recorder.leave_pool()
        return had_any

    def forget(self) -> None:
        """Start over. The graphs have frozen the model's Python attributes, such as a dropout rate."""
        self._graphs = {}
        self.release()
        device = self._model.device
        self._clock, self._traffic, self._members = (
            StepCounters(device),
            HostTransferGuard(device),
            CapturedTensors(self._model),
        )

    def begin_epoch(self, *, had_hooks: bool) -> None:
        if had_hooks or self._members.replaced():
            self.forget()

    def add_gradient(self, batch: Batch, step: int, reseed: Callable[[], None]) -> StepOutput | None:
        """None means that nothing was changed, and that the batch must take the usual way."""
        if self._has_failed:
            return None
        epoch = self._model.epoch
        self._clock.set_to(step=step, epoch=epoch)
        if not self._clock.conditions_hold():
            self.forget()
            self._clock.set_to(step=step, epoch=epoch)
        shape = self._inputs.load(batch)
        self._start_sums()
        result = None if self._graphs.get(shape) else self._tried(shape, batch, reseed)
        if graph := self._graphs.get(shape):
            replay, result = graph
            reseed()
            replay()
        self._model.begin_step(train_flag=True, step=step)  # for schedules and hooks
        if result is None:
            return None
        for index in result.used:
            self._parameters[index].grad = self._sums[index]
        return result.output.clone()

    def _tried(self, shape: Shape, batch: Batch, reseed: Callable[[], None]) -> _Result | None:
        """Any failure leaves the verdict to the usual step, which shows whether the mistake is the user's."""
        restore = self._model.snapshot_buffers()
        is_widened = any(batch.arrays[key].shape != sizes for key, sizes in shape if key in batch.lengths)
        try:
            if (kind := "widened" if is_widened else "as it is") in self._unchecked:
                refuse_leaks(self._model, self._train_step, batch, self._feed, partial(self._inputs.extern_data, shape))
                self._unchecked.remove(kind)
            reseed()
            return self._capture_or_warm_up(shape, batch)
        except Exception as error:
            restore()
            if not is_out_of_memory(error) or shape in self._graphs:
                self._give_up(_cause(error))
        if not self.release():
            return None
        garbage_collect()  # A warm-up cannot use the graphs' memory, so it gets another try without them.
        return self._tried(shape, batch, reseed)

    def _give_up(self, cause: str) -> None:
        self._has_failed = True
        self.forget()
        warn_once(f"torch_cuda_graph cannot capture the step, which runs as usual: {cause}")

    def _capture_or_warm_up(self, shape: Shape, batch: Batch) -> _Result | None:
        reset_run_ctx()  # which frees the last step's autograd nodes, bound to their stream
        recorder = self._recorder
        if recorder and shape in self._graphs:
            self._graphs[shape] = recorder.record(partial(self._pass, shape, batch, is_warm_up=False))
            log.debug("Captured the step for %s", dict(shape))
            return None
        with recorder.aside() if recorder else nullcontext():
            result = self._pass(shape, batch, is_warm_up=True)
        if name := self._members.replaced():  # A table that grows with the width does so once for a shape.
            if shape in self._growing:
                self._give_up(f"it replaces the model's {name!r}. Change that tensor in place.")
            self._growing.add(shape)
            self.forget()
        elif recorder and len(self._graphs) < self._options.max_graphs:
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
            with execution_mode(static_shapes=True), self._traffic.watching(is_warm_up=is_warm_up):
                ctx = self._model.run(
                    self._train_step, partial(self._inputs.extern_data, shape), batch, run_ctx=CapturedCtx(self._clock)
                )
                output = StepOutput.of(ctx)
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
        return _Result(output.clone(), list(gradients))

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


def _cause(error: Exception) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    message = str(error.args[0] if error.args else type(error).__name__).strip().partition("\n")[0]
    return f"{message[:200].rstrip('.')}{place}."
