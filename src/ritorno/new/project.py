"""A new folder's files, which are all made before any is written."""

import math
import random
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template

from ritorno.system.atomic import atomic_write, require_writable
from ritorno.system.errors import DataError

CONFIG = "config.py"
_HELD_OUT, _MAX_HELD_OUT = 0.05, 1000


@dataclass
class Project:
    """`values` fill the template. `summary` tells the user what was found."""

    files: dict[str, bytes] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)
    summary: str = ""

    def write(self, kind: str, folder: Path) -> None:
        template = Template(resources.files("ritorno.new").joinpath(f"{kind}.config").read_text("utf-8"))
        files = self.files | {CONFIG: template.substitute(self.values).encode()}  # last, so that it marks success
        for name in files:
            require_vacant(folder / name)
        for name, content in files.items():
            with atomic_write(folder / name) as file:
                file.write(content)


def require_vacant(path: Path) -> None:
    require_writable(path)
    if path.exists():
        raise DataError(f"{path} is there already, and is left as it is. Name a new folder.")


def held_out(count: int, origin: object) -> set[int]:
    """Which of `count` items make the dev set: the same ones each time."""
    if count < 2:
        raise DataError(f"{origin} has {count} of the 2 or more entries that a training and a dev set need.")
    return set(random.Random(0).sample(range(count), min(math.ceil(count * _HELD_OUT), _MAX_HELD_OUT)))


def num_epochs(batches_per_epoch: float, wanted_steps: int, least: int) -> int:
    """A small corpus needs many epochs to make up enough updates."""
    return min(max(round(wanted_steps / max(batches_per_epoch, 1)), least), 100)


def as_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
