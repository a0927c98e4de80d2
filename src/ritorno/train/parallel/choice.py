"""The team that `torch_distributed` asks for."""

from ritorno.system.ranks import own_rank
from ritorno.train.model import Model
from ritorno.train.parallel.averaging import Averaging
from ritorno.train.parallel.gradients import AfterBackward, DuringBackward
from ritorno.train.parallel.options import ParallelOptions
from ritorno.train.parallel.team import Team


def form_team(model: Model, options: ParallelOptions) -> Team:
    """Call it once the weights are loaded, and before the optimizer is made."""
    if own_rank().count == 1:
        return Team(model)
    if options.fsdp:
        from ritorno.train.parallel.sharding import Sharding  # which takes a second

        return Sharding(model, options)
    teams = {"grad": DuringBackward, "grad_explicit": AfterBackward, "param": Averaging}
    return teams[options.reduce_type](model, options)
