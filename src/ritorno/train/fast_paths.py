"""Applies the options that change how a training's steps are computed, and not what they compute."""

from ritorno.runtime.compile import compile_blocks
from ritorno.runtime.cuda_graph.options import GraphOptions
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.recompute import recompute_blocks
from ritorno.train.options import TrainOptions


def apply_fast_paths(model: ModelRunner, options: TrainOptions) -> None:
    """Wrap the model's blocks. Call it before the strategy is made, so that FSDP goes around the other wrappers."""
    is_asked_by_graphs = options.wants_cuda_graph and GraphOptions.read(options.torch_cuda_graph or {}).compile
    if options.torch_compile is not False or is_asked_by_graphs:
        compile_blocks(model.torch_module, options.torch_compile)
        model.execution.enable_fast_paths(compiled=True)
    if options.torch_recompute_blocks:
        recompute_blocks(model.torch_module)
