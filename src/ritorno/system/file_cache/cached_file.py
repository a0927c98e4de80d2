"""The mark that a config puts on a file to have it cached."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MAX_DEPTH = 100


@dataclass(unsafe_hash=True)
class CachedFile:
    """Stands for a local copy of `filename`, wherever a path is taken."""

    filename: str | os.PathLike

    def __fspath__(self) -> str:
        """Outside a dataset's dict nothing says when the use ends, so the copy is kept until the process does."""
        from ritorno.system.file_cache.instance import lasting_instance

        return lasting_instance().get_file(self.filename)


def replace_cached_files(value: Any, fetch: Callable[[CachedFile], str], depth: int = 0) -> Any:
    """`value` with each CachedFile in its dicts, lists and tuples fetched. Parts without any are not copied."""
    if isinstance(value, CachedFile):
        return fetch(value)
    if depth > _MAX_DEPTH or not isinstance(value, dict | list | tuple):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [replace_cached_files(item, fetch, depth + 1) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return getattr(value, "_make", type(value))(new)
