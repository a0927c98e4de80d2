"""From a config's dataset dict to a Dataset. Each option is declared once, as a parameter of a function."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ritorno.config import audio_sources
from ritorno.config import dataset_sources as sources
from ritorno.data.dataset import Dataset, naming_dataset
from ritorno.data.order import Order, Ordering
from ritorno.data.sources.join import JoinedSource
from ritorno.data.tags import Tags, read_tags, select_listed, tags_from_list
from ritorno.system.arguments import check_options, parameters
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, DataError, brief, did_you_mean
from ritorno.system.log import warn_once
from ritorno.text.files import FilePath
from ritorno.text.literals import is_pickle, read_dict, read_pickle

MAX_NESTING = 20

_UNSUPPORTED_CLASSES = """
    AnythingDataset BlissDataset ChunkShuffleDataset ClusteringDataset CombinedDataset ConcatDataset ConcatSeqsDataset
    ConfusionNetworkDataset CopyTaskDataset DistributeFilesDataset DummyDataset DummyDatasetMultipleDataKeys
    DummyDatasetMultipleSequenceLength DummyGenericDataset Enwik8Corpus ExternSprintDataset FromListDataset
    HuggingFaceDataset LibriSpeechCorpus MapDatasetWrapper MegatronDataset MultiEpochDataset MultiProcDataset
    NemoSpeechDataset NextGenHDFDataset NltkTimitDataset NumpyDumpDataset PostprocessingDataset RawWavDataset
    SiameseHDFDataset SprintCacheDataset StaticDataset StereoHdfDataset Task12AXDataset TaskEpisodicCopyDataset
    TaskNumberBaseConvertDataset TaskVariableAssignmentDataset TaskXmlModelingDataset TextDictDataset TimitDataset
    TranslationDataset TranslationFactorsDataset VariableDataset
"""
# With the value at which each asks for nothing.
_UNSUPPORTED_OPTIONS = {
    "window": 1,
    "shuffle_frames_of_nseqs": 0,
    "_num_shards": 1,
    "_shard_index": 0,
    "phone_info": None,
    "add_random_phone_seqs": 0,
    "_debug_limit_line_count": None,
}
_NO_EFFECT = {
    "use_cache_manager": "files are read where they are",
    "cache_byte_size": "small files are kept in memory, and large ones read ahead",
    "estimated_num_seqs": "the number is known",
    **dict.fromkeys(["log_skipped_seqs", "log_auto_replace_unknown_symbols"], "the log gives a summary"),
    **dict.fromkeys(["data_dims", "data_dtypes"], "the parts know their own"),
    **dict.fromkeys(
        ["chunking", "min_chunk_size", "chunking_variance", "context_window"],
        "RETURNN's PyTorch engine does not read it either",
    ),
}


def build_dataset(spec: object, *, name: str, defaults: Mapping[str, Any] = {}) -> Dataset:
    """The dataset that a config describes by a dict, or by a function that returns one.

    `name` goes into messages. `defaults` are options that apply where the dict does not set them.
    """
    if offset := os.environ.get("RETURNN_RANDOM_SEED_OFFSET"):
        if not offset.removeprefix("-").isdecimal():
            raise ConfigError(f"The variable RETURNN_RANDOM_SEED_OFFSET must be an integer, not {brief(offset)}.")
        defaults = {**defaults, "random_seed_offset": int(offset)}
    dataset = _build(spec, name, defaults, depth=0)
    dataset.require_data()
    return dataset


def _build(spec: object, name: str, defaults: Mapping[str, Any], depth: int, *, ordered: bool = True) -> Dataset:
    """If not `ordered`, a MetaDataset takes the sequences in an order of its own."""
    with naming_dataset(name):
        kind, given = _read_spec(spec, depth)
        name = str(given.pop("name", None) or name)
    with naming_dataset(name):
        build = _CLASSES[kind]
        declared = parameters(build) | parameters(_order)
        if kind != "OggZipDataset":
            del declared["epoch_wise_filter"]
        given = _without_idle_options(given)
        defaults = _without_idle_options(defaults)
        check_options(declared, {**defaults, **given}, kind)
        own = {option: value for option, value in given.items() if option not in parameters(_order)}
        ordering = {option: value for option, value in given.items() if option not in own}
        if not ordered:
            _report_unused(ordering, f"Dataset {name!r}", "the MetaDataset around it decides the order")
        if kind == "MetaDataset":
            return _meta(name, ordering, defaults, depth, ordered, **own)
        source = build(**own)
        return Dataset(name, source, _order(source.tags, **{**defaults, **ordering}) if ordered else Order())


def _read_spec(spec: object, depth: int) -> tuple[str, dict[str, Any]]:
    """The class's name, and the options."""
    while callable(spec) and depth <= MAX_NESTING:
        spec, depth = with_keywords(spec, "Its function")(), depth + 1
    if depth > MAX_NESTING:
        raise ConfigError(f"Datasets are nested more than {MAX_NESTING} deep. Does one contain itself?")
    if not isinstance(spec, Mapping) or "class" not in spec:
        raise ConfigError(f"Expected a dict with the key 'class', or a function that returns one, not {brief(spec)}.")
    options = dict(spec)
    kind = options.pop("class")
    if not isinstance(kind, str):
        raise ConfigError(f"'class' must be a name, not {brief(kind)}. Your own dataset classes are not supported yet.")
    if kind not in _CLASSES and kind in _UNSUPPORTED_CLASSES.split():
        raise ConfigError(f"RETURNN's {kind} is not supported yet. There are {', '.join(_CLASSES)}.")
    if kind not in _CLASSES:
        raise ConfigError(f"There is no dataset class {brief(kind)}. {did_you_mean(kind, _CLASSES)}")
    return kind, options


def _without_idle_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse the options that are not supported, report those without effect, and return the others."""
    for option, value in options.items():
        if option in _UNSUPPORTED_OPTIONS and value not in (None, _UNSUPPORTED_OPTIONS[option]):
            raise ConfigError(f"RETURNN's dataset option {option!r} is not supported yet.")
        if option in _NO_EFFECT and value and value != "0":
            warn_once(f"The dataset option {option!r} has no effect: {_NO_EFFECT[option]}.")
    return {option: value for option, value in options.items() if option not in _UNSUPPORTED_OPTIONS | _NO_EFFECT}


def _report_unused(ordering: Mapping[str, Any], subject: str, reason: str) -> None:
    idle = {"seq_ordering": "default", "partition_epoch": 1, "repeat_epoch": 1}
    if unused := [option for option, value in ordering.items() if value and value != idle.get(option)]:
        warn_once(f"{subject}: {', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no effect, since {reason}.")


def _order(
    tags: Tags,
    /,
    *,
    seq_ordering: str | Callable[..., str] | None = None,
    partition_epoch: int | None = None,
    repeat_epoch: int | None = None,
    random_seed_offset: int | None = None,
    fixed_random_seed: int | None = None,
    seq_list_filter_file: FilePath | None = None,
    unique_seq_tags: bool = False,
    seq_order_seq_lens_file: FilePath | None = None,
    epoch_wise_filter: Mapping[Any, Mapping[str, Any]] | None = None,
) -> Order:
    """The options that all datasets have."""
    if isinstance(seq_ordering, str):
        Ordering.parse(seq_ordering)
    limited = {"partition_epoch": partition_epoch, "repeat_epoch": repeat_epoch, "fixed_random_seed": fixed_random_seed}
    for option, value in limited.items():
        if not 0 <= (value or 0) < 2**32:
            raise ConfigError(f"{option} must lie between 0 and {2**32 - 1}, not {value}.")
    if (partition_epoch or 1) > 1 and (repeat_epoch or 1) > 1:
        raise ConfigError("partition_epoch and repeat_epoch exclude each other. Set only one.")
    return Order(
        seq_ordering or "default",
        partition_epoch or 1,
        repeat_epoch or 1,
        random_seed_offset or 0,
        fixed_random_seed,
        sort_keys=_filed_lengths(tags, seq_order_seq_lens_file) if seq_order_seq_lens_file else None,
        groups=tags.find(tags) if unique_seq_tags else None,
        allowed=select_listed(tags, seq_list_filter_file) if seq_list_filter_file else None,
        curricula=sources.curricula(epoch_wise_filter or {}),
    )


def _filed_lengths(tags: Tags, path: FilePath) -> np.ndarray:
    """From a file with a dict from each tag to its length, or to a dict with the length of "data"."""
    filed = read_dict(path)
    lengths = np.empty(len(tags))
    for index, tag in enumerate(tags.take(np.arange(len(tags))).tolist()):
        length = filed.get(tag)
        length = length.get("data") if isinstance(length, dict) else length
        if not isinstance(length, int | float) or not abs(length) < 2**53:
            raise DataError(
                f"{os.fspath(path)} must give a number as the length of {brief(tag)}, but has {brief(filed.get(tag))}."
            )
        lengths[index] = length
    return lengths


def _meta(
    name: str,
    ordering: Mapping[str, Any],
    defaults: Mapping[str, Any],
    depth: int,
    ordered: bool,
    /,
    *,
    datasets: Mapping[str, Any],
    data_map: Mapping[str, Sequence[str]],
    seq_order_control_dataset: str | None = None,
    seq_list_file: FilePath | Mapping[str, FilePath] | None = None,
    seq_lens_file: FilePath | None = None,
) -> Dataset:
    control = seq_order_control_dataset
    keys = _read_data_map(data_map)
    if not control and "data" not in keys:
        raise ConfigError("MetaDataset needs seq_order_control_dataset, or the key 'data' in data_map.")
    leader = control or keys["data"][0]
    names = list(dict.fromkeys([leader, *(part for part, _ in keys.values())]))
    for part in names:
        if part not in datasets:
            raise ConfigError(f"'datasets' has no part {brief(part)}. {did_you_mean(part, datasets)}")
    for part in sorted(datasets.keys() - set(names)):
        warn_once(f"Dataset {name!r}: the part {part!r} has no effect, since data_map does not use it.")

    options = {**defaults, **ordering}
    inherited = {"random_seed_offset": options.get("random_seed_offset")}
    parts = {
        part: _build(datasets[part], f"{name}_{part}", inherited, depth + 1, ordered=ordered and part == control)
        for part in names
    }
    for part in names:
        parts[part].require_data()
    for part, key in keys.values():
        if key not in parts[part].spec:
            raise ConfigError(f"data_map: the part {part!r} has no key {key!r}. {did_you_mean(key, parts[part].spec)}")

    own_tags = parts[leader].source.tags
    tags = _read_seq_lists(seq_list_file, names) if seq_list_file else dict.fromkeys(names, own_tags)
    if control and not own_tags.same_as(tags[leader]):
        raise DataError(
            f"seq_list_file must list the sequences of {control!r} in their order, since that part controls the order. "
            "To choose sequences, give that part a seq_list_filter_file."
        )
    sort_by = None if control else "data" if "data" in parts[leader].spec else keys["data"][1]
    source = JoinedSource({part: parts[part].source for part in names}, keys, tags, leader=leader, sort_by=sort_by)
    if control:
        unused = {**ordering, "seq_lens_file": seq_lens_file, "random_seed_offset": None}
        _report_unused(unused, f"Dataset {name!r}", f"its part {control!r} decides the order")
        order = parts[control].order
    else:
        order = _order(source.tags, **options)
        if seq_lens_file and order.sort_keys is None:
            order = replace(order, sort_keys=_filed_lengths(source.tags, seq_lens_file))
    if ordered:
        source.require(np.arange(len(source)) if order.allowed is None else np.flatnonzero(order.allowed))
    return Dataset(name, source, order, sortable=not control and order.sort_keys is not None)


def _read_data_map(data_map: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, str]]:
    if not data_map:
        raise ConfigError("data_map is empty. It must give each key as (part, key in that part).")
    for key, pair in data_map.items():
        if len(pair) != 2:
            raise ConfigError(f"data_map must give {key!r} as (part, key in that part), not as {brief(pair)}.")
    return {key: (data_map[key][0], data_map[key][1]) for key in sorted(data_map)}


def _read_seq_lists(files: FilePath | Mapping[str, FilePath], parts: list[str]) -> dict[str, Tags]:
    """Each part's tags: one list for all, a file for each, or a pickled dict of lists."""
    if isinstance(files, Mapping):
        lists = {part: read_tags(files[part]) for part in parts if part in files}
    elif is_pickle(files) and isinstance(pickled := read_pickle(files), dict):
        lists = {part: tags_from_list(pickled[part], files) for part in parts if part in pickled}
    else:
        lists = dict.fromkeys(parts, read_tags(files))
    counts = {part: len(lists.get(part, ())) for part in parts}
    if len(set(counts.values())) > 1 or not any(counts.values()):
        raise DataError(f"seq_list_file must list the same number of tags for each part, but has {counts}.")
    return lists


_CLASSES: dict[str, Callable[..., Any]] = {
    "HDFDataset": sources.hdf,
    "LmDataset": sources.corpus,
    "MetaDataset": _meta,
    **audio_sources.CLASSES,
}
