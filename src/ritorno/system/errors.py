"""The errors that mean "your input is wrong", as opposed to "Ritorno has a bug"."""

import difflib
import reprlib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a config, a file or a call. The message names the place, the value and the fix.

    The command line prints the message without Ritorno's own frames.
    """


class ConfigError(UserError):
    """An option is missing, unknown or has an unusable value."""


class DataError(UserError):
    """A user's file is missing or damaged, or disagrees with the config."""


class DimError(UserError, ValueError):
    """A tensor's dims do not suit the operation."""


def closest(name: str, known: Iterable[str], similarity: float) -> str | None:
    """The known name that `name` is probably a typo of: by two swapped letters, or else by difflib's measure."""
    choices = sorted(known)
    swaps = {name[:i] + name[i + 1] + name[i] + name[i + 2 :] for i in range(len(name) - 1)}
    matches = [choice for choice in choices if choice in swaps or choice.lower() == name.lower()]
    return next(iter(matches or difflib.get_close_matches(name, choices, n=1, cutoff=similarity)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that ends an error about an unknown name: the likely one, or else the choices."""
    choices = sorted(known)
    if close := closest(name, choices, 0.75):
        return f"Did you mean {close!r}?"
    more = f" and {len(choices) - 20} more" if len(choices) > 20 else ""
    return f"Choose from: {', '.join(choices[:20])}{more}." if choices else "There are none."


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def brief(value: object) -> str:
    """A repr that fits into a message, however large the value is."""
    return _brief.repr(value)


def unsupported_name(module: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is either a typo or a part of RETURNN that Ritorno lacks."""
    close = closest(name, known, 0.85)
    hint = f"Did you mean {module}.{close}?" if close else "Ritorno's docs/api.md lists what it has."
    return f"{module}.{name} is not supported by Ritorno. {hint}"


class NotCapturableError(Exception):
    """The step does something that a replay of its CUDA graph would not repeat."""
