"""A trial training, which finds parameters without a gradient, and measures the time and memory of a step."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from ritorno.check.findings import Findings, format_count
from ritorno.check.sample import EpochSample, copy_batch, count_values, get_sequence_keys
from ritorno.checkpoint.manager import CheckpointManager
from ritorno.config.build import build_checkpoint_manager, build_rates, read_options, read_update_options
from ritorno.config.config import Config
from ritorno.data.loading.batch import Batch
from ritorno.report.memory import describe_peak_memory
from ritorno.runtime.model import ModelRunner
from ritorno.system.errors import ConfigError, format_list
from ritorno.system.log import format_bytes
from ritorno.system.signatures import adapt_callback
from ritorno.train.evaluation import EpochHooks
from ritorno.train.learnability import LearningGuard, describe_too_few_batches
from ritorno.train.optim.updater import Updater
from ritorno.train.options import TrainOptions
from ritorno.train.step import TrainStep
from ritorno.train.strategies.rank_batches import RankBatch

_MAX_SECONDS = 10.0  # This limits one step, since a login node is shared and far slower than the job's GPU.
_MAX_SHARE_OF_MEMORY = 0.25
_MAX_UNALIGNABLE = 0.2
_NUM_ROWS = 4
_LATE_STEP = 10**6


class TrialTraining:
    """A training of a few updates on the sample's batches, without gradient accumulation."""

    def __init__(self, findings: Findings, config: Config, model: ModelRunner, sample: EpochSample) -> None:
        self._findings, self._model, self._sample = findings, model, sample
        self._num_epochs = build_checkpoint_manager(config).options.num_epochs
        self._options = read_options(config, TrainOptions)
        self._inputs = model.make_input_builder(sample.loader, with_targets=True)
        self._update, self._rates = read_update_options(config), build_rates(config)
        self._updater = Updater(replace(self._update, accum_grad_multiple_step=1), self._rates.options, model)
        self._rate = self._rates.get_rate(1, {})
        self._step = TrainStep(model, self._updater, self._inputs, self._options)

    def check_learnability(self, checkpoints: CheckpointManager) -> None:
        """Raise the `ConfigError` with which a new training would refuse its learning rate or its accumulation."""
        model = self._model
        guard = LearningGuard(self._rates, self._update, checkpoints, has_learned=False)
        guard.check_rate_is_given(model.epoch, self._updater.optimizer.torch_optimizer)
        self._updater.begin_epoch(self._rates.get_rate(model.epoch, checkpoints.history))
        guard.begin_epoch(model.epoch, model.step, self._updater.learning_rate)
        needed = self._update.accum_grad_multiple_step
        num_batches = self._sample.totals["steps", ""]
        if self._sample.is_complete and not callable(needed) and num_batches < needed:
            raise ConfigError(describe_too_few_batches(round(num_batches)))

    def run(self, *, check_gradients: bool) -> None:
        """Run the updates, and record their problems and figures."""
        model, batches = self._model, self._sample.batches
        with model.scope(training=True):
            EpochHooks(self._options, model).call("epoch_start", "train", model.step)
            self._updater.begin_epoch(self._rate)
            with _track_gradients(model) as has_gradient:
                for batch in batches:
                    self._step.run(RankBatch(copy_batch(batch, slice(_NUM_ROWS))))
                self._report_cost(batches[-1])
                unalignable, total = self._step.metrics.unalignable.read_counts()
                if None in has_gradient.values() and check_gradients:
                    self._try_late_step(batches[0])
        self._check_targets(unalignable, total, has_nonzero_gradient=any(has_gradient.values()))
        unused = [name for name, state in has_gradient.items() if state is None]
        if check_gradients and unused:
            names = _collapse_to_modules(unused, model)
            self._findings.add_problem(
                f"No gradient reaches {format_list(names, 8)}, so those parameters are never trained. "
                "Use them in a loss, remove them, or freeze them with trainable or requires_grad.",
                "train_step",
            )

    def _try_late_step(self, batch: Batch) -> None:
        """Run a late step in both modes, since a loss may start late, and training may drop layers at random."""
        step = adapt_callback(self._options.train_step, "train_step", "model", "extern_data")
        for training in True, False:
            self._model.torch_module.train(training)
            with suppress(Exception):  # The user's schedules may not be defined for this step.
                late = {"train_flag": training, "step": _LATE_STEP, "epoch": self._num_epochs}
                ctx = self._model.run(step, self._inputs, copy_batch(batch, slice(_NUM_ROWS)), run_ctx=None, **late)
                ctx.total_loss().raw_tensor.backward()
        self._updater.drop_gradients()

    def _check_targets(self, unalignable: int, total: int, *, has_nonzero_gradient: bool) -> None:
        if unalignable:
            is_problem = unalignable > _MAX_UNALIGNABLE * total
            add_finding = self._findings.add_problem if is_problem else self._findings.add_warning
            add_finding(
                f"{unalignable} of the {total} targets that were tried are too long for their input, "
                "so their loss is 0. Subsample less, use larger units, or drop those sequences.",
                "train_step",
            )
        elif not has_nonzero_gradient:
            self._findings.add_problem(
                "The gradient is exactly 0, so nothing is learned. Is the loss all masked out, or are the targets of "
                "a CTC loss with zero_infinity longer than their input?",
                "train_step",
            )

    def _report_cost(self, batch: Batch) -> None:
        """Record the time and memory of a step on `batch`.

        On the CPU, a step on a few rows first shows how many rows fit the limits. The cost is scaled up from those.
        """
        import psutil

        device, module, size = self._model.device, self._model.torch_module, len(batch.tags)
        rows = size if device.type == "cuda" else min(size, _NUM_ROWS)
        seconds, activation_bytes = self._measure_step(batch, rows)
        max_bytes = _MAX_SHARE_OF_MEMORY * psutil.virtual_memory().available
        max_rows = min(size, int(rows * min(_MAX_SECONDS / seconds, max_bytes / max(activation_bytes, 1))))
        if max_rows > rows:
            rows = max_rows
            seconds, activation_bytes = self._measure_step(batch, rows)
        scale = count_values(batch) / max(count_values(batch.take(slice(rows))), 1)
        seconds, activation_bytes = seconds * scale, round(activation_bytes * scale)

        weights = sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))
        gradients = sum(tensor.nbytes for tensor in module.parameters() if tensor.requires_grad)
        states = self._updater.optimizer.torch_optimizer.state.values()
        optimizer = sum(tensor.nbytes for state in states for tensor in state.values() if torch.is_tensor(tensor))
        parts = {"weights": weights, "gradients": gradients, "optimizer": optimizer, "activations": activation_bytes}
        keys = get_sequence_keys(batch, self._model)
        shape = [format_count(size, "sequence"), *(f"{key} up to {batch.arrays[key].shape[1]:,}" for key in keys)]
        scaled = f"; scaled up from a step on {rows}" if rows < size else ""
        memory = ", ".join(f"{name} {format_bytes(part)}" for name, part in parts.items())
        peak = f"; {describe_peak_memory(device)}" if device.type == "cuda" else ""
        figures = {
            "largest batch": ", ".join(shape) + scaled,
            "step time": _format_duration(seconds),
            "step memory": f"at least {format_bytes(sum(parts.values()))}: {memory}{peak}",
        }
        if self._sample.size:
            epoch = seconds * self._sample.totals["values", ""] / max(count_values(batch), 1)
            figures["one epoch"] = f"about {_format_duration(epoch)}, without data loading and evaluation"
            figures["all epochs"] = f"about {_format_duration(epoch * self._num_epochs)} for {self._num_epochs}"
        for label, text in figures.items():
            self._findings.add_figure(f"Training on {device}", label, text)

    def _measure_step(self, batch: Batch, rows: int) -> tuple[float, int]:
        """Return the seconds of a step on the first `rows`, and the bytes that it saves for the backward pass."""
        weights = {tensor.untyped_storage().data_ptr() for tensor in self._model.torch_module.parameters()}
        saved: dict[int, int] = {}

        def record_saved(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        part, start_time = copy_batch(batch, slice(rows)), time.perf_counter()
        with torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor):
            self._step.run(RankBatch(part))
        self._step.flush()
        if self._model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start_time, sum(saved.values())


@contextmanager
def _track_gradients(model: ModelRunner) -> Iterator[dict[str, bool | None]]:
    """Yield a dict that says for each trainable parameter whether it has had a nonzero gradient.

    The value is None for as long as the parameter has had no gradient at all.
    """
    trained = {name: tensor for name, tensor in model.torch_module.named_parameters() if tensor.requires_grad}
    has_gradient: dict[str, bool | None] = dict.fromkeys(trained)

    def record(name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            has_gradient[name] = has_gradient[name] or gradient.is_sparse or bool(gradient.any())

    with ExitStack() as stack:
        for name, parameter in trained.items():
            stack.enter_context(parameter.register_hook(partial(record, name)))
        yield has_gradient


def _collapse_to_modules(names: list[str], model: ModelRunner) -> list[str]:
    """Replace parameter names by the name of their outermost module whose parameters are all among `names`."""
    others = [name for name, _ in model.torch_module.named_parameters() if name not in names]
    mixed = {path for name in others for path in _list_prefixes(name)}
    return list(dict.fromkeys(next(path for path in _list_prefixes(name) if path not in mixed) for name in names))


def _list_prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _format_duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
