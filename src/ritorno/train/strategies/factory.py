"""The team that `torch_distributed` asks for."""

from ritorno.runtime.model import Model
from ritorno.system.ranks import own_rank
from ritorno.train.strategies.base import Team
from ritorno.train.strategies.ddp import AfterBackward, DuringBackward
from ritorno.train.strategies.options import ParallelOptions
from ritorno.train.strategies.parameter_averaging import Averaging


def form_team(model: Model, options: ParallelOptions) -> Team:
    """Call it once the weights are loaded, and before the optimizer is made."""
    if own_rank().count == 1:
        return Team(model)
    if options.fsdp:
        from ritorno.train.strategies.fsdp import Sharding  # which takes a second

        return Sharding(model, options)
    teams = {"grad": DuringBackward, "grad_explicit": AfterBackward, "param": Averaging}
    return teams[options.reduce_type](model, options)
