"""`++key value` on the command line."""

from collections.abc import Mapping, Sequence

from ritorno.system.errors import ConfigError


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The other words, and the text of each value by its key."""
    words, overrides, rest = [], {}, iter(argv)
    for word in rest:
        if not word.startswith("++"):
            words.append(word)
            continue
        key, equals, value = word[2:].partition("=")
        overrides[key] = value if equals else next(rest, "++")
        if overrides[key].startswith("++") or not key.isidentifier():
            raise ConfigError(f"{word} needs the form ++key value")
    return words, overrides


def job_arguments(files: Sequence[str], overrides: Mapping[str, str], *, traceback: bool) -> list[str]:
    """What starts the same job in another process."""
    return [*files, *(f"++{key}={value}" for key, value in overrides.items()), *["--traceback"] * traceback]
