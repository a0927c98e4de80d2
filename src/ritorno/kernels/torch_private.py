"""The private torch APIs that Ritorno needs. Each has a test, which shows whether an upgrade breaks it."""

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode


def is_under_functorch() -> bool:
    """Return whether a transform of `torch.func`, such as `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def is_under_dispatch_mode() -> bool:
    """Return whether a `TorchDispatchMode` watches each op, which it cannot do within compiled code."""
    return _get_current_dispatch_mode() is not None


def is_in_backward_pass() -> bool:
    """Return whether autograd has called this code, as it does to recompute an activation checkpoint."""
    return torch._C._current_graph_task_id() != -1


def set_allocator_settings(settings: str) -> None:
    """Configure the GPU's caching allocator, in the syntax of `PYTORCH_CUDA_ALLOC_CONF`."""
    torch._C._accelerator_setAllocatorSettings(settings)


def has_cudnn_and_efficient_attention() -> bool:
    """Return whether both of these SDPA backends are enabled. `torch.compile` cannot trace the public getters."""
    return torch._C._get_cudnn_sdp_enabled() and torch._C._get_mem_efficient_sdp_enabled()


def was_changed_in_place(x: torch.Tensor) -> bool:
    """Return whether an in-place op has run on `x`, or on a view of it, since an op returned it."""
    return x._version > 0
