"""Losses, and ops that only change the gradient."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ritorno.dims import Dim, Tensor
from ritorno.dims.axes import axis_of, union
from ritorno.dims.dim import width_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.ops.activation import log, log_softmax
from ritorno.frontend.ops.index import gather
from ritorno.frontend.ops.matmul import matmul
from ritorno.frontend.ops.shape import feature_dim_of
from ritorno.kernels.gradient import scale_and_shift_gradient
from ritorno.system.errors import DimError, UserError
from ritorno.system.log import warn_once


def cross_entropy(*, estimated: Tensor, target: Tensor, axis: Dim, estimated_type: str) -> Tensor:
    """The loss of each frame. `target` holds labels or a distribution, `estimated` "logits", "log-probs" or "probs"."""
    if estimated_type not in ("logits", "log-probs", "probs"):
        raise UserError(f'estimated_type is "logits", "log-probs" or "probs", not {estimated_type!r}.')
    if estimated_type == "probs":
        estimated = log(estimated)
    elif estimated_type == "logits":
        estimated = estimated.copy_transpose([*(dim for dim in target.dims if dim != axis), axis])
        if target.sparse_dim is not None:
            logits = estimated.raw_tensor.reshape(-1, estimated.raw_tensor.shape[-1])
            raw = F.cross_entropy(logits, target.raw_tensor.flatten().long(), reduction="none")
            return wrap(raw.view(target.raw_tensor.shape), target.dims)
        estimated = log_softmax(estimated, axis=axis)
    if target.sparse_dim is not None:
        return -gather(estimated, indices=target, axis=axis)
    return -matmul(target, estimated, reduce=axis)


def ctc_loss(
    *,
    logits: Tensor,
    logits_normalized: bool = False,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int,
    max_approx: bool = False,
    use_native_op: bool | None = None,
    label_loop: bool = True,
) -> Tensor:
    """The CTC loss of each sequence, over the feature dim of `logits`. A target that cannot fit its input gives 0."""
    if max_approx or not label_loop:
        raise UserError(f"rf.ctc_loss does not support {'max_approx=True' if max_approx else 'label_loop=False'} yet.")
    if use_native_op:
        warn_once("use_native_op of rf.ctc_loss has no effect: torch's kernel is used.")
    classes = feature_dim_of(logits, "")
    if not 0 <= blank_index < width_of(classes):
        raise DimError(f"blank_index is {blank_index}, but the logits have only {classes!r}. Add a class for blank.")
    if targets.sparse_dim is not None and (targets.sparse_dim.dimension or 0) > width_of(classes):
        raise DimError(f"The targets have {targets.sparse_dim!r}, but the logits have only {classes!r}.")

    batch = union(logits.remaining_dims([input_spatial_dim, classes]), targets.remaining_dims(targets_spatial_dim))
    scores = logits.copy_compatible_to_dims_raw([*batch, input_spatial_dim, classes])
    labels = targets.copy_compatible_to_dims_raw([*batch, targets_spatial_dim]).long()
    shape = torch.Size(max(sizes) for sizes in zip(scores.shape[:-2], labels.shape[:-1], strict=True))

    def flat(raw: torch.Tensor) -> torch.Tensor:
        rest = raw.shape[len(batch) :]
        return raw.expand(shape + rest).reshape(shape.numel(), *rest)

    if scores.element_size() < 4:
        scores = scores.float()  # torch has no CTC in half precision
    if scores.shape[-2] == 0:
        scores = F.pad(scores, [0, 0, 0, 1])  # torch refuses a batch without frames
    log_probs = flat(scores if logits_normalized else scores.log_softmax(-1))
    frames, lengths = (
        flat(dim.get_size_tensor().copy_compatible_to_dims_raw(batch))
        for dim in (input_spatial_dim, targets_spatial_dim)
    )
    raw = F.ctc_loss(log_probs.transpose(0, 1), flat(labels), frames, lengths, blank_index, "none", zero_infinity=True)
    return wrap(raw.view(shape), batch)


def label_smoothed_log_prob_gradient(
    log_prob: Tensor, smoothing: float, *, axis: Dim | None = None, exclude_labels: Sequence[int] | None = None
) -> Tensor:
    """The same values, but a loss on them gets the gradient that it would have with smoothed targets."""
    if smoothing == 0:
        return log_prob
    axis = axis or feature_dim_of(log_prob, "axis")
    raw, position = log_prob.raw_tensor, axis_of(log_prob.dims, axis)
    num_smoothed = raw.shape[position] - len(exclude_labels or ())
    share: torch.Tensor | float = smoothing / (num_smoothed - 1)
    if exclude_labels:
        included = torch.ones(raw.shape[position], dtype=raw.dtype)
        included[list(exclude_labels)] = 0
        share = wrap((included * share).to(raw.device), (axis,)).copy_compatible_to_dims_raw(log_prob.dims)
    return log_prob.with_raw(scale_and_shift_gradient(raw, 1 - num_smoothed * share, -share, position))


def stop_gradient(source: Tensor) -> Tensor:
    return source.with_raw(source.raw_tensor.detach())
