"""Forwarding: run the model over a dataset, and hand each sequence's outputs to a callback."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch

import ritorno.frontend as rf
from ritorno.data.batching import Batch
from ritorno.data.loader import Loader
from ritorno.dims import Dim, Tensor, TensorDict
from ritorno.dims.dim import bound
from ritorno.dims.tensor import wrap
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, DimError, brief
from ritorno.system.log import log
from ritorno.train.feed import declare
from ritorno.train.memory import in_parts
from ritorno.train.model import Model
from ritorno.train.options import ForwardOptions
from ritorno.train.progress import Pass, Watch
from ritorno.train.scores import Scores


def forward(model: Model, data: Loader, options: ForwardOptions, watch: Watch) -> None:
    forward_step = with_keywords(options.forward_step, "forward_step", "model", "extern_data")
    expected = None if options.model_outputs is None else declare("model_outputs", options.model_outputs)
    feed = model.feed(data.dataset, with_targets=False)
    begin, process_seq, finish = _callback_methods(options.forward_callback)

    def run(batch: Batch) -> list[tuple[str, TensorDict]]:
        if expected is not None:
            expected.reset_content()
        rf.init_forward_step_run_ctx(expected_outputs=expected, step=max(model.step - 1, 0), epoch=model.epoch)
        ctx = model.run(forward_step, feed, batch)
        ctx.check_outputs_complete()
        outputs = ctx.outputs.data
        split = {name: _unbatch(name, output, feed.batch_dim, len(batch.tags)) for name, output in outputs.items()}
        return [
            (tag, TensorDict({name: tensors[index] for name, tensors in split.items()}))
            for index, tag in enumerate(batch.tags.tolist())
        ]

    count, began, no_scores = 0, time.monotonic(), Scores()
    with model.mode(training=False), closing(data):
        begin(model=model.module)
        with watch(Pass("Forward", model.device)) as meter, closing(data.batches(model.epoch)) as batches:
            for batch in batches:
                for part in in_parts(run, batch) if options.forward_auto_split_batch_on_oom else [run(batch)]:
                    for tag, outputs in part:
                        process_seq(seq_tag=tag, outputs=outputs)
                count += len(batch.tags)
                meter(batch, no_scores, no_scores)
        log.info("Forwarded %d sequences in %.1f s", count, time.monotonic() - began)
        finish()


def _callback_methods(spec: Any) -> tuple[Callable[..., Any], ...]:
    callback = with_keywords(spec, "forward_callback")() if callable(spec) else spec
    if not all(hasattr(callback, method) for method in ("init", "process_seq", "finish")):
        raise ConfigError(f"forward_callback gives {brief(callback)}. Make it a subclass of ForwardCallbackIface.")
    return (
        with_keywords(callback.init, "forward_callback's init", "model"),
        with_keywords(callback.process_seq, "forward_callback's process_seq", "seq_tag", "outputs"),
        with_keywords(callback.finish, "forward_callback's finish"),
    )


def _unbatch(name: str, output: Tensor, batch_dim: Dim, count: int) -> list[Tensor]:
    """Each sequence in NumPy, without padding. Its dynamic dims are new, so the next batch leaves them alone."""
    if batch_dim not in output.dims:
        raise DimError(f"The output {name!r} is {output!r}, but needs the batch dim to be split by sequence.")
    dims, arrays = _by_sequence(output, batch_dim, count)
    sizes = {dim: _by_sequence(bound(dim)[0], batch_dim, count) for dim in dims if dim.is_dynamic()}
    tensors = []
    for index in range(count):
        fresh: dict[Dim, Dim] = {}
        for dim, (size_dims, lengths) in sorted(sizes.items(), key=lambda item: len(item[1][0])):
            own_dims = tuple(fresh.get(other, other) for other in size_dims)
            fresh[dim] = Dim(wrap(_trimmed(lengths[index, ...], own_dims), own_dims), name=dim.name, kind=dim.kind)
        own_dims = tuple(fresh.get(dim, dim) for dim in dims)
        tensor = output.with_raw(_trimmed(arrays[index, ...], own_dims), own_dims)
        tensor.name = name
        tensors.append(tensor)
    return tensors


def _by_sequence(tensor: Tensor, batch_dim: Dim, count: int) -> tuple[list[Dim], np.ndarray]:
    """The dims besides the batch, and the values on the host with the batch axis first."""
    dims = [dim for dim in tensor.dims if dim != batch_dim]
    raw = tensor.copy_compatible_to_dims_raw([batch_dim, *dims])
    if isinstance(raw, torch.Tensor):
        raw = (raw.float() if raw.dtype == torch.bfloat16 else raw).numpy(force=True)
    if batch_dim in tensor.dims and len(raw) != count:
        raise DimError(f"{tensor!r} has {len(raw)} rows, but the batch has {count} sequences.")
    return dims, raw if len(raw) == count else raw.repeat(count, 0)


def _trimmed(array: np.ndarray, dims: tuple[Dim, ...]) -> np.ndarray:
    index: Any = (*(slice(dim.get_dim_value()) for dim in dims), ...)  # with "...", a scalar stays an array
    return array[index]
