"""Between a padded batch and its real frames alone."""

from typing import Any

import torch


class Packing:
    """Where the real frames lie. A padded tensor begins with the axes `shape`, and `real` indexes them as one."""

    def __init__(self, real: torch.Tensor, shape: torch.Size) -> None:
        self.real, self.shape = real, shape
        sources = torch.full((shape.numel(),), -1, device=real.device)
        sources[real] = torch.arange(len(real), device=real.device)
        self.padding, self._sources = (sources < 0).nonzero()[:, 0], sources.clamp(min=0)
        self._by_head: dict[tuple[int, tuple[int, ...]], Packing] = {}

    def by_head(self, heads: int, order: tuple[int, ...]) -> "Packing":
        """For rows by frame and head, and a padded tensor that has the two packed axes and the heads in this order."""
        if (heads, order) not in self._by_head:
            shape = torch.Size((*self.shape, heads)[axis] for axis in order)
            places = torch.arange(shape.numel(), device=self.real.device).view(shape).movedim((0, 1, 2), order)
            self._by_head[heads, order] = Packing(places.flatten(0, 1)[self.real].flatten(), shape)
        return self._by_head[heads, order]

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
        return padded.flatten(0, len(packing.shape) - 1).index_select(0, packing.real)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.packing.unpack(gradient), None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frames: torch.Tensor, packing: Packing) -> torch.Tensor:
        ctx.packing = packing
        padded = frames.new_empty((*packing.shape, *frames.shape[1:]))  # no view, so that users may change it in place
        rows = padded.flatten(0, len(packing.shape) - 1)
        torch.index_select(frames, 0, packing._sources, out=rows).index_fill_(0, packing.padding, 0)
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.packing.pack(gradient), None
