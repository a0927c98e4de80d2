"""Between a padded batch and rows: its real frames, and last one frame that stands for all the padding.

So padding that was set on purpose, to 0 or -inf, keeps its effect, and other padding keeps ordinary values, of which
a logarithm is finite. Padding never has a gradient.
"""

from functools import cached_property
from typing import Any

import torch


class Packing:
    """A padded tensor begins with the axes `shape`. `places` indexes them as one, and ends with `spares` of padding."""

    def __init__(self, places: torch.Tensor, shape: torch.Size, spares: int = 1) -> None:
        self.places, self.shape, self.num_real = places, shape, len(places) - spares
        self._sources = torch.full((shape.numel(),), self.num_real, device=places.device)
        self._sources[places[: self.num_real]] = torch.arange(self.num_real, device=places.device)
        self.padding = (self._sources == self.num_real).nonzero()[:, 0]
        self._by_head: dict[tuple[int, tuple[int, ...]], Packing] = {}

    @classmethod
    def of(cls, mask: torch.Tensor) -> "Packing":
        """`mask` is true on real frames, and false somewhere."""
        flat = mask.flatten()
        return cls(torch.cat([flat.nonzero()[:, 0], (~flat).nonzero()[0]]), mask.shape)

    @cached_property
    def in_line(self) -> "Packing":
        """For the real rows alone, and a tensor that has just those."""
        return Packing(torch.arange(self.num_real, device=self.places.device), torch.Size([self.num_real]), 0)

    def by_head(self, heads: int, order: tuple[int, ...]) -> "Packing":
        """For rows by frame and head, and a padded tensor that has the two packed axes and the heads in this order."""
        if (heads, order) not in self._by_head:
            shape = torch.Size((*self.shape, heads)[axis] for axis in order)
            grid = torch.arange(shape.numel(), device=self.places.device).view(shape).movedim((0, 1, 2), order)
            self._by_head[heads, order] = Packing(grid.flatten(0, 1)[self.places].flatten(), shape, heads)
        return self._by_head[heads, order]

    def pack(self, padded: torch.Tensor, *, zeros: bool = False) -> torch.Tensor:
        return _Pack.apply(padded, self, zeros)

    def unpack(self, rows: torch.Tensor, *, zeros: bool = False) -> torch.Tensor:
        return _Unpack.apply(rows, self, zeros)


# Each is the other's gradient, and both copy whole rows. torch's own gradients would fill a tensor and then add to it.


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: torch.Tensor, packing: Packing, zeros: bool) -> torch.Tensor:
        ctx.packing = packing
        rows = padded.flatten(0, len(packing.shape) - 1).index_select(0, packing.places)
        if zeros:
            rows[packing.num_real :] = 0
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.packing.unpack(gradient, zeros=True), None, None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, packing: Packing, zeros: bool) -> torch.Tensor:
        ctx.packing = packing
        padded = rows.new_empty((*packing.shape, *rows.shape[1:]))  # no view, so that users may change it in place
        flat = torch.index_select(rows, 0, packing._sources, out=padded.flatten(0, len(packing.shape) - 1))
        if zeros:
            flat.index_fill_(0, packing.padding, 0)
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.packing.pack(gradient, zeros=True), None, None
