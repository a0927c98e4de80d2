"""A team whose ranks learn on their own, and average their weights now and then."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch.utils import _pytree as pytree

from ritorno.checkpoint.format import Checkpoint
from ritorno.distributed.collectives import all_gather_object, all_reduce_weighted_, broadcast, broadcast_tensors_
from ritorno.system.ranks import own_rank
from ritorno.train.optim.updater import Updater
from ritorno.train.strategies.base import DistributedStrategy
from ritorno.train.strategies.rank_batches import RankBatch

T = TypeVar("T")

_UPDATES_PER_MEETING = 10  # Meeting is waiting for the slowest rank, and not meeting delays a stop.


class ParameterAveragingStrategy(DistributedStrategy):
    """Each rank counts in a mean by the batches that it has had."""

    has_own_weights = True

    @property
    def meets(self) -> bool:
        return self._mixes or self.tally.updates % _UPDATES_PER_MEETING == 0

    def combine(self, turns: Sequence[RankBatch]) -> bool:
        return any(turn.is_own for turn in turns)

    def hear(self, finding: T) -> list[T]:
        return [finding]

    def updated(self, updater: Updater) -> None:
        super().updated(updater)
        if self._mixes:
            self._mix(list(self.model.torch_module.parameters()), self.tally.unmixed)
            if self.options.sync_optimizer_state:
                self._mix_optimizer(updater, self.tally.unmixed)
            self.tally.unmixed = [0] * self.count

    @property
    def _mixes(self) -> bool:
        return self.tally.updates % self.options.param_sync_step == 0

    def _unify(self, updater: Updater) -> None:
        batches, unmixed = self.tally.batches, self.tally.unmixed
        if not self.options.is_on("sync_at_epoch_end"):
            batches = unmixed = [1] + [0] * (self.count - 1)
        self._mix(list(self.model.torch_module.parameters()), unmixed)
        self._mix(list(self.model.torch_module.buffers()), batches)
        self._mix_optimizer(updater, batches)

    def _mix(self, tensors: list[torch.Tensor], weights: list[int]) -> None:
        """A mean of counts would be no count, and one of frozen weights would only round them."""
        if any(weights):
            tensors = [each for each in tensors if each.requires_grad or not isinstance(each, torch.nn.Parameter)]
            share, on_cpu = weights[own_rank().index] / sum(weights), self.options.sync_on_cpu
            all_reduce_weighted_([each for each in tensors if each.is_floating_point()], share, on_cpu=on_cpu)
            broadcast_tensors_(
                _leader(weights), [each for each in tensors if not each.is_floating_point()], on_cpu=on_cpu
            )

    def _mix_optimizer(self, updater: Updater, weights: list[int]) -> None:
        """What has no mean comes from the rank with the most batches."""
        state, leader = updater.state(), _leader(weights)
        named, layout = pytree.tree_flatten_with_path(state)
        tensors = {pytree.keystr(path): leaf for path, leaf in named if isinstance(leaf, torch.Tensor)}
        if len(set(all_gather_object(str(layout)))) > 1:  # Some rank has not yet had a gradient for each parameter.
            state = broadcast(pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, state), leader)
        else:
            counts = [tensors.pop(name) for name in list(tensors) if name.endswith("['step']")]
            broadcast_tensors_(leader, counts, on_cpu=self.options.sync_on_cpu)
            self._mix(list(tensors.values()), weights)
            plain = broadcast([None if isinstance(leaf, torch.Tensor) else leaf for _, leaf in named], leader)
            leaves = (own if theirs is None else theirs for (_, own), theirs in zip(named, plain, strict=True))
            state = pytree.tree_unflatten(leaves, layout)
        updater.load_state(Checkpoint(Path(f"rank {leader}"), state))


def _leader(weights: list[int]) -> int:
    return weights.index(max(weights)) if weights else 0
