"""A config's options for data and batches, and the loaders that they describe."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ritorno.config.datasets import build_dataset
from ritorno.data.batching import BatchOptions, Limit
from ritorno.data.dataset import Dataset
from ritorno.data.loader import Loader
from ritorno.system.errors import ConfigError
from ritorno.system.log import warn_once
from ritorno.system.options import option


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Data and batches"""

    train: Any = option("The training data: a [dataset dict](datasets.md), or a function that returns one.", None)
    dev: Any = option("Scored after each epoch. It is sorted by length unless it sets a `seq_ordering`.", None)
    eval: Any = option("A second set like `dev`.", None)
    eval_datasets: Mapping[str, Any] | None = option("More sets to score, by name.", None)
    forward_data: Any = option('The data to forward: a dataset, or `"train"`, `"dev"` or `"eval"`.', "eval")
    batch_size: Limit = option("The most frames in a batch, padding included. A dict gives a limit by data key.", None)
    batch_size_train: Limit = option("Replaces `batch_size` in training.", None)
    batch_size_dev: Limit = option("Replaces `batch_size` in scoring and forwarding.", None)
    max_seqs: int | float | None = option("The most sequences in a batch.", None)
    max_seq_length: Limit = option("Drop longer sequences, also from dev sets.", None)
    min_seq_length: Limit = option("Drop shorter sequences, also from dev sets.", None)
    batching: str | None = option("The `seq_ordering` of `train`, if it sets none.", None)
    torch_dataloader_opts: Mapping[str, Any] | None = option(
        "Its `num_workers` is the number of threads that read ahead. It never changes the batches.", None
    )
    sort_dataset: bool = option("Forward the longest sequences first.", True)
    allow_skipping_seqs_in_forward: bool = option("Let the length limits drop sequences when forwarding.", False)


def training_loader(data: DataOptions) -> Loader:
    return _loader(data, _named_dataset(data, "train"), training=True)


def evaluation_loaders(data: DataOptions) -> dict[str, Loader]:
    evaluation = {name: _named_dataset(data, name) for name in ("dev", "eval") if getattr(data, name)}
    for name, spec in (data.eval_datasets or {}).items():
        if name == "train":
            raise ConfigError(
                'eval_datasets has a set called "train", whose scores would be mixed up. Call it "devtrain".'
            )
        evaluation[name] = build_dataset(spec, name=name)
    return {name: _loader(data, dataset, training=False) for name, dataset in evaluation.items()}


def forward_loader(data: DataOptions) -> Loader:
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
    return _loader(data, dataset, training=False)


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
