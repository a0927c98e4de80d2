"""Targets that have no alignment with their input. Their loss is 0, and the trainer counts and reports them."""

import math

import torch

from ritorno.frontend.run_ctx import get_run_ctx
from ritorno.kernels.mode import is_eager
from ritorno.system.log import warn_once

_MAX_CALLS = 256  # A script may compute losses for ever in one run context, which nothing reads.


def count_targets(fits: torch.Tensor, kind: str) -> None:
    """Leave one flag for each sequence on the run context: whether its target has an alignment."""
    flags = get_run_ctx().alignable
    if len(flags) < _MAX_CALLS:
        flags.append(fits)
    if is_eager() and fits.is_cpu and not fits.all():
        warn_once(f"A {kind} target is too long for its input, so its loss is 0. Subsample less, or use fewer labels.")


def counted_loss(log_likelihood: torch.Tensor, kind: str) -> torch.Tensor:
    """Return the negative log-likelihood, but 0 for what is impossible. NaN is a fault of another kind, and stays."""
    fits = log_likelihood != -math.inf
    count_targets(fits, kind)
    return torch.where(fits, -log_likelihood, 0)
