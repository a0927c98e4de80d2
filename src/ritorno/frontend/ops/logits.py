"""What the sequence losses ask of their logits."""

from ritorno.dims import Tensor
from ritorno.system.errors import DimError


def check_classes(classes: int, targets: Tensor, blank: int) -> None:
    """Raise a DimError unless the logits have a class for the blank and for each label."""
    if not 0 <= blank < classes:
        raise DimError(f"blank_index is {blank}, but the logits have only {classes} classes. Add a class for blank.")
    if targets.sparse_dim is not None and (targets.sparse_dim.dimension or 0) > classes:
        raise DimError(f"The targets have {targets.sparse_dim!r}, but the logits have only {classes} classes.")
