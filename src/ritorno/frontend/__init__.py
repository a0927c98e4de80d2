"""The `rf` namespace: `import ritorno.frontend as rf`. Its names and signatures are those of `returnn.frontend`.

Each module lists the names that it adds in its `__all__`.
"""

# ruff: noqa: F401, F403, F405
from typing import TYPE_CHECKING as _TYPE_CHECKING

import torch as _torch

from ritorno.dims import Dim, Tensor
from ritorno.dims.behavior import set_behavior_version
from ritorno.dims.dispatch import ops as _dispatch
from ritorno.frontend import audio, checkpoint, conversions, decoder, encoder, hooks, init, nested
from ritorno.frontend.backend_stubs import *
from ritorno.frontend.defaults import *
from ritorno.frontend.nn.attention import *
from ritorno.frontend.nn.build import *
from ritorno.frontend.nn.causal_conv import *
from ritorno.frontend.nn.chunked_attention import *
from ritorno.frontend.nn.containers import *
from ritorno.frontend.nn.conv import *
from ritorno.frontend.nn.linear import *
from ritorno.frontend.nn.lstm import *
from ritorno.frontend.nn.module import *
from ritorno.frontend.nn.neural_cache import *
from ritorno.frontend.nn.norm import *
from ritorno.frontend.nn.parameter import *
from ritorno.frontend.nn.parametrize import *
from ritorno.frontend.nn.position import *
from ritorno.frontend.nn.relative_attention import *
from ritorno.frontend.nn.schedule import *
from ritorno.frontend.nn.self_attention import *
from ritorno.frontend.nn.state import *
from ritorno.frontend.ops import binary as _binary
from ritorno.frontend.ops import masking as _masking
from ritorno.frontend.ops.activation import *
from ritorno.frontend.ops.attention import *
from ritorno.frontend.ops.automaton import *
from ritorno.frontend.ops.binary import *
from ritorno.frontend.ops.control_flow import *
from ritorno.frontend.ops.conv import *
from ritorno.frontend.ops.create import *
from ritorno.frontend.ops.ctc import *
from ritorno.frontend.ops.dropout import *
from ritorno.frontend.ops.gradient import *
from ritorno.frontend.ops.index import *
from ritorno.frontend.ops.join import *
from ritorno.frontend.ops.labels import *
from ritorno.frontend.ops.loss import *
from ritorno.frontend.ops.masking import *
from ritorno.frontend.ops.matmul import *
from ritorno.frontend.ops.packing import *
from ritorno.frontend.ops.pad import *
from ritorno.frontend.ops.pool import *
from ritorno.frontend.ops.random import *
from ritorno.frontend.ops.ranges import *
from ritorno.frontend.ops.reduce import *
from ritorno.frontend.ops.scatter import *
from ritorno.frontend.ops.selection import *
from ritorno.frontend.ops.shape import *
from ritorno.frontend.ops.signal import *
from ritorno.frontend.ops.sort import *
from ritorno.frontend.ops.stream_cache import *
from ritorno.frontend.ops.transducer import *
from ritorno.frontend.ops.windows import *
from ritorno.frontend.run_ctx import *
from ritorno.frontend.tensor_array import *
from ritorno.kernels.mode import is_eager as _is_eager
from ritorno.kernels.mode import is_exporting as _is_exporting
from ritorno.system.imports import describe_unsupported_name as _unsupported_name

# Importing a submodule makes it an attribute of this package. These are not part of the public interface.
_PRIVATE_MODULES = {
    "backend_stubs",
    "blocks",
    "defaults",
    "deferred_logits",
    "framewise",
    "intercept",
    "nn",
    "ops",
    "packed",
    "run_ctx",
}
__all__ = sorted({name for name in dir() if name[0] != "_"} - _PRIVATE_MODULES)

# Fill the table through which `dims` calls the frontend.
_dispatch.is_compiling = _torch.compiler.is_compiling
_dispatch.is_eager = _is_eager
_dispatch.is_exporting = _is_exporting
_dispatch.is_inference_mode = _torch.is_inference_mode_enabled
_dispatch.binary = _binary.binary
_dispatch.ceil = ceil
_dispatch.floor = floor
_dispatch.make_tensor = Tensor
_dispatch.convert_to_tensor = convert_to_tensor
_dispatch.copy_to_device = copy_to_device
_dispatch.mask_padding = _masking.mask_padding
_dispatch.num_elements_of_shape = num_elements_of_shape
_dispatch.get_lengths_device = _masking.get_lengths_device
_dispatch.make_length_mask = _masking.make_length_mask
_dispatch.move_to_device = _masking.move_to_device
_dispatch.get_run_ctx = get_run_ctx

if not _TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> None:
        raise AttributeError(_unsupported_name("rf", name, __all__))
