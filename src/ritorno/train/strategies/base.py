"""How the ranks of a training come to one model. `Strategy` itself is a single process."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeVar

import torch

from ritorno.data.batching import Batch
from ritorno.distributed import autograd as ranks
from ritorno.distributed.collectives import all_gather_object, broadcast_tensors_
from ritorno.runtime.metrics import LossAccumulator
from ritorno.runtime.model import ModelRunner
from ritorno.system.log import log, warn_once
from ritorno.system.ranks import own_rank
from ritorno.train.optim.updater import Updater
from ritorno.train.strategies.options import ParallelOptions
from ritorno.train.strategies.rank_batches import RankBatch, training_turns

T = TypeVar("T")
Objective = Callable[[], torch.Tensor]


@dataclass
class Tally:
    """What the ranks have done in this epoch. A resume file stores it. The lists count batches by rank."""

    updates: int = 0
    batches: list[int] = field(default_factory=list)
    unmixed: list[int] = field(default_factory=list)
    """Those since the weights were last averaged."""


class Strategy:
    """A step is `forward` and a backward pass. An update is some steps, `combine`, the optimizer, and `updated`."""

    runs_alone = True
    """Whether a rank can run the model without the others."""
    has_own_weights = False
    """Whether weights and optimizer differ from rank to rank within an epoch."""

    def __init__(self, model: ModelRunner) -> None:
        self.model, self.tally = model, Tally()

    @property
    def repeats_steps(self) -> bool:
        """Whether a rank may run a step again, in parts, while the others do not."""
        return True

    @property
    def meets(self) -> bool:
        """Whether the ranks pool their scores and decide on saving after the update that was just made."""
        return True

    def begin_epoch(self, tally: Mapping[str, Any]) -> None:
        """`tally` is that of the part of the epoch that was trained before, if any."""
        self.tally = Tally(**tally) if len(tally.get("batches", ())) == own_rank().count else Tally()

    def own_part(self, state: dict[str, Any]) -> dict[str, Any]:
        """What differs from rank to rank, of a resume file's content."""
        if self.has_own_weights:
            return state
        shared = {name for name, _ in self.model.torch_module.named_parameters(remove_duplicate=False)}
        return {
            "model": {name: state["model"][name] for name in state["model"].keys() - shared},
            "place": state["place"],
        }

    def turns(self, batches: Iterator[Batch]) -> Iterator[RankBatch]:
        return map(RankBatch, batches)

    def forward(self, objective: Objective, *, ends_update: bool) -> torch.Tensor:
        return objective()

    def combine(self, turns: Sequence[RankBatch]) -> bool:
        """Make the update's gradient. False means that this rank has nothing to learn from."""
        return True

    def hear(self, finding: T) -> list[T]:
        """What each rank with the same gradient has found."""
        return [finding]

    def pool(self, scores: list[LossAccumulator]) -> list[LossAccumulator]:
        return scores

    def updated(self, updater: Updater) -> None:
        pass

    def end_epoch(self, updater: Updater) -> None:
        """Afterwards all ranks have the state that is saved."""

    def scoring(self) -> AbstractContextManager[None]:
        """A context within which each rank runs the model on its own."""
        return ranks.alone()


class DistributedStrategy(Strategy):
    """What all teams of several processes share."""

    def __init__(self, model: ModelRunner, options: ParallelOptions) -> None:
        super().__init__(model)
        self.options, self.count = options, own_rank().count
        state = [*model.torch_module.parameters(), *model.torch_module.buffers()]
        broadcast_tensors_(0, state, on_cpu=options.sync_on_cpu)

    @property
    def repeats_steps(self) -> bool:
        return not ranks.were_used()

    def turns(self, batches: Iterator[Batch]) -> Iterator[RankBatch]:
        tally = self.tally
        for turn in training_turns(batches, self._progress):
            if not tally.batches:
                tally.batches, tally.unmixed = [0] * self.count, [0] * self.count
                _warn_if_alike(turn)
            for index, is_fed in enumerate(turn.fed):
                tally.batches[index] += is_fed
                tally.unmixed[index] += is_fed
            yield turn

    def hear(self, finding: T) -> list[T]:
        return all_gather_object(finding)

    def pool(self, scores: list[LossAccumulator]) -> list[LossAccumulator]:
        return [
            LossAccumulator(state)
            for states in all_gather_object([each.state() for each in scores])
            for state in states
        ]

    def updated(self, updater: Updater) -> None:
        self.tally.updates += 1

    def end_epoch(self, updater: Updater) -> None:
        log.info("Epoch %d train: the ranks had %s batches.", self.model.epoch, ", ".join(map(str, self.tally.batches)))
        self._unify(updater)

    def _unify(self, updater: Updater) -> None:
        broadcast_tensors_(0, list(self.model.torch_module.buffers()), on_cpu=self.options.sync_on_cpu)

    def _progress(self, of_ranks: list[float]) -> float:
        is_mean = len(set(of_ranks)) > 1 and not self.options.shard_data and self.options.is_on("sync_complete_frac")
        return fmean(of_ranks) if is_mean else of_ranks[0]


def _warn_if_alike(turn: RankBatch) -> None:
    content = zlib.crc32(b"".join(array.tobytes() for array in turn.batch.arrays.values()))
    if len(set(all_gather_object((content, *turn.batch.tags.tolist())))) == 1 and all(turn.fed):
        warn_once(
            "All ranks begin with the same batch, so they may only repeat each other's work. Give the training data "
            'a random seq_ordering and no seed of its own, or set torch_distributed = {"shard_data": True}.'
        )
