"""From a config's values to the typed options and datasets of a job."""

import dataclasses
from typing import Any, TypeVar

from ritorno.config.datasets import build_dataset
from ritorno.config.table import OPTIONS, DataOptions, JobOptions, Switches
from ritorno.config.values import Config
from ritorno.data.batching import BatchOptions
from ritorno.data.dataset import Dataset
from ritorno.data.loader import Loader
from ritorno.dims.behavior import set_version
from ritorno.system.arguments import check_options, parameters
from ritorno.system.errors import ConfigError
from ritorno.system.log import warn_once
from ritorno.train.forward import Forwarding
from ritorno.train.options import CheckpointOptions, ForwardOptions, ModelOptions, TrainOptions, UpdateOptions
from ritorno.train.trainer import Training

Group = TypeVar("Group")


def read_options(config: Config, group: type[Group]) -> Group:
    """One group of the table, checked. None stands for the default."""
    declared = parameters(group)
    given = {name: value for name in declared if (value := config.typed_value(name)) is not None}
    missing = [name for name in declared if name not in given and OPTIONS[name].default is dataclasses.MISSING]
    if missing:
        raise ConfigError(
            "\n".join(f"The config needs `{name}`. {OPTIONS[name].metadata['meaning']}" for name in missing)
        )
    check_options(declared, given, "The config")
    for name, value in given.items():
        lowest = OPTIONS[name].metadata["at_least"]
        if lowest is not None and not callable(value) and value < lowest:
            raise ConfigError(f"{name} is {value}, but must be {lowest} or more.")
    return group(**given)


def apply_behavior(config: Config) -> None:
    """The switches are in force already, through the global config. The version may have been set by a call."""
    read_options(config, Switches)
    if config.typed_value("behavior_version") is not None:
        set_version(read_options(config, JobOptions).behavior_version)


def build_training(config: Config) -> Training:
    model, options, update = (
        read_options(config, ModelOptions),
        read_options(config, TrainOptions),
        read_options(config, UpdateOptions),
    )
    checkpoints, data = read_options(config, CheckpointOptions), read_options(config, DataOptions)
    if not any(
        config.typed_value(name) is not None for name in ("learning_rate", "learning_rates", "dynamic_learning_rate")
    ):
        warn_once("The config sets no learning_rate, so it is 1.0, as in RETURNN.")
    evaluation = {name: _named_dataset(data, name) for name in ("dev", "eval") if getattr(data, name)}
    for name, spec in (data.eval_datasets or {}).items():
        if name == "train":
            raise ConfigError(
                'eval_datasets has a set called "train", whose scores would be mixed up. Call it "devtrain".'
            )
        evaluation[name] = build_dataset(spec, name=name)
    return Training(
        model=model,
        checkpoints=checkpoints,
        update=update,
        options=options,
        data=_loader(data, _named_dataset(data, "train"), training=True),
        evaluation={name: _loader(data, dataset, training=False) for name, dataset in evaluation.items()},
    )


def build_forwarding(config: Config) -> Forwarding:
    model, options = read_options(config, ModelOptions), read_options(config, ForwardOptions)
    checkpoints, data = read_options(config, CheckpointOptions), read_options(config, DataOptions)
    if not data.allow_skipping_seqs_in_forward and (data.max_seq_length or data.min_seq_length):
        warn_once("The length limits have no effect on forwarding, unless allow_skipping_seqs_in_forward is on.")
        data = dataclasses.replace(data, max_seq_length=None, min_seq_length=None)
    spec = data.forward_data
    if not isinstance(spec, str):
        dataset = build_dataset(spec, name="forward_data")
    elif spec in ("train", "dev", "eval"):
        if not getattr(data, spec):
            raise ConfigError(f"There is nothing to forward: forward_data is {spec!r}, but the config has no `{spec}`.")
        dataset = _named_dataset(data, spec)
    else:
        raise ConfigError(f'forward_data is {spec!r}, but must be a dataset, or "train", "dev" or "eval".')
    dataset = dataset.longest_first() if data.sort_dataset else dataset
    return Forwarding(
        model=model, checkpoints=checkpoints, options=options, data=_loader(data, dataset, training=False)
    )


def _named_dataset(data: DataOptions, name: str) -> Dataset:
    if not getattr(data, name):
        raise ConfigError(f'The config needs `{name}`: a dataset, such as {{"class": "HDFDataset", "files": [...]}}.')
    ordering = data.batching if name == "train" else "sorted"
    if name == "train" and ordering and callable(data.train):
        warn_once("batching has no effect where `train` is a function, as in RETURNN. Set seq_ordering in its dict.")
        ordering = None
    return build_dataset(getattr(data, name), name=name, defaults={"seq_ordering": ordering} if ordering else {})


def _loader(data: DataOptions, dataset: Dataset, *, training: bool) -> Loader:
    batch_size = (data.batch_size_train if training else data.batch_size_dev) or data.batch_size
    max_seqs = int(data.max_seqs) if data.max_seqs and 0 < data.max_seqs < float("inf") else None
    if batch_size is None and max_seqs is None:
        raise ConfigError("The config needs `batch_size` (frames in a batch) or `max_seqs` (sequences in a batch).")
    settings: dict[str, Any] = dict(data.torch_dataloader_opts or {})
    workers = settings.pop("num_workers", None)
    if not (workers is None or (isinstance(workers, int) and workers >= 0)):
        raise ConfigError(f"num_workers in torch_dataloader_opts must be 0 or more, not {workers!r}.")
    if settings:
        warn_once(f"Of torch_dataloader_opts, only num_workers has an effect, and not {', '.join(settings)}.")
    return Loader(
        dataset, BatchOptions(batch_size, max_seqs, data.min_seq_length, data.max_seq_length), num_workers=workers
    )
