"""The team that `torch_distributed` asks for."""

from ritorno.runtime.model import ModelRunner
from ritorno.system.ranks import own_rank
from ritorno.train.strategies.base import Strategy
from ritorno.train.strategies.ddp import AllReduceStrategy, DDPStrategy
from ritorno.train.strategies.options import ParallelOptions
from ritorno.train.strategies.parameter_averaging import ParameterAveragingStrategy


def make_strategy(model: ModelRunner, options: ParallelOptions) -> Strategy:
    """Call it once the weights are loaded, and before the optimizer is made."""
    if own_rank().count == 1:
        return Strategy(model)
    if options.fsdp:
        from ritorno.train.strategies.fsdp import FSDPStrategy  # which takes a second

        return FSDPStrategy(model, options)
    teams = {"grad": DDPStrategy, "grad_explicit": AllReduceStrategy, "param": ParameterAveragingStrategy}
    return teams[options.reduce_type](model, options)
