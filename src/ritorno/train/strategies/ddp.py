"""Teams that average their gradients at each update, so that all ranks keep the same weights."""

from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from ritorno.distributed.collectives import all_gather_object, all_reduce_weighted_
from ritorno.distributed.dtensor import local
from ritorno.runtime.model import ModelRunner
from ritorno.system.errors import ConfigError
from ritorno.train.optim.updater import Updater
from ritorno.train.strategies.base import DistributedStrategy, Objective
from ritorno.train.strategies.options import ParallelOptions
from ritorno.train.strategies.rank_batches import RankBatch


class WholeStep(torch.nn.Module):
    """torch's wrappers act around a module's call. A train_step calls any parts of its model, so it is that call."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, objective: Objective) -> torch.Tensor:
        return objective()


class AllReduceStrategy(DistributedStrategy):
    """The gradients travel once they are complete. Until then each rank is on its own."""

    def combine(self, turns: Sequence[RankBatch]) -> bool:
        parameters = [each for each in self.model.torch_module.parameters() if each.requires_grad]
        self._average(self._not_yet_averaged(parameters))
        num_fed, num_all = sum(sum(turn.fed) for turn in turns), len(turns) * self.count
        if num_fed < num_all:  # The mean is over the batches that there are.
            torch._foreach_mul_([local(each.grad) for each in parameters if each.grad is not None], num_all / num_fed)
        return True

    def _not_yet_averaged(self, parameters: list[torch.nn.Parameter]) -> list[torch.nn.Parameter]:
        return parameters

    def _average(self, parameters: list[torch.nn.Parameter]) -> None:
        if not parameters:
            return
        have = all_gather_object(bytes(each.grad is not None for each in parameters))
        gradients = []
        for parameter in (each for index, each in enumerate(parameters) if any(own[index] for own in have)):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            gradients.append(parameter.grad)
        all_reduce_weighted_(gradients, 1 / self.count, on_cpu=self.options.sync_on_cpu)


class DDPStrategy(AllReduceStrategy):
    """DistributedDataParallel: the gradients travel while the backward pass goes on."""

    def __init__(self, model: ModelRunner, options: ParallelOptions) -> None:
        super().__init__(model, options)
        self._wrap()

    def end_epoch(self, updater: Updater) -> None:
        super().end_epoch(updater)
        if self._is_mid_update:  # The wrapper would go on waiting for the gradients that were dropped.
            self._wrapper._remove_autograd_hooks()
            self._wrap()

    def _wrap(self) -> None:
        model, options, self._is_mid_update = self.model, self.options, False
        # It also keeps the buckets fixed. Otherwise they change after the first step, and with them the order of
        # the sums, so that a resumed run would round differently.
        settings = {"find_unused_parameters": not options.options.get("static_graph"), **options.options}
        step = WholeStep(model.torch_module)
        if settings["find_unused_parameters"] and not options.ddp_class:
            # If all are used, torch's C++ code warns, past any filter, about a setting that the user has not made.
            step.unused = torch.nn.Parameter(torch.zeros(1, device=model.device))
        try:
            self._wrapper = (options.ddp_class or DistributedDataParallel)(step, **settings)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"torch_distributed's options: {error}") from None
        self._known = {each for each in model.torch_module.parameters() if each.requires_grad}

    @property
    def repeats_steps(self) -> bool:
        return False

    def forward(self, objective: Objective, *, ends_update: bool) -> torch.Tensor:
        self._is_mid_update = not ends_update
        if ends_update:
            return self._wrapper(objective)
        with self._wrapper.no_sync():
            return self._wrapper(objective)

    def _not_yet_averaged(self, parameters: list[torch.nn.Parameter]) -> list[torch.nn.Parameter]:
        """The wrapper knows nothing of what was frozen when it was made."""
        return [each for each in parameters if each not in self._known]
