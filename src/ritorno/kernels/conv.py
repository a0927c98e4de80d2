"""Convolution in the memory layout that suits it."""

import torch
import torch.nn.functional as F


def depthwise_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> torch.Tensor:
    """`F.conv1d`, but an input whose channels lie innermost in memory stays so, and gives such a result.

    torch keeps that layout only in two dimensions. On the CPU it makes a depthwise convolution about 3x as fast.
    """
    if not x.is_cpu:
        return F.conv1d(x, weight, bias, stride, padding, dilation, groups)
    image = x.mT.unsqueeze(2).permute(0, 3, 1, 2)  # Only so does the new axis get the stride that torch looks for.
    return F.conv2d(image, weight.unsqueeze(3), bias, [*stride, 1], [*padding, 0], [*dilation, 1], groups).squeeze(3)
