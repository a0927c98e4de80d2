"""Shapes that broadcast."""

from collections.abc import Sequence

import torch

from ritorno.kernels.mode import is_eager


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    """torch's function, for shapes of one rank. That imports sympy on first use, which takes most of a second."""
    if is_eager():
        sizes = [set(sizes) - {1} or {1} for sizes in zip(*shapes, strict=True)]
        if all(len(size) == 1 for size in sizes):
            return torch.Size([size.pop() for size in sizes])
    return torch.broadcast_shapes(*shapes)
