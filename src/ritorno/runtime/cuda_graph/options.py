"""The keys of `torch_cuda_graph`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ritorno.system.arguments import call_with_options
from ritorno.system.errors import ConfigError
from ritorno.system.log import warn_once

# RETURNN's keys, by the reason why they have no effect.
_IDLE_KEYS = {
    "the bounds follow from the batches": "batch_size_bound mask_padding_seqs packed_total_bound",
    "each shape gets one step to warm up": "warmup_steps",
    "the optimizer runs outside of the graphs": "capture_optimizer",
    "a captured step is not compiled": "activation_memory_budget aggressive_recomputation compile partitioned "
    "dump_fx_dir inductor_conservative inductor_nan_asserts",
    "a step that fails is run again without a graph, and explained": "debug_aot_eager debug_dump_buffer_names "
    "debug_eager_bound debug_nan_dump_inputs debug_nan_report debug_zero_init_buffers dump_memory_snapshot",
}


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    """docs/performance.md explains them."""

    allow_leaks: bool = False
    capture: bool = True
    dim_capacity: Mapping[str, int] | None = None
    max_graphs: int = 256
    widths_per_octave: int = 4

    @classmethod
    def read(cls, given: Mapping[str, Any] | bool) -> "GraphOptions":
        own = dict(given) if isinstance(given, Mapping) else {}
        for reason, keys in _IDLE_KEYS.items():
            if idle := [key for key in keys.split() if own.pop(key, None)]:
                warn_once(f"In torch_cuda_graph, {' and '.join(idle)} has no effect: {reason}.")
        options = call_with_options(cls, own, "torch_cuda_graph")
        for key in "max_graphs", "widths_per_octave":
            if getattr(options, key) < 1:
                raise ConfigError(f"torch_cuda_graph: {key} is {getattr(options, key)}, but must be 1 or more.")
        return options
