"""The losses of a batch or a pass, summed where they were computed."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ritorno.frontend.run_ctx import Loss


@dataclass
class LossAccumulator:
    """`totals` has each score's sum, its count, and whether its exponential is scored too.

    Adding never waits for the device. Only reading does.
    """

    totals: dict[str, tuple[Any, Any, bool]] = field(default_factory=dict)

    @classmethod
    def of(cls, losses: Mapping[str, Loss], *, with_exp: bool) -> "LossAccumulator":
        return cls(
            {
                name: (_precise(loss.summed), _precise(loss.count), with_exp and not loss.as_error)
                for name, loss in losses.items()
            }
        )

    def add(self, other: "LossAccumulator") -> None:
        for name, (summed, count, with_exp) in other.totals.items():
            own = self.totals.get(name, (0.0, 0.0))
            self.totals[name] = own[0] + summed, own[1] + count, with_exp

    def are_finite(self) -> bool:
        return all(math.isfinite(summed) for summed, _, _ in self.totals.values())

    def state(self) -> dict[str, tuple[float, float, bool]]:
        return {
            name: (float(summed), float(count), with_exp) for name, (summed, count, with_exp) in self.totals.items()
        }

    def read(self) -> dict[str, float]:
        means = {}
        for name, (summed, count, with_exp) in self.state().items():
            means[name] = mean = summed / (count or 1.0)
            if with_exp:
                means[f"{name}:exp"] = math.inf if mean > math.log(sys.float_info.max) else math.exp(mean)
        return means

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.4g}" for name, value in self.read().items())


def _precise(value: Any) -> Any:
    """In float32, a late step's loss would vanish in the sum of an epoch."""
    if not isinstance(value, torch.Tensor):
        return value
    return float(value.item()) if value.is_cpu else value.detach().double()
