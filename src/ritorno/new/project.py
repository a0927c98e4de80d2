"""The files of a new project, and the choices that all kinds of project share."""

import math
import os
import random
import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template
from typing import TypeVar

from ritorno.system.atomic import atomic_write, require_writable
from ritorno.system.errors import DataError
from ritorno.text.normalization import is_written_without_spaces

Item = TypeVar("Item", bound=Hashable)

CONFIG = "config.py"
_DEV_FRACTION = 0.05
_MAX_DEV_SIZE = 1000
_MIN_SPACE_SHARE = 0.1  # Text that is segmented into words has at least twice as many spaces.


@dataclass
class NewProject:
    """A project that is complete in memory before any file is written.

    `files` has the contents by name, `values` fills the config's template, and `summary` tells the user what was found.
    `manifest` is the user's file that the config reads in place, if there is one.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)
    summary: str = ""
    manifest: Path | None = None

    def write(self, kind: str, folder: Path) -> None:
        """Write the files, and the config from the template `kind`. Raise DataError first if any of them exists."""
        template = Template(resources.files("ritorno.new").joinpath(f"{kind}.config").read_text("utf-8"))
        values = dict(self.values)
        if self.manifest:
            corpus = self.manifest.parent.resolve()
            paths = {"corpus": corpus, "relative_corpus": os.path.relpath(corpus, folder.resolve())}
            values |= {name: repr(str(path)) for name, path in (paths | {"manifest": self.manifest.name}).items()}
        # The config is written last, so a folder that has one is complete.
        files = self.files | {CONFIG: template.substitute(values).encode()}
        for name in files:
            _require_new_file(folder / name)
        for name, content in files.items():
            with atomic_write(folder / name) as file:
                file.write(content)


def format_dataset_options(options: Mapping[str, object], manifest: Path) -> str:
    """Return the lines of a dataset dict, without its empty options.

    A path in or beside the folder of `manifest` is written relative to the config's variable `corpus`, so that it
    stays valid when the corpus is moved. A segment file is a file of the project.
    """
    corpus = manifest.parent.resolve()

    def format_path(name: object) -> str:
        path = Path(str(name)).parent.resolve() / Path(str(name)).name  # A linked file keeps its own name.
        is_near = path.is_relative_to(corpus.parent) and len(corpus.parent.parts) > 2
        if path == corpus:
            return "corpus"
        return f"corpus / {os.path.relpath(path, corpus)!r}" if is_near or path.is_relative_to(corpus) else repr(name)

    def format_value(option: str, value: object) -> str:
        if option.endswith("segment_file"):
            return f"folder / {value!r}"
        if option == "audio_root" and isinstance(value, list):
            return f"[{', '.join(map(format_path, value))}]"
        return format_path(value) if option == "path" else repr(value)

    return "\n    ".join(f'"{option}": {format_value(option, value)},' for option, value in options.items() if value)


def format_arguments(arguments: Mapping[str, object]) -> str:
    """Return keyword arguments for a call within a function, wrapped into lines."""
    text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return "\n        ".join(textwrap.wrap(text, 90))


def format_dict(options: Mapping[str, object]) -> str:
    """Return a dict of plain values as Python code, with the double quotes that the templates use."""
    return repr(dict(options)).replace("'", '"')


def require_new_project(folder: Path) -> None:
    """Raise an error if `folder` has a project or the training of one, or if it cannot be written."""
    _require_new_file(folder / CONFIG)
    if (folder / "run").exists():
        raise DataError(f"{folder / 'run'} already exists, and the training would resume from it. Name a new folder.")


def _require_new_file(path: Path) -> None:
    """Raise an error if `path` exists or cannot be written."""
    require_writable(path)
    if path.exists():
        raise DataError(f"{path} already exists, and is not overwritten. Name a new folder.")


def choose_dev_items(items: Iterable[Item], origin: object) -> set[Item]:
    """Return a seeded random sample of the items as the dev set. Equal items count as one, so none is in both sets."""
    distinct = list(dict.fromkeys(items))
    if len(distinct) < 2:
        raise DataError(
            f"{origin} has {len(distinct)} of the 2 or more different entries that a training and a dev set need."
        )
    return set(random.Random(0).sample(distinct, choose_dev_size(len(distinct))))


def choose_dev_size(num_items: int) -> int:
    """Return how many of a corpus's items a dev set should have."""
    return min(math.ceil(num_items * _DEV_FRACTION), _MAX_DEV_SIZE)


def require_training_data(train: Sized, origin: object) -> None:
    """Raise `DataError` if the user's dev set has left `train` empty."""
    if not train:
        raise DataError(f"All of {origin} is in the dev set too, so nothing is left to train on. Leave out --dev.")


def choose_num_epochs(batches_per_epoch: float, wanted_steps: int, least: int) -> int:
    """Return the number of epochs that gives about `wanted_steps` updates, from `least` to 100."""
    return min(max(round(wanted_steps / max(batches_per_epoch, 1)), least), 100)


def is_unsegmented(texts: Iterable[str]) -> bool:
    """Return whether the texts are mostly in a script such as Japanese or Thai, and have no spaces between words.

    WER and BLEU would then count each sentence as one word.
    """
    counts = Counter("".join(texts))
    num_in_script = sum(count for character, count in counts.items() if is_written_without_spaces(character))
    return 2 * num_in_script > counts.total() and counts[" "] < _MIN_SPACE_SHARE * counts.total()


def encode_lines(lines: list[str]) -> bytes:
    """Return the content of a text file with these lines."""
    return "".join(f"{line}\n" for line in lines).encode()
