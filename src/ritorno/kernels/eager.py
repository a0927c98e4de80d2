"""Whether a short cut may look at values and strides."""

import torch


def is_eager() -> bool:
    """False while the compiler, an export or `torch.func` records the code."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
