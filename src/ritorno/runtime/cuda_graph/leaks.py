"""Fixed shapes have more padding, which changes the results of a model that reads it."""

import math
from collections.abc import Callable
from typing import Any

from torch import no_grad
from torch.nn.modules.batchnorm import _NormBase

import ritorno.frontend as rf
from ritorno.data.batching import Batch
from ritorno.dims import TensorDict
from ritorno.dims.context import execution_mode
from ritorno.distributed import autograd as ranks
from ritorno.runtime.metrics import LossAccumulator
from ritorno.runtime.model import ModelRunner
from ritorno.system.errors import NotCapturableError

Feeding = Callable[[Batch], TensorDict]


@no_grad()
def refuse_leaks(model: ModelRunner, step: Callable[..., Any], batch: Batch, usual: Feeding, fixed: Feeding) -> None:
    """Compares the losses. Only the norms are in training mode, since noise differs with the shape."""

    def losses(feed: Feeding) -> dict[str, float]:
        model.reseed("leaks")
        ctx = model.begin_step()
        with ranks.alone(), ctx.train_flag_ctx(True, func=rf.BatchNorm.__call__):
            try:
                return LossAccumulator.of(model.run(step, feed, batch, run_ctx=ctx).losses, with_exp=False).read()
            finally:
                restore()

    restore, modes = model.snapshot_buffers(), {module: module.training for module in model.torch_module.modules()}
    try:
        for module in modes:
            module.training &= isinstance(module, _NormBase)
        expected = losses(usual)
        with execution_mode(static_shapes=True):
            found = losses(fixed)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    for name, value in expected.items():
        if math.isfinite(value) and not math.isclose(
            value, found[name], rel_tol=0.02 if model.autocast_dtype else 1e-3
        ):
            raise NotCapturableError(
                f"with more padding, the loss {name!r} is {found[name]:.4g} and not {value:.4g}. "
                '`ritorno check` finds where it reads padding, and "allow_leaks": True accepts that'
            )
