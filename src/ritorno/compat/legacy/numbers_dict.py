"""A number for each data key, such as a sequence's lengths, with arithmetic key by key."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_Op = Callable[[Any, Any], Any]


def _operators(op: _Op, neutral: int) -> tuple[_Op, _Op]:
    return lambda self, other: _combined(self, other, op, neutral), lambda self, other: _combined(
        other, self, op, neutral
    )


class NumbersDict(dict[str, Any]):
    """`value`, unless it is None, stands for every key that is not listed."""

    def __init__(
        self, auto_convert: Any = None, numbers_dict: Mapping[str, Any] | None = None, broadcast_value: Any = None
    ) -> None:
        if isinstance(auto_convert, Mapping):
            numbers_dict, broadcast_value = auto_convert, getattr(auto_convert, "value", None)
        elif auto_convert is not None:
            broadcast_value = auto_convert
        super().__init__(numbers_dict or {})
        self.value = broadcast_value

    def __missing__(self, key: str) -> Any:
        if self.value is None:
            raise KeyError(key)
        return self.value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if self.has_value_for(key) else default

    def has_value_for(self, key: str) -> bool:
        return key in self or self.value is not None

    def has_values(self) -> bool:
        return bool(self.values())

    def values(self) -> list[Any]:  # type: ignore[override]
        return [number for number in (*super().values(), self.value) if number is not None]

    def max_value(self) -> Any:
        return max(self.values())

    def min_value(self) -> Any:
        return min(self.values())

    def copy(self) -> NumbersDict:
        return NumbersDict(self)

    @property
    def keys_set(self) -> set[str]:
        return set(self)

    @property
    def dict(self) -> NumbersDict:
        return self

    @staticmethod
    def constant_like(const_number: Any, numbers_dict: NumbersDict) -> NumbersDict:
        return numbers_dict.unary_op(lambda _: const_number)

    def unary_op(self, op: Callable[[Any], Any]) -> NumbersDict:
        numbers = {key: op(number) for key, number in self.items()}
        return NumbersDict(None, numbers, None if self.value is None else op(self.value))

    def any_compare(self, other: NumbersDict, cmp: _Op) -> bool:
        """Whether `cmp` holds for any of this one's numbers that `other` has a counterpart of."""
        pairs = [*((number, other.get(key)) for key, number in self.items()), (self.value, other.value)]
        return any(cmp(a, b) for a, b in pairs if a is not None and b is not None)

    @staticmethod
    def max(items: Iterable[Any]) -> NumbersDict:
        return _extreme(builtins.max, items)

    @staticmethod
    def min(items: Iterable[Any]) -> NumbersDict:
        return _extreme(builtins.min, items)

    __add__, __radd__ = _operators(operator.add, 0)
    __sub__, __rsub__ = _operators(operator.sub, 0)
    __mul__, __rmul__ = _operators(operator.mul, 1)
    __truediv__, __rtruediv__ = _operators(operator.truediv, 1)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, 1)

    def __neg__(self) -> NumbersDict:
        return self.unary_op(operator.neg)

    def __bool__(self) -> bool:
        return any(self.values())

    def __eq__(self, other: object) -> bool:
        if other is None:
            return False
        same = _combined(self, other, lambda a, b: None if a is None or b is None else a == b, None)
        return all(same[key] for key in same) and all(same.values())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        broadcast = "" if self.value is None else f", broadcast_value={self.value!r}"
        return f"NumbersDict({'numbers_dict=' if broadcast else ''}{super().__repr__()}{broadcast})"


def _combined(left: Any, right: Any, op: _Op, neutral: Any) -> NumbersDict:
    """A plain number meets each of the other side's. `neutral` stands in where only one side has a number."""
    like = NumbersDict(left if isinstance(left, Mapping) else right)
    a, b = (NumbersDict(x) if isinstance(x, Mapping) else NumbersDict.constant_like(x, like) for x in (left, right))

    def result(*pair: Any) -> Any:
        return None if all(x is None for x in pair) else op(*(neutral if x is None else x for x in pair))

    return NumbersDict(None, {key: result(a.get(key), b.get(key)) for key in {**a, **b}}, result(a.value, b.value))


def _extreme(choose: Callable[..., Any], items: Iterable[Any]) -> NumbersDict:
    def op(*pair: Any) -> Any:
        return choose(number for number in pair if number is not None)

    return NumbersDict(functools.reduce(lambda a, b: _combined(a, b, op, None), items))
