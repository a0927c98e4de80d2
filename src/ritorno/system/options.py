"""An option is a field of a frozen dataclass: its name, type, default and meaning stand there and nowhere else."""

import dataclasses
from collections.abc import Callable
from os import PathLike
from typing import Any


def option(meaning: str, default: Any = dataclasses.MISSING, *, at_least: int | None = None) -> Any:
    """Without a default, the option is required."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "at_least": at_least})


Function = Callable[..., Any]


File = str | PathLike[str]
