"""Which checkpoint a job starts from."""

import os
from pathlib import Path

from ritorno.system.errors import ConfigError, brief
from ritorno.system.log import log, warn_once
from ritorno.train.checkpoint import Weights, epoch_in_name, model_path, named_file, read_weights, saved_epochs
from ritorno.train.options import CheckpointOptions


def model_prefix(options: CheckpointOptions) -> Path | None:
    if options.model and (os.fspath(options.model).endswith(os.sep) or not Path(options.model).name):
        raise ConfigError(f"model is {str(options.model)!r}, a folder. Add the start of a file name, such as epoch.")
    return Path(options.model).expanduser() if options.model else None


def training_start(options: CheckpointOptions) -> tuple[int, Weights | None]:
    """The number of epochs that are done, and the weights after them. The job's own checkpoints come first."""
    if options.load_epoch:
        warn_once("load_epoch has no effect on training, which goes on from the newest checkpoint.")
    prefix = model_prefix(options)
    if prefix and (epochs := saved_epochs(prefix)):
        if options.load or options.import_model_train_epoch1:
            log.info("This training has checkpoints of its own, which come before load and import_model_train_epoch1.")
        return epochs[-1], read_weights(model_path(prefix, epochs[-1]))
    if options.import_model_train_epoch1:
        if options.load:
            warn_once("load has no effect beside import_model_train_epoch1.")
        return 0, read_weights(named_file("import_model_train_epoch1", options.import_model_train_epoch1))
    if options.load:
        path = named_file("load", options.load)
        epoch = epoch_in_name(path) or 0
        if epoch >= options.num_epochs:
            raise ConfigError(
                f"With load, training goes on after epoch {epoch} of {path}, but num_epochs is {options.num_epochs}. "
                "Raise that, or use import_model_train_epoch1 to start at epoch 1."
            )
        return epoch, read_weights(path)
    return 0, None


def forward_start(options: CheckpointOptions) -> tuple[int, Weights | None]:
    """The epoch and the weights to forward with: `load`, or else `load_epoch`, or else the last epoch."""
    if options.load:
        weights = read_weights(named_file("load", options.load))
        if options.load_epoch and options.load_epoch != weights.epoch:
            warn_once(f"load_epoch has no effect on the weights, since `load` is set: they are {weights.path}.")
        return options.load_epoch or epoch_in_name(weights.path) or weights.epoch or 1, weights
    prefix = model_prefix(options)
    epochs = saved_epochs(prefix)
    if options.load_epoch and options.load_epoch not in epochs:
        raise ConfigError(f"load_epoch is {options.load_epoch}, but the saved epochs of {prefix} are {brief(epochs)}.")
    epoch = options.load_epoch or max((epoch for epoch in epochs if epoch <= options.num_epochs), default=None)
    if epochs and not options.load_epoch and epoch != epochs[-1]:
        warn_once(f"Epoch {epochs[-1]} is saved, but is past num_epochs. To use it, pass ++load_epoch {epochs[-1]}.")
    return (epoch, read_weights(model_path(prefix, epoch))) if prefix and epoch else (1, None)
