"""Between a padded batch and its real frames alone."""

from typing import Any

import torch


class Packing:
    """Where the real frames lie. `mask` is true on them, and covers the first two axes of a padded tensor."""

    def __init__(self, mask: torch.Tensor) -> None:
        flat = mask.flatten()
        self.shape = mask.shape
        self.real, self.padding = flat.nonzero()[:, 0], (~flat).nonzero()[:, 0]
        self._sources = (flat.cumsum(0) - 1).clamp(min=0)

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        return _Pack.apply(padded, self)

    def unpack(self, frames: torch.Tensor) -> torch.Tensor:
        """With zeros as padding."""
        return _Unpack.apply(frames, self)


# Each is the other's gradient, and both copy whole rows. torch's own gradients would fill a tensor and then add to it.


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: torch.Tensor, packing: Packing) -> torch.Tensor:
        ctx.packing = packing
        return padded.flatten(0, 1).index_select(0, packing.real)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.packing.unpack(gradient), None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frames: torch.Tensor, packing: Packing) -> torch.Tensor:
        ctx.packing = packing
        padded = frames.new_empty((*packing.shape, *frames.shape[1:]))  # no view, so that users may change it in place
        torch.index_select(frames, 0, packing._sources, out=padded.flatten(0, 1)).index_fill_(0, packing.padding, 0)
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.packing.pack(gradient), None
