"""Exceptions for mistakes in the user's input, and helpers that word and classify errors."""

import difflib
import reprlib
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ritorno.system.secrets import HIDDEN, is_secret_name, redact

_MAX_CHOICES = 20
# These are from the CPU allocator, CUDA, cuBLAS and C++.
_OOM_MESSAGES = "can't allocate memory", "out of memory", "_ALLOC_FAILED", "std::bad_alloc"
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_LIBRARY_PACKAGES = "ritorno", "torch", "numpy", "h5py", "rich"


class UserError(Exception):
    """A mistake in a config, a file or a call. The message names the file or option, the value and the fix.

    The command line prints the message without Ritorno's own stack frames, and exits with 1.
    """


class ConfigError(UserError):
    """An option is missing, unknown or has an unusable value."""


class DataError(UserError):
    """A user's file is missing or corrupt, or disagrees with the config."""


class DimError(UserError, ValueError):
    """A tensor's dims do not suit the operation."""


class NotCapturableError(Exception):
    """The step does something that a replay of its CUDA graph would not repeat."""


def find_closest(name: str, known: Iterable[str], similarity: float) -> str | None:
    """Return the known name that `name` is probably a typo of, or None.

    A name that differs only in case or by two swapped letters comes first. Otherwise difflib's ratio must reach
    `similarity`.
    """
    choices = sorted(known)
    swaps = {name[:i] + name[i + 1] + name[i] + name[i + 2 :] for i in range(len(name) - 1)}
    for choice in choices:
        if choice in swaps or choice.lower() == name.lower():
            return choice
    matches = difflib.get_close_matches(name, choices, n=1, cutoff=similarity)
    return matches[0] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence for an error about an unknown name. It suggests the closest name, or lists the choices."""
    choices = sorted(known)
    if not choices:
        return "There are none."
    if close := find_closest(name, choices, 0.75):
        return f"Did you mean {close!r}?"
    return f"Choose from: {format_list(choices, _MAX_CHOICES)}."


def format_list(items: Sequence[str], limit: int) -> str:
    """Return up to `limit` items for a message, and the number of the others, as in "a, b and 3 more"."""
    listed = ", ".join(items[:limit])
    return f"{listed} and {len(items) - limit:,} more" if len(items) > limit else listed


class _ShortRepr(reprlib.Repr):
    """A `Repr` that hides secrets before it shortens a value, since a truncated secret could not be recognised."""

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        shown = {key: HIDDEN if is_secret_name(key) and isinstance(value, str) else value for key, value in x.items()}
        return super().repr_dict(shown, level)

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(redact(x) if len(x) < 10_000 else x, level)

    def repr_instance(self, x: Any, level: int) -> str:
        return self.repr_dict(dict(x), level) if isinstance(x, dict) else super().repr_instance(x, level)


_short_repr = _ShortRepr()
_short_repr.maxstring = _short_repr.maxother = 80


def short_repr(value: object) -> str:
    """Return a repr that is short enough for a message, with tokens and passwords hidden."""
    return _short_repr.repr(value)


def summarize_error(error: BaseException) -> str:
    """Return the error's type and the first line of its message, cut to fit into a warning."""
    message = error.args[0] if isinstance(error, KeyError) and error.args else error  # `str` would quote a KeyError's.
    first_line = str(message).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an OOM error, on the host or on a device."""
    # torch.OutOfMemoryError is matched by its name, since this layer does not import torch.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _OOM_MESSAGES)


def is_user_file(filename: str) -> bool:
    """Return whether a stack frame's file is the user's code, and not part of Python, Ritorno or its main libraries."""
    path = Path(filename)
    is_standard = path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts
    is_entry_point = path.name == "ritorno" and path.parent.name == "bin"
    if path.name.startswith("<") or is_standard or is_entry_point:
        return False
    folders = (folder for name in _LIBRARY_PACKAGES for folder in getattr(sys.modules.get(name), "__path__", ()))
    return not any(path.is_relative_to(folder) for folder in folders)
