"""The training of a network, in which each stage has a `Trainer` of its own.

A job starts with the stage that wrote its checkpoint, and hands the weights on in memory. So a change of stages is the
same whether or not the job was interrupted. As in RETURNN, each stage starts with a new optimizer.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ritorno.checkpoint.format import Checkpoint
from ritorno.checkpoint.recovery import StartPoint
from ritorno.compat.network.stages import Stage, StagedConfig, find_stage_index
from ritorno.config.build import build_training
from ritorno.distributed.dtensor import full_tensor
from ritorno.runtime.passes import PassCallback
from ritorno.system.log import log
from ritorno.train.trainer import Trainer, TrainingSetup, recover_start

if TYPE_CHECKING:  # Every training imports this module, but only that of a network needs its layers.
    from ritorno.compat.network.layer import ParameterSpec


def build_stage(config: StagedConfig, index: int = 0) -> TrainingSetup:
    """Return the training of one stage. Under TensorFlow, `chunking` does not apply to dev sets."""
    training = build_training(config.for_stage(index))
    if not config.is_true("chunk_eval"):
        for loader in training.evaluation.values():
            loader.options = dataclasses.replace(loader.options, chunking=None)
    return training


def train_stages(config: StagedConfig, training: TrainingSetup, callback: PassCallback) -> Trainer:
    """Train from the newest checkpoint to the last epoch, and return the last trainer. `training` is stage 0."""
    checkpoints = training.checkpoints
    start = recover_start(checkpoints, training.parallel)
    first_epochs = [stage.first_epoch for stage in config.stages if stage.first_epoch <= checkpoints.options.num_epochs]
    index = find_stage_index(first_epochs, start.epoch)
    while True:
        if index:
            training = dataclasses.replace(build_stage(config, index), checkpoints=checkpoints)
        trainer = Trainer(training, start)
        index += 1
        if index == len(first_epochs):
            trainer.run(callback)
            return trainer
        trainer.run(callback, until=first_epochs[index] - 1)
        start = _hand_over(trainer, config, config.stages[index])
        del trainer  # Its model and its optimizer must not take up the device's memory beside the next ones.


def _hand_over(trainer: Trainer, config: StagedConfig, stage: Stage) -> StartPoint:
    """Return the start of the next stage: its initial weights, with all that it takes from the trained ones."""
    runner = trainer.model
    old = {name: full_tensor(value).cpu() for name, value in runner.collect_weights().items()}
    runner.reseed("weights", stage.first_epoch, 0)
    model = config.typed_value("get_model")(epoch=stage.first_epoch)
    weights = {name: parameter.raw_tensor.detach() for name, parameter in model.named_parameters()}
    trained: Any = runner.module
    num_copied = _copy_weights(old, trained.plan.parameters, weights, model.plan.parameters, stage)
    log.info(
        "The network changes in epoch %d. %d of its %d parameters start from trained values.",
        *(stage.first_epoch, num_copied, len(weights)),
    )
    content = {**trainer.make_metadata(), "model": weights}
    return StartPoint(runner.epoch, Checkpoint(Path(f"the weights of epoch {runner.epoch}"), content), is_own=True)


def _copy_weights(
    old: Mapping[str, torch.Tensor],
    old_specs: Mapping[str, "ParameterSpec"],
    new: Mapping[str, torch.Tensor],
    new_specs: Mapping[str, "ParameterSpec"],
    stage: Stage,
) -> int:
    """Copy the values that `stage` keeps into `new`, and return the number of parameters that get some."""
    count = 0
    for name in new.keys() & old.keys():
        spec = new_specs[name]
        is_output = spec.node.name == "output" or spec.node.common.is_output_layer or spec.node.common.target
        if stage.copy_mode == "reset" or (stage.resets_outputs and is_output):
            continue
        if old[name].shape == new[name].shape:
            new[name].copy_(old[name])
        elif stage.copy_mode == "subset" and old[name].ndim == new[name].ndim:
            for block in itertools.product(*map(_pair_parts, old_specs[name].parts, spec.parts)):
                sources, targets = zip(*block, strict=True)
                new[name][targets] = old[name][sources]
        else:
            continue
        count += 1
    return count


def _pair_parts(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yield the old and the new position of the start of each part of an axis."""
    if len(old) != len(new):
        old, new = [sum(old)], [sum(new)]
    for index, size in enumerate(map(min, old, new)):
        old_start, new_start = sum(old[:index]), sum(new[:index])
        yield slice(old_start, old_start + size), slice(new_start, new_start + size)
