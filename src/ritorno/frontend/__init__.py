"""The `rf` namespace: `import ritorno.frontend as rf`. Its names and signatures are those of `returnn.frontend`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

import torch as _torch

from ritorno.dims import Dim, Tensor
from ritorno.dims.behavior import set_behavior_version
from ritorno.dims.late_ops import ops as _late_ops
from ritorno.frontend import audio, decoder, encoder, init
from ritorno.frontend.defaults import (
    get_default_device,
    get_default_float_dtype,
    get_default_int_dtype,
    is_executing_eagerly,
    select_backend_torch,
    set_default_device,
    set_default_device_ctx,
)
from ritorno.frontend.nn.attention import (
    CausalSelfAttention,
    CrossAttention,
    RelPosSelfAttention,
    SelfAttention,
    SelfAttentionBase,
)
from ritorno.frontend.nn.build import build_dict, build_from_dict
from ritorno.frontend.nn.conv import Conv1d, Conv2d, Conv3d
from ritorno.frontend.nn.linear import Embedding, Linear
from ritorno.frontend.nn.module import Functional, Module, ModuleList, Sequential
from ritorno.frontend.nn.norm import BatchNorm, LayerNorm, RMSNorm
from ritorno.frontend.nn.parameter import Parameter
from ritorno.frontend.nn.position import (
    LearnedRelativePositionalEncoding,
    relative_positional_encoding,
    sinusoidal_positional_encoding,
)
from ritorno.frontend.nn.state import State
from ritorno.frontend.ops import binary as _binary
from ritorno.frontend.ops import masking as _masking
from ritorno.frontend.ops.activation import (
    abs,
    cos,
    exp,
    gating,
    gelu,
    identity,
    log,
    log_sigmoid,
    log_softmax,
    logical_not,
    relu,
    relu_square,
    rsqrt,
    safe_log,
    sigmoid,
    silu,
    sin,
    softmax,
    sqrt,
    square,
    swish,
    tanh,
)
from ritorno.frontend.ops.attention import dot_attention
from ritorno.frontend.ops.binary import (
    combine,
    combine_bc,
    compare,
    compare_bc,
    logical_and,
    logical_or,
    maximum,
    minimum,
    where,
)
from ritorno.frontend.ops.conv import conv, make_conv_out_spatial_dims, pool, pool1d, pool2d
from ritorno.frontend.ops.create import (
    cast,
    constant,
    convert_to_tensor,
    copy_to_device,
    full,
    ones,
    ones_like,
    range_over_dim,
    set_sparse_dim,
    zeros,
    zeros_like,
)
from ritorno.frontend.ops.index import gather, last_frame_position_of_dim, pack_padded, pad_packed, slice
from ritorno.frontend.ops.join import concat, cum_concat_step, pad, shift_right
from ritorno.frontend.ops.loss import cross_entropy, ctc_loss, label_smoothed_log_prob_gradient, stop_gradient
from ritorno.frontend.ops.masking import sequence_mask
from ritorno.frontend.ops.matmul import dot, matmul
from ritorno.frontend.ops.random import (
    dropout,
    dropout_broadcast_default,
    random_normal,
    random_uniform,
    set_random_seed,
)
from ritorno.frontend.ops.reduce import (
    moments,
    reduce,
    reduce_all,
    reduce_any,
    reduce_argmax,
    reduce_argmin,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
)
from ritorno.frontend.ops.shape import (
    dim_match_priority_when_needed,
    expand_dim,
    merge_dims,
    replace_dim,
    split,
    split_dims,
    squeeze,
    stack,
)
from ritorno.frontend.ops.signal import stft
from ritorno.frontend.run_ctx import RunCtx, get_run_ctx, init_forward_step_run_ctx, init_train_step_run_ctx
from ritorno.system.errors import unsupported_name as _unsupported_name

__all__ = [
    "BatchNorm", "CausalSelfAttention", "Conv1d", "Conv2d", "Conv3d", "CrossAttention", "Dim", "Embedding",
    "Functional", "LayerNorm", "LearnedRelativePositionalEncoding", "Linear", "Module", "ModuleList", "Parameter",
    "RMSNorm", "RelPosSelfAttention", "RunCtx", "SelfAttention", "SelfAttentionBase", "Sequential", "State", "Tensor",
    "abs", "audio", "build_dict", "build_from_dict", "cast", "combine", "combine_bc", "compare",
    "compare_bc", "concat", "constant", "conv", "convert_to_tensor", "copy_to_device", "cos", "cross_entropy",
    "ctc_loss", "cum_concat_step", "decoder", "dim_match_priority_when_needed", "dot", "dot_attention", "dropout",
    "dropout_broadcast_default", "encoder", "exp", "expand_dim", "full", "gather", "gating", "gelu",
    "get_default_device", "get_default_float_dtype", "get_default_int_dtype", "get_run_ctx", "identity", "init",
    "init_forward_step_run_ctx", "init_train_step_run_ctx", "is_executing_eagerly", "label_smoothed_log_prob_gradient",
    "last_frame_position_of_dim", "log", "log_sigmoid", "log_softmax", "logical_and", "logical_not", "logical_or",
    "make_conv_out_spatial_dims", "matmul", "maximum", "merge_dims", "minimum", "moments", "ones", "ones_like",
    "pack_padded", "pad", "pad_packed", "pool", "pool1d", "pool2d", "random_normal", "random_uniform", "range_over_dim",
    "reduce", "reduce_all", "reduce_any", "reduce_argmax", "reduce_argmin", "reduce_logsumexp", "reduce_max",
    "reduce_mean", "reduce_min", "reduce_sum", "relative_positional_encoding", "relu", "relu_square", "replace_dim",
    "rsqrt", "safe_log", "select_backend_torch", "sequence_mask", "set_behavior_version", "set_default_device",
    "set_default_device_ctx", "set_random_seed", "set_sparse_dim", "shift_right", "sigmoid", "silu", "sin",
    "sinusoidal_positional_encoding", "slice", "softmax", "split", "split_dims", "sqrt", "square", "squeeze", "stack",
    "stft", "stop_gradient", "swish", "tanh", "where", "zeros", "zeros_like",
]  # fmt: skip

vars(_late_ops).update(
    binary=_binary.binary,
    convert_to_tensor=convert_to_tensor,
    get_default_device=get_default_device,
    get_run_ctx=get_run_ctx,
    is_compiling=_torch.compiler.is_compiling,
    length_mask=_masking.length_mask,
    masked=_masking.masked,
    move=_masking.move,
)

if not _TYPE_CHECKING:  # a type checker should go on flagging unknown names

    def __getattr__(name: str) -> None:
        raise AttributeError(_unsupported_name("rf", name, __all__))
