"""Dropout with a mask for every element."""

import torch
import torch.nn.functional as F

_LEVELS = 1 << 16


def dropout(x: torch.Tensor, rate: float) -> torch.Tensor:
    """`F.dropout`. On the CPU, where drawing is most of the cost, each draw of 64 bits decides four elements.

    The rate is then rounded to a multiple of 1/65,536, and the scale fits the rounded rate.
    """
    dropped = round(rate * _LEVELS)
    if not x.is_cpu or torch.compiler.is_compiling() or not 0 < dropped < _LEVELS:
        return F.dropout(x, rate)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = bits[: x.numel()].view(x.shape) >= dropped - _LEVELS // 2
    return x * kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
