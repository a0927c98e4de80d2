"""Small sums, and the curve that schedules are made of."""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    """The least one that is `n` or more."""
    return 1 << int(n - 1).bit_length()


def prod(ls: Iterable[Any]) -> Any:
    """Unlike `math.prod` it starts from the first item, so that one `Dim` stays itself."""
    return functools.reduce(operator.mul, list(ls) or [1])


@dataclass(eq=False)
class PiecewiseLinear:
    """Straight lines through the points `values`, and level beyond them. With `kw_name`, x comes by that keyword."""

    values: Mapping[float, float]
    _: KW_ONLY
    kw_name: str | None = None
    ignore_other_kwargs: bool = False

    def __call__(self, *args: float, **kwargs: Any) -> Any:
        given = [*args, kwargs.pop(self.kw_name)] if self.kw_name in kwargs else args
        if len(given) != 1 or (self.kw_name and args) or (kwargs and not self.ignore_other_kwargs):
            wanted = f"the keyword {self.kw_name}" if self.kw_name else "one number"
            raise TypeError(f"{self} takes {wanted} and no more, but got {[*args, *kwargs]}.")
        xs, ys = zip(*sorted(self.values.items()), strict=True)
        return np.interp(given[0], xs, ys)
