"""What the sequence losses ask of their logits."""

import torch

from ritorno.dims import Tensor
from ritorno.system.errors import DimError


def check_classes(classes: int, targets: Tensor, blank: int) -> None:
    if not 0 <= blank < classes:
        raise DimError(f"blank_index is {blank}, but the logits have only {classes} classes. Add a class for blank.")
    if targets.sparse_dim is not None and (targets.sparse_dim.dimension or 0) > classes:
        raise DimError(f"The targets have {targets.sparse_dim!r}, but the logits have only {classes} classes.")


def as_log_probs(logits: torch.Tensor, normalized: bool) -> torch.Tensor:
    """Over the last axis, and never in half precision, which is too coarse for a sum over frames."""
    if logits.element_size() < 4:
        logits = logits.float()
    return logits if normalized else logits.log_softmax(-1)
