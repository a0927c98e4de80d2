"""Run config files, and apply the command line's `++key value` pairs."""

import ast
import contextlib
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ritorno.config.table import OPTIONS, takes
from ritorno.config.values import Config, truth_of
from ritorno.system.errors import ConfigError, brief

MAX_BYTES = 64 << 20
MODULE_NAME = "__returnn_config__"  # the name that RETURNN gives, which configs test and pickles refer to


def new_config() -> Config:
    """An empty config whose names are those of a module, so that its classes can be pickled."""
    config = Config()
    module = sys.modules[MODULE_NAME] = types.ModuleType(MODULE_NAME)
    config.typed_dict = vars(module)
    return config


def load_config(config: Config, paths: Sequence[str], overrides: Mapping[str, str]) -> list[ast.Module]:
    """Run the files in turn in one namespace, and return their syntax trees.

    The overrides are set before, so that `config.value(...)` in a file sees them, and again after, so that they win.
    """
    _override(config, overrides, like={})
    before, trees = dict(config.typed_dict), []
    for path in paths:
        trees.append(_parse(Path(path)))
        config.files.append(path)
        config.update({"config": config, "__file__": path, "__package__": _package_of(Path(path))})
        exec(compile(trees[-1], path, "exec", dont_inherit=True), config.typed_dict)
    assigned = {key: value for key, value in config.typed_dict.items() if value is not before.get(key)}
    _override(config, overrides, like=assigned)
    return trees


def _parse(path: Path) -> ast.Module:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(source) > MAX_BYTES or b"\0" in source:
        raise ConfigError(f"{path} is no config: a config is Python, in UTF-8, of at most {MAX_BYTES >> 20} MiB.")
    try:
        return ast.parse(source, str(path))
    except SyntaxError as error:
        line = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}. A config is Python.{line}") from None
    except (RecursionError, MemoryError):
        raise ConfigError(f"{path} is nested too deeply for Python to parse.") from None


def _package_of(path: Path) -> str | None:
    """A config inside a package may import from it, also relatively."""
    root = path.absolute().parent
    names: list[str] = []
    while path.suffix == ".py" and (root / "__init__.py").exists() and root != root.parent:
        root, names = root.parent, [root.name, *names]
    if names and str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return ".".join(names) or None


def _override(config: Config, overrides: Mapping[str, str], *, like: Mapping[str, Any]) -> None:
    """`like` holds the values that the files have given."""
    for key, text in overrides.items():
        text = text[1:] if text.startswith("+-") else text  # Sisyphus guards a minus sign so
        config.set(key, _value_of(key, text, like.get(key)))
        config.command_line[key] = text


def _value_of(key: str, text: str, present: Any) -> Any:
    """A Python literal if the text is one, unless a name or a path is wanted. It is never run as code."""
    value: Any = text
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text)
    if takes(key, bool) or isinstance(present, bool):
        value = truth_of(value)
    if key in OPTIONS:
        return text if takes(key, str) and not takes(key, int) and isinstance(value, (int, float)) else value
    if isinstance(value, str) and isinstance(present, (int, float, list, tuple, dict)):
        raise ConfigError(f"++{key} is {text!r}, but the config has {brief(present)} there. Give a value of that kind.")
    return text if isinstance(present, str) else value
