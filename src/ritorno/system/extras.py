"""Packages that only some configs need."""

import importlib
from types import ModuleType

from ritorno.system.errors import ConfigError


def import_extra(module: str, user: str, *, extra: str | None = None) -> ModuleType:
    """`user` is the option or class that needs it, and `extra` the extra of Ritorno's that brings it, if any."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        wanted = f"'ritorno[{extra}]'" if extra else package
        raise ConfigError(f"{user} needs {package} ({error}). Run: pip install {wanted}") from None
