"""The geometry of a line chart: scales, ticks and paths, in percent of its width and height."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

Point = tuple[float, float]

_LARGEST = 1e30  # A run that diverges may report more, and that is a gap as NaN is.
_LOG_FROM = 8  # times the lowest value, a highest one would flatten all the rest
_MAX_DOTS = 40


@dataclass(frozen=True)
class Curve:
    """`detail` is drawn faintly behind `points`. The point whose x is `marked` gets a ring."""

    label: str
    points: Sequence[Point]
    run: int
    colour: int
    dashes: int = 0
    detail: Sequence[Point] = ()
    marked: float | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    curves: Sequence[Curve]
    last_x: int
    from_zero: bool = False

    @cached_property
    def _values(self) -> list[float]:
        """What must be in view. A training's first scores lie far from the others, and may be cut off."""
        share = 0.05 if self.last_x > _MAX_DOTS and not self.from_zero else 0
        shown = (
            own for curve in self.curves for own in [*curve.points[int(len(curve.points) * share) :], *self.dots(curve)]
        )
        values = [y for _, y in shown if _is_drawn(y)]
        detail = sorted(y for curve in self.curves for _, y in curve.detail if _is_drawn(y))
        return values + detail[: math.ceil(len(detail) * 0.92) if values else None] + [0.0] * self.from_zero or [0.0]

    @cached_property
    def is_log(self) -> bool:
        return 1 / _LARGEST < min(self._values) < max(self._values) / _LOG_FROM

    @cached_property
    def _range(self) -> tuple[float, float]:
        low, high = self._warped(min(self._values)), self._warped(max(self._values))
        is_level = high - low < 1e-6 * abs(high) + 1 / _LARGEST
        margin = 0.06 * ((abs(high) or 10) if is_level else high - low)
        return low - margin * (low != 0), high + margin

    @property
    def x_ticks(self) -> list[float]:
        return [tick for tick in _round_numbers(0, self.last_x, 8) if math.isclose(tick, round(tick))]

    @property
    def y_ticks(self) -> list[float]:
        low, high = self._range
        if not self.is_log:
            return _round_numbers(low, high, 6)
        powers = range(math.floor(low), math.ceil(high), math.ceil((high - low) / 6))
        firsts = (1, 2, 5) if high - low < 2 else (1, 3) if high - low < 3 else (1,)
        ticks = [first * 10.0**power for power in powers for first in firsts]
        return [tick for tick in ticks if low <= math.log10(tick) <= high]

    def x(self, value: float) -> float:
        return round(100 * value / self.last_x, 2)

    def y(self, value: float) -> float:
        low, high = self._range
        return round(min(max(100 * (high - self._warped(value)) / (high - low), -999), 999), 2)

    def path(self, points: Sequence[Point]) -> str:
        """It breaks at a value that is not finite. A last stroke of no length makes a lone point show."""
        parts = (part for is_drawn, part in groupby(points, key=lambda point: _is_drawn(point[1])) if is_drawn)
        return "".join("M" + " ".join(f"{self.x(x):g},{self.y(y):g}" for x, y in part) + "h0" for part in parts)

    def dots(self, curve: Curve) -> list[Point]:
        """The marked point, and all others if they are few."""
        are_few = self.last_x <= _MAX_DOTS and all(x == round(x) for x, _ in curve.points)
        return [(x, y) for x, y in curve.points if _is_drawn(y) and (are_few or x == curve.marked)]

    def gaps(self, curve: Curve) -> list[float]:
        return [x for x, y in curve.points if not _is_drawn(y)]

    def _warped(self, value: float) -> float:
        return math.log10(max(value, 1 / _LARGEST)) if self.is_log else value


def _is_drawn(value: float) -> bool:
    return abs(value) < _LARGEST


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(first * power for first in (1, 2, 5, 10, 20) if (high - low) / (first * power) <= most)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
