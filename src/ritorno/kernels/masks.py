"""From lengths to masks."""

import torch


def length_mask(lengths: torch.Tensor, width: int) -> torch.Tensor:
    """[*lengths.shape, width], true on real frames."""
    return torch.arange(width, device=lengths.device) < lengths.unsqueeze(-1)
