"""The losses of a pass, summed where they were computed."""

from collections.abc import Mapping
from typing import Any

import torch

from ritorno.frontend.run_ctx import Loss


class Scores:
    """Adding never waits for the device. Only `read` does."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Any, Any]] = {}

    def add(self, losses: Mapping[str, Loss]) -> None:
        for name, loss in losses.items():
            summed, count = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = summed + _precise(loss.summed), count + _precise(loss.count)

    def read(self) -> dict[str, float]:
        return {name: float(summed) / (float(count) or 1.0) for name, (summed, count) in self._totals.items()}


def format_scores(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())


def _precise(value: Any) -> Any:
    """In float32, a late step's loss would vanish in the sum of an epoch."""
    return value.detach().double() if isinstance(value, torch.Tensor) else value
