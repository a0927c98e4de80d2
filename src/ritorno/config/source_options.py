"""The kinds of options that several datasets share: files, vocabularies and text post-processors."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ritorno.system.errors import ConfigError, brief
from ritorno.system.file_cache import CachedFile, cf
from ritorno.text import Vocabulary
from ritorno.text.cleaners import parse_cleaners
from ritorno.text.files import FilePath

Files = FilePath | Sequence[FilePath]
LateFile = FilePath | Callable[[], FilePath] | None
Cleaner = str | Callable[[str], str]
Cleaners = Cleaner | Sequence[Cleaner] | None
VocabularySpec = Mapping[str, Any] | Vocabulary | None


def read_cleaners(spec: Cleaners) -> list[Callable[[str], str]]:
    given = [] if not spec else [spec] if isinstance(spec, str) or callable(spec) else spec
    return [cleaner for item in given for cleaner in (parse_cleaners(item) if isinstance(item, str) else [item])]


def read_vocabulary(spec: Any) -> Vocabulary:
    return spec if isinstance(spec, Vocabulary) else Vocabulary.create_vocab(**spec)


def called(value: Any) -> Any:
    return value() if callable(value) and not isinstance(value, os.PathLike) else value


def read_paths(option: str, files: Any, *, use_cache_manager: bool = False) -> list[str]:
    """A CachedFile among them gives the path of its copy."""
    listed = files if isinstance(files, list | tuple) else [files]
    if not listed or not all(isinstance(file, FilePath) for file in listed):
        raise ConfigError(f"{option} must be a path or a list of paths, not {brief(files)}.")
    return [cf(file) if use_cache_manager and not isinstance(file, CachedFile) else os.fspath(file) for file in listed]
