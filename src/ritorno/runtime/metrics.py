"""`LossAccumulator` and `StepOutput`: the losses of a batch or a pass, summed without reading the device."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ritorno.dims import batch_dim
from ritorno.dims.dim import get_width
from ritorno.frontend.run_ctx import Loss, RunCtx


@dataclass
class LossAccumulator:
    """Sums losses over batches. `totals` has each loss's sum, its count, and whether to report its exponential too.

    Adding never waits for the device, but reading does. The scores of a training step become `is_final` when its update
    is read, and are on the host from then on.
    """

    totals: dict[str, tuple[Any, Any, bool]] = field(default_factory=dict)
    is_final: bool = True

    @classmethod
    def from_losses(cls, losses: Mapping[str, Loss], *, with_exp: bool) -> "LossAccumulator":
        """Collect the marked losses of one step. With `with_exp`, all but error measures report their exponential."""
        return cls(
            {
                name: (_to_float64(loss.summed), _to_float64(loss.count), with_exp and not loss.as_error)
                for name, loss in losses.items()
            }
        )

    def add(self, other: "LossAccumulator") -> None:
        for name, (summed, count, with_exp) in other.totals.items():
            if name in self.totals:
                summed, count = self.totals[name][0] + summed, self.totals[name][1] + count
            self.totals[name] = summed, count, with_exp

    def compute_nonfinite_flag(self) -> Any:
        """Return NaN if any sum is not finite, and else 0, without reading the device. Such flags can be added up."""
        return sum(summed * 0.0 for summed, _, _ in self.totals.values())

    def read_totals(self) -> dict[str, tuple[float, float, bool]]:
        """Return `totals` as Python numbers."""
        return {
            name: (float(summed), float(count), with_exp) for name, (summed, count, with_exp) in self.totals.items()
        }

    def read(self) -> dict[str, float]:
        """Return each loss's mean by name, and its exponential as `<name>:exp` where that is asked for."""
        means = {}
        for name, (summed, count, with_exp) in self.read_totals().items():
            means[name] = mean = summed / (count or 1.0)
            if with_exp:
                means[f"{name}:exp"] = math.inf if mean > math.log(sys.float_info.max) else math.exp(mean)
        return means

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.4g}" for name, value in self.read().items())


@dataclass
class StepOutput:
    """The results of one `train_step` on the device, apart from the gradients.

    `losses` has each loss's sum, its count, and whether it is a loss and not an error measure. `alignable` has a
    boolean tensor for each call of a sequence loss, which marks the targets that have an alignment. That tensor is
    flat, unless the batch has filler sequences. It then has a row for each sequence, including the fillers.
    `objectives` names the losses that are minimised, apart from regularisers.
    """

    losses: dict[str, tuple[torch.Tensor, torch.Tensor | float, bool]] = field(default_factory=dict)
    alignable: list[torch.Tensor] = field(default_factory=list)
    objectives: frozenset[str] = frozenset()

    @classmethod
    def from_run_ctx(cls, ctx: RunCtx) -> "StepOutput":
        """Collect the results of a step. This can be captured in a CUDA graph.

        Call it before the backward pass, in which recomputed blocks would add their flags again.
        """
        losses = {
            name: (loss.summed.detach(), _detach(loss.count), not loss.as_error) for name, loss in ctx.losses.items()
        }
        alignable = list(ctx.alignable)
        if alignable and batch_dim.need_masking():
            rows = get_width(batch_dim)
            alignable = [flags if len(flags) % rows else flags.reshape(rows, -1) for flags in alignable]
        minimized = frozenset(name for name, loss in ctx.losses.items() if loss.is_minimized)
        return cls(losses, alignable, minimized - ctx.regularizers)

    def clone(self) -> "StepOutput":
        """Return a copy that the next replay of a CUDA graph does not overwrite."""
        losses = {
            name: (summed.clone(), count.clone() if isinstance(count, torch.Tensor) else count, is_loss)
            for name, (summed, count, is_loss) in self.losses.items()
        }
        return StepOutput(losses, [flags.clone() for flags in self.alignable], self.objectives)

    def to_accumulator(self, *, with_exp: bool = False) -> LossAccumulator:
        """Return the losses as a `LossAccumulator`. With `with_exp`, it also reports their exponentials."""
        return LossAccumulator(
            {
                name: (_to_float64(summed), _to_float64(count), with_exp and is_loss)
                for name, (summed, count, is_loss) in self.losses.items()
            }
        )


def _detach(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _to_float64(value: Any) -> Any:
    """Widen a sum to float64. In float32, the loss of a late step would vanish in the sum of an epoch."""
    if not isinstance(value, torch.Tensor):
        return value
    return float(value.item()) if value.is_cpu else value.detach().double()
