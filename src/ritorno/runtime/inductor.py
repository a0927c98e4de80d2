"""The settings that Inductor gets for a block. Importing this module imports the compiler."""

from typing import Any

import torch
from torch._inductor import list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass


def inductor_options(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Return the `options` of `torch.compile`. The user's own, or those of the user's `mode`, win over Ritorno's."""
    return {
        "fallback_random": True,  # so that compiled code draws what eager code draws, and can be compared with it
        "reorder_for_peak_memory": False,  # In torch 2.11 it may swap random ops, which then draw other numbers.
        "layout_optimization": False,  # which fixes the strides, and with them the shapes
        "post_grad_custom_post_pass": _EagerConvolutionBackward(),
        **list_mode_options(mode or "default"),
        **(options or {}),
    }


class _EagerConvolutionBackward(CustomGraphPass):
    """torch 2.13 lowers a convolution's gradient for one shape alone, so each batch would be compiled anew."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default):
            node.meta["should_fallback"] = True

    def uuid(self) -> str:
        return "ritorno-eager-convolution-backward-1"  # the key in Inductor's cache
