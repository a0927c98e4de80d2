"""From lengths to masks."""

import torch

from ritorno.kernels.mode import is_eager

_LARGE, _ELEMENTS_PER_FRAME = 2**16, 32


def length_mask(lengths: torch.Tensor, width: int) -> torch.Tensor:
    """[*lengths.shape, width], true on real frames."""
    return torch.arange(width, device=lengths.device) < lengths.unsqueeze(-1)


def filled(x: torch.Tensor, mask: torch.Tensor, value: float) -> torch.Tensor:
    """`torch.where(mask, x, value)`. On the CPU that goes element by element, so a large `x` is copied and patched."""
    is_large = is_eager() and x.numel() >= _LARGE and 1 < mask.numel() <= x.numel() // _ELEMENTS_PER_FRAME
    if not (is_large and x.is_cpu):
        return torch.where(mask, x, value)
    axes = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
    places = (~mask).nonzero(as_tuple=True)
    index = tuple(places[axis] if mask.shape[axis] == x.shape[axis] > 1 else slice(None) for axis in axes)
    result = x.permute(axes).clone(memory_format=torch.contiguous_format)
    result[index] = value
    return result.permute([axes.index(axis) for axis in range(x.ndim)])
