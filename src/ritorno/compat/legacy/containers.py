"""Dicts with a twist."""

from collections.abc import Iterator, MutableMapping, Sequence
from fnmatch import fnmatch
from typing import Any


class FrozenDict(dict[Any, Any]):
    """It can be a key itself."""

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ValueError(f"Cannot set {key!r} in a FrozenDict.")

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class DictRefKeys(MutableMapping[Any, Any]):
    """Its keys count by identity, so tensors can be keys."""

    def __init__(self, items: Any = None, /, **kwargs: Any) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        self.update(items or (), **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._pairs[id(key)][1]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._pairs[id(key)] = key, value

    def __delitem__(self, key: Any) -> None:
        del self._pairs[id(key)]

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self._pairs.values())

    def __len__(self) -> int:
        return len(self._pairs)


class CollectOutputsDict(dict[str, Any]):
    """For a model's `collect_outputs`. It keeps only the keys that match a pattern, so that the rest can be freed."""

    def __init__(self, *args: Any, allowed_key_patterns: Sequence[str] | None = None, **kwargs: Any) -> None:
        self.allowed_key_patterns = allowed_key_patterns
        super().__init__(*args, **kwargs)

    def is_key_allowed(self, key: str) -> bool:
        return self.allowed_key_patterns is None or any(fnmatch(key, each) for each in self.allowed_key_patterns)

    def __setitem__(self, key: str, value: Any) -> None:
        if self.is_key_allowed(key):
            super().__setitem__(key, value)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self[key] = self.get(key, default)
        return self.get(key)

    update = MutableMapping.update
