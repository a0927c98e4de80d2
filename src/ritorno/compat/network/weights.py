"""Where a network's weights come from: TensorFlow checkpoints in the `model` folder, and `preload_from_files`."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ritorno.checkpoint.format import list_saved_epochs
from ritorno.checkpoint.tensorflow import to_parameter_name
from ritorno.compat.network.model import Plan
from ritorno.config.config import Config
from ritorno.system.errors import ConfigError, DataError, did_you_mean, short_repr
from ritorno.system.signatures import File, call_with_options

_UNUSED_PREFIX = "in the file: "  # With it, no weight of a file is loaded just because the model has its name too.
# The end of each name of an LSTM's parameter, and that of the variable of RETURNN's which it comes from.
_OLD_NAMES = [
    ("/rec/ff_weight", "/rec/W"),
    ("/rec/rec_weight", "/rec/W_re"),
    ("/rec/bias", "/rec/b"),
    ("/rec/ff_weight", "/rec/lstm_cell/kernel"),
    ("/rec/rec_weight", "/rec/lstm_cell/kernel"),
    ("/rec/bias", "/rec/lstm_cell/bias"),
]


def list_tensorflow_epochs(prefix: Path) -> dict[int, Path]:
    """Return the index file of each epoch that RETURNN has saved under the `model` `prefix`."""
    if not prefix.parent.is_dir():
        return {}
    pattern = re.compile(re.escape(prefix.name) + r"(?:\.pretrain)?\.(\d{3,})\.index")
    matches = {path: pattern.fullmatch(path.name) for path in sorted(prefix.parent.iterdir(), reverse=True)}
    return {int(match[1]): path for path, match in matches.items() if match}


def find_tensorflow_start(config: Config, num_epochs: int) -> dict[str, Any]:
    """Return the options that make a job start from a TensorFlow checkpoint of its own `model`, where RETURNN would.

    Raise `ConfigError` if the wanted epoch is not there, or if RETURNN has trained further than Ritorno.
    """
    model, task = config.typed_value("model"), config.value("task", "train")
    prefix = Path(model).expanduser() if isinstance(model, str | Path) and Path(model).name else None
    files = list_tensorflow_epochs(prefix) if prefix else {}
    if not files:
        return {}
    own = list_saved_epochs(prefix)
    if task == "train":
        if own and own[-1] < max(files):
            raise ConfigError(
                f"{files[max(files)]} is newer than Ritorno's epoch {own[-1]} of the same `model`. Move the files of "
                "one of the two trainings away."
            )
        return {"load": str(files[max(files)]), "import_model_train_epoch1": None}
    if config.is_true("load"):
        return {}
    wanted = max(config.int("load_epoch", None) or (task == "eval" and config.int("epoch", None)) or 0, 0)
    saved = sorted({*files, *own})
    if wanted and wanted not in saved:
        raise ConfigError(f"load_epoch is {wanted}, but the saved epochs of {prefix} are {short_repr(saved)}.")
    if not (wanted or own) and config.typed_value("search_checkpoint") not in (None, "last"):
        raise ConfigError("search_checkpoint does not choose among TensorFlow's checkpoints. Set load_epoch.")
    epoch = wanted or max((epoch for epoch in saved if epoch <= num_epochs), default=saved[-1])
    return {} if epoch in own else {"load": str(files[epoch]), "search_checkpoint": None}


@dataclass(frozen=True, kw_only=True)
class _Preload:
    """An entry of `preload_from_files`. Its `prefix` may be anywhere in a name, and the file's names lack it."""

    filename: File
    init_for_train: bool = False
    prefix: str = ""
    ignore_missing: bool = False
    ignore_params: Sequence[str] | set[str] = ()
    ignore_params_prefixes: Sequence[str] | set[str] = ()
    var_name_mapping: Mapping[str, str] = field(default_factory=dict)


def translate_preloads(config: Config, plan: Plan) -> dict[str, Any]:
    """Return Ritorno's `preload_from_files` for the config's, and for each subnetwork's `load_on_init`."""
    entries = {}
    for key, options in (config.typed_value("preload_from_files") or {}).items():
        entries[key] = call_with_options(_Preload, options, f"preload_from_files[{key!r}]")
    for scope, given in plan.graph.files_to_load.items():
        if not isinstance(given, str | Path):
            raise ConfigError(f"load_on_init is {short_repr(given)}, but must be a path. Use preload_from_files.")
        names = {name for name in plan.parameters if name.startswith(scope)}
        if names:  # A part that only the search needs is in no checkpoint of the training.
            is_trained = names <= plan.training_parameters
            entries[f"load_on_init of {scope}"] = _Preload(filename=given, prefix=scope, init_for_train=is_trained)
    return {
        key: {
            "filename": preload.filename,
            "init_for_train": preload.init_for_train,
            "prefix": _UNUSED_PREFIX,
            "custom_missing_load_func": functools.partial(_find_weight, preload),
        }
        for key, preload in entries.items()
    }


def _find_weight(preload: _Preload, *, name: str, preload_model_state: Mapping[str, Any]) -> torch.Tensor | None:
    """Return the file's value of the parameter `name`, or None if the entry does not cover it."""
    prefix = to_parameter_name(preload.prefix)
    stored = name.replace(prefix, "")
    aliases = [stored, *(stored.removesuffix(ours) + old for ours, old in _OLD_NAMES if stored.endswith(ours))]
    is_ignored = any(alias in preload.ignore_params for alias in aliases)
    if prefix not in name or is_ignored or stored.startswith(tuple(preload.ignore_params_prefixes)):
        return None
    mapped = next((preload.var_name_mapping[alias] for alias in aliases if alias in preload.var_name_mapping), None)
    if mapped:
        layer, _, _ = mapped.rpartition("/rec/")
        stored = f"{layer}/rec/{stored.rpartition('/')[2]}" if len(aliases) > 1 else to_parameter_name(mapped)
    value = preload_model_state.get(_UNUSED_PREFIX + stored)
    if value is None and not preload.ignore_missing:
        known = [each.removeprefix(_UNUSED_PREFIX) for each in preload_model_state]
        raise DataError(
            f"{preload.filename} has no {stored!r} for the parameter {name!r}. {did_you_mean(stored, known)}"
        )
    return value
