"""Descriptions of the settings that decide a training's result, from which a later job can tell what has changed.

Paths never count, since folders move: a data file is identified by its size, its start and its end. Options for speed,
logging and saving do not count either. A user's own variable counts if a described function reads it.

Checkpoints store these descriptions, so they must stay the same from release to release. Ritorno's own code is
therefore described only by public names and by the values that it was given (`system/provenance.py`).
"""

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ritorno.checkpoint.identity import Settings, format_dataset_key
from ritorno.config.config import MODULE_NAME, Config
from ritorno.config.options import OPTIONS, Switches
from ritorno.data.epoch_reader import hash_values
from ritorno.dims import Dim
from ritorno.system.imports import is_own_module
from ritorno.system.provenance import get_provenance
from ritorno.system.signatures import get_keyword_parameters
from ritorno.train.options import NewbobOptions, RateOptions

# The options that decide a model's losses on a dev set.
SCORING_OPTIONS = (
    *("get_model", "train_step", "behavior_version", "default_float_dtype"),
    *("max_seq_length", "min_seq_length", "chunking", "min_chunk_size"),
    *(name for name in get_keyword_parameters(Switches) if name != "rf_skip_padding"),
)
# The options that decide the trained weights.
TRAINING_OPTIONS = (
    *SCORING_OPTIONS,
    *get_keyword_parameters(RateOptions),
    *get_keyword_parameters(NewbobOptions),
    *("optimizer", "accum_grad_multiple_step", "gradient_noise", "gradient_clip", "gradient_clip_global_norm"),
    *("model_average_decay", "random_seed", "dataset_random_seed_offset", "epoch_start"),
    *("freeze_params", "unfreeze_params"),
    *("batch_size", "batch_size_train", "packed_batch_size", "packed_batch_size_train", "max_seqs"),
    *("batching", "torch_batching", "online_shuffle_batches"),
)
_SPEED_KEYS = {"fused", "foreach", "num_workers", "buffer_size", "use_cache_manager", "cache_byte_size", "token"}
_PATH = re.compile(r"/|\.([a-z]{1,3}|jsonl?|yaml|ckpt|model|vocab|safetensors)$")
_WORD = re.compile(r"[^/.~]+")
_PATH_KEY = re.compile(r"file|path|dir|root|folder|manifest|noise|reverb")
_MAX_DEPTH = 12
_MAX_FILES = 16  # per dataset. Each costs a round trip on a network file system.
_END_BYTES = 1 << 15


def describe_settings(config: Config, options: Iterable[str], datasets: Mapping[str, Any]) -> Settings:
    """Describe `options`, the user's variables that their functions read, and the dataset specs in `datasets`."""
    values, code = {}, {}
    pending = list(options)
    while pending:
        name = pending.pop(0)
        if name in values:
            continue
        value = config.typed_value(name)
        if value is None and name in OPTIONS and OPTIONS[name].default is not dataclasses.MISSING:
            value = OPTIONS[name].default
        describer = _Describer()
        values[name] = _to_stored_form(describer.describe(value))
        if describer.code:
            code[name] = hash_values(describer.code, describer.constants)
        pending += _select_user_names(config, describer.names)
    for name, spec in datasets.items():
        values[format_dataset_key(name)] = _describe_dataset(config, spec, is_ordered=name == "train")
    values |= _describe_initial_weights(config)
    return Settings(values=values, code=code, python=f"{sys.version_info.major}.{sys.version_info.minor}")


def _describe_initial_weights(config: Config) -> dict[str, str]:
    """Describe the weight files that a training starts from. A deleted file is skipped, as it is needed only once."""
    preloads = config.typed_value("preload_from_files")
    entries = [each for each in preloads.values() if isinstance(each, Mapping)] if isinstance(preloads, Mapping) else []
    files = {
        "import_model_train_epoch1": [config.typed_value("import_model_train_epoch1")],
        "preload_from_files": [entry.get("filename") for entry in entries if entry.get("init_for_train")],
    }
    if config.typed_value("load"):  # Users also set `load` for other jobs, once the training is done.
        files["load"] = [config.typed_value("load")]
    values = {}
    for option, names in files.items():
        paths = [os.fspath(name) for name in names if name and isinstance(name, str | os.PathLike)]
        digests = [digest_file(f"{path}.pt") or digest_file(path) or "" for path in paths]
        if all(digests):
            values[option] = _to_stored_form(sorted(digests))
    return values


def _describe_dataset(config: Config, spec: Any, *, is_ordered: bool) -> str:
    """Describe a dataset spec. A function is not called, but described by its constants and the names that it reads."""
    describer = _Describer(_MAX_FILES, () if is_ordered else ("seq_ordering",))
    parts = {"": describer.describe(spec)}
    while names := _select_user_names(config, describer.names - parts.keys()):
        parts |= {name: describer.describe(config.typed_dict[name]) for name in names}
    return _to_stored_form([*parts.values(), describer.constants])


def _select_user_names(config: Config, names: set[str]) -> list[str]:
    """Return those of `names` that are the user's own variables, and not options or modules."""
    own = sorted(names & config.typed_dict.keys() - OPTIONS.keys())
    return [name for name in own if not (name.startswith("__") or isinstance(config.typed_dict[name], ModuleType))]


class _Describer:
    """Converts a value into builtins, and collects the `code`, `constants` and `names` of the user's functions in it.

    Up to `num_files` paths are described by the content of their files. A bare word such as "data" is a path only under
    a key like "corpus_file". Otherwise a description would depend on unrelated files in the working directory.
    """

    def __init__(self, num_files: int = 0, ignored_keys: Iterable[str] = ()) -> None:
        self.code: list[object] = []
        self.constants: list[object] = []
        self.names: set[str] = set()
        self._num_files = num_files
        self._ignored_keys = {*_SPEED_KEYS, *ignored_keys}
        self._is_data = num_files > 0
        self._seen: set[int] = set()

    def describe(self, value: Any, depth: int = 0, under_key: object = "") -> object:
        describe = partial(self.describe, depth=depth + 1, under_key=under_key)
        if isinstance(value, np.generic | np.ndarray) and value.size < 10**5:
            value = value.tolist()
        if value is None or isinstance(value, int | float):
            return int(value) if isinstance(value, float) and value.is_integer() else value
        if isinstance(value, str) and _WORD.fullmatch(value) and not _PATH_KEY.search(str(under_key)):
            return value
        if isinstance(value, str | os.PathLike):
            return self._describe_text(value)
        if isinstance(value, Dim):
            return value.dimension
        if depth > _MAX_DEPTH:
            return "..."
        if isinstance(value, dict):
            items = sorted(value.items(), key=lambda item: str(item[0]))
            items = [(key, item) for key, item in items if key not in self._ignored_keys]
            return [(describe(key, under_key=""), describe(item, under_key=key)) for key, item in items]
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(item)) for item in value)
        if (provenance := get_provenance(value)) is not None:
            return describe(provenance)
        if isinstance(value, FunctionType | type) and is_own_module(value.__module__ or ""):
            is_public = value.__qualname__.isidentifier() and not value.__name__.startswith("_")
            return value.__name__ if is_public else "ritorno"
        if isinstance(value, partial):
            return describe([value.func, value.args, value.keywords])
        if isinstance(value, FunctionType | type):
            if id(value) in self._seen:
                return value.__name__, None
            self._seen.add(id(value))
            return value.__name__, describe(self._collect_members(value))
        if dataclasses.is_dataclass(value):
            return describe({each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)})
        return getattr(value, "__name__", None) if callable(value) else type(value).__name__

    def _collect_members(self, value: FunctionType | type) -> list[Any]:
        """Return the values that a function or class holds. A library's code is left out, since its releases differ."""
        is_user_code = value.__module__ in (MODULE_NAME, "__main__") or value.__name__ == "<lambda>"
        if isinstance(value, type):
            members = [member for name, member in vars(value).items() if name[0] != "_" or callable(member)]
            return [*value.__bases__, *members] if is_user_code else []
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                cells.append(cell.cell_contents)
        cells = [each for each in cells if not isinstance(each, list | dict | set)]  # These often collect results.
        if not is_user_code:
            return [each for each in cells if isinstance(each, int | float | FunctionType)]
        for code in walk_code(value.__code__):
            texts = [each for each in code.co_consts if isinstance(each, str) and each != value.__doc__]
            numbers = [each for each in code.co_consts if isinstance(each, int | float | tuple)]
            self.code.append((code.co_code, code.co_names))
            self.constants.append(self.describe([*texts, *numbers]))
            self.names.update(code.co_names, texts)  # `config.int("name", ...)` reads by a string.
        return [*cells, value.__defaults__, value.__kwdefaults__]

    def _describe_text(self, value: str | os.PathLike[str]) -> str:
        if self._num_files and isinstance(value, str | Path) and (digest := digest_file(value)):
            self._num_files -= 1
            return digest
        if not isinstance(value, str) or _PATH.search(value):
            return "a path"
        with suppress(OSError):  # The text is too long for a path.
            if self._is_data and Path(value).is_dir():
                return "a path"
        return value


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of the functions and classes within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def digest_file(name: str | Path) -> str | None:
    """Return a digest of a plain file's size, start and end, or None if there is no such file."""
    with suppress(OSError, RuntimeError):  # Any string is tried as a path, and "~nobody" raises RuntimeError.
        path = Path(name).expanduser()
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_END_BYTES)
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - _END_BYTES, 0))
                return hash_values(size, start, file.read())
    return None


def _to_stored_form(description: object) -> str:
    """Return a number or `None` as text, and any other description as a digest."""
    is_plain = description is None or isinstance(description, int | float)
    return str(description) if is_plain else f"#{hash_values(description)}"
