"""Checkpoint files in RETURNN's layout: `<model>.001.pt` with the weights, `<model>.001.opt.pt` with the optimizer.

They hold tensors and builtins only. `ritorno_format` is the version of what Ritorno writes; RETURNN's files have none.
"""

import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ritorno import __version__
from ritorno.system.atomic import atomic_write
from ritorno.system.errors import ConfigError, DataError, brief

FORMAT = 1

# RETURNN's files often hold NumPy numbers, such as a learning rate from np.linspace.
_numpy_scalar = np.float64(0).__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_numpy_scalar, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")),
]


@dataclass(frozen=True)
class Weights:
    """What a model file holds. `step` is the number of training steps behind it."""

    path: Path
    state: Mapping[str, Any]
    epoch: int | None
    step: int


def model_path(prefix: Path, epoch: int) -> Path:
    return prefix.with_name(f"{prefix.name}.{epoch:03d}.pt")


def optimizer_path(model_file: Path) -> Path:
    return model_file.with_suffix(".opt.pt")


def saved_epochs(prefix: Path | None) -> list[int]:
    if prefix is None or not prefix.parent.is_dir():
        return []
    pattern = re.compile(re.escape(prefix.name) + r"\.(\d{3,})\.pt")
    return sorted(int(match[1]) for path in prefix.parent.iterdir() if (match := pattern.fullmatch(path.name)))


def epoch_in_name(path: Path) -> int | None:
    """The epoch that a file's name gives, or the name of the file that it links to."""
    match = re.search(r"\.(\d+)\.pt$", path.resolve().name)
    return int(match[1]) if match else None


def named_file(option: str, value: str | PathLike[str]) -> Path:
    """The checkpoint that an option names, with or without its ".pt"."""
    path = Path(value).expanduser()
    for candidate in path.with_name(f"{path.name}.pt"), path:
        if candidate.is_file():
            return candidate
    raise ConfigError(f"{option} is {str(value)!r}, but there is no such file, with or without .pt.")


def read_weights(path: Path) -> Weights:
    content = read(path)
    state = content.get("model", content)  # or a bare state dict
    if not isinstance(state, Mapping) or "optimizer" in state:
        raise DataError(f"{path} holds no model, only {brief(list(content))}. Name the file without .opt.")
    return Weights(path, state, content.get("epoch"), int(content.get("step") or 0))


def read(path: Path) -> Mapping[str, Any]:
    """Never runs code from the file."""
    try:
        with torch.serialization.safe_globals(_NUMPY_NUMBERS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # torch reports a damaged file in many ways
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise DataError(f"{path} holds a {found[1]}. Only tensors and plain values are loaded.") from None
        raise DataError(
            f"{path} is cut short, damaged or no checkpoint. Restore it, or move it away to go on from an earlier one."
        ) from None
    if not isinstance(content, Mapping):
        raise DataError(f"{path} is no checkpoint: it holds {brief(content)}.")
    if content.get("ritorno_format", FORMAT) > FORMAT:
        raise DataError(f"{path} was written by Ritorno {content.get('ritorno_version')}. Upgrade to read it.")
    return content


def write(path: Path, content: Mapping[str, Any], *, epoch: int, step: int, learning_rate: float) -> None:
    stamp = {"epoch": epoch, "step": step, "effective_learning_rate": learning_rate}
    origin = {"returnn_version": f"ritorno {__version__}", "ritorno_version": __version__, "ritorno_format": FORMAT}
    with atomic_write(path) as file:
        try:
            torch.save({**content, **stamp, **origin}, file)
        except RuntimeError as error:  # torch's zip writer hides a full disk behind an error of its own
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
