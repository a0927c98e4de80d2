"""Run a config's Python source."""

import ast
import sys
from pathlib import Path
from typing import Any

from ritorno.system.errors import ConfigError

MAX_BYTES = 64 << 20


def run_file(path: str, namespace: dict[str, Any]) -> ast.Module:
    """Returns the file's syntax tree."""
    try:
        with Path(path).open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    namespace.update({"__file__": path, "__package__": _package_of(Path(path))})
    return run_source(source, path, namespace)


def run_source(source: bytes, name: str, namespace: dict[str, Any]) -> ast.Module:
    if len(source) > MAX_BYTES or b"\0" in source:
        raise ConfigError(f"{name} is no config: a config is Python, in UTF-8, of at most {MAX_BYTES >> 20} MiB.")
    try:
        tree = ast.parse(source, name)
    except SyntaxError as error:
        line = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise ConfigError(f"{name}, line {error.lineno}: {error.msg}. A config is Python.{line}") from None
    except (RecursionError, MemoryError):
        raise ConfigError(f"{name} is nested too deeply for Python to parse.") from None
    exec(compile(tree, name, "exec", dont_inherit=True), namespace)
    return tree


def _package_of(path: Path) -> str | None:
    """A config inside a package may import from it, also relatively."""
    root = path.absolute().parent
    names: list[str] = []
    while path.suffix == ".py" and (root / "__init__.py").exists() and root != root.parent:
        root, names = root.parent, [root.name, *names]
    if names and str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return ".".join(names) or None
