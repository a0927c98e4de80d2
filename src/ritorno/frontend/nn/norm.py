"""Normalisation layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ritorno.dims import Dim, Tensor, behavior
from ritorno.dims.axes import align, axis_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.nn.linear import in_output_dtype
from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.parameter import Parameter
from ritorno.frontend.ops.masking import as_dims
from ritorno.frontend.ops.reduce import moments
from ritorno.frontend.run_ctx import get_run_ctx


class _FeatureNorm(Module):
    """Neither norm is a subclass of the other, since configs choose weight decay by class."""

    def __init__(self, in_dim: Dim | Sequence[Dim], eps: float, with_bias: bool) -> None:
        self.in_dim = in_dim
        self.eps = eps
        self.scale = Parameter(as_dims(in_dim), initial=1.0)
        self.bias = Parameter(as_dims(in_dim), initial=0.0) if with_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        dims, scale = self.scale.dims, self.scale.raw_tensor
        order = x.dims if x.dims[-len(dims) :] == dims else (*x.remaining_dims(dims), *dims)
        raw = align(x.raw_tensor, x.dims, order)
        result = self._normalize(raw if raw.dtype == scale.dtype else raw.to(scale.dtype), scale)
        return x.with_raw(align(in_output_dtype(result, raw.dtype, scale.dtype), order, x.dims))

    def _normalize(self, raw: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class LayerNorm(_FeatureNorm):
    """Zero mean and unit variance over `in_dim`, then a learned scale and bias."""

    def __init__(self, in_dim: Dim | Sequence[Dim], *, eps: float = 1e-6, with_bias: bool = True) -> None:
        super().__init__(in_dim, eps, with_bias)

    def _normalize(self, raw: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(raw, scale.shape, scale, None if self.bias is None else self.bias.raw_tensor, self.eps)


class RMSNorm(_FeatureNorm):
    """Unit root mean square over `in_dim`, then a learned scale."""

    def __init__(self, in_dim: Dim | Sequence[Dim], *, eps: float = 1e-6, with_bias: bool = False) -> None:
        super().__init__(in_dim, eps, with_bias)

    def _normalize(self, raw: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        result = F.rms_norm(raw, scale.shape, scale, self.eps)
        return result if self.bias is None else result + self.bias.raw_tensor


class BatchNorm(Module):
    """Normalises each feature over all other dims: by the batch in training, and by running statistics otherwise.

    Padding is left out of the statistics unless `use_mask` is off. As in RETURNN, the running variance is the biased
    one with masking, and the unbiased one without.
    """

    def __init__(
        self,
        in_dim: Dim,
        *,
        affine: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-3,
        track_running_stats: bool = True,
        use_mask: bool | None = None,
    ) -> None:
        self.in_dim = in_dim
        self.affine = affine
        self.momentum = momentum
        self.eps = eps
        self.use_mask = use_mask
        self.running_mean = Parameter([in_dim], auxiliary=True, initial=0.0) if track_running_stats else None
        self.running_variance = Parameter([in_dim], auxiliary=True, initial=1.0) if track_running_stats else None
        self.gamma = Parameter([in_dim], initial=1.0) if affine else None
        self.beta = Parameter([in_dim], initial=0.0) if affine else None

    def __call__(self, source: Tensor) -> Tensor:
        training = get_run_ctx().is_train_flag_enabled(func=BatchNorm.__call__)
        by_batch = training or self.running_mean is None
        others = source.remaining_dims(self.in_dim)
        use_mask = behavior.switch("rf_use_mask") is not False if self.use_mask is None else self.use_mask
        if by_batch and use_mask and any(dim.need_masking() for dim in others):
            return self._over_real_frames(source, others)

        axis, raw = axis_of(source.dims, self.in_dim), source.raw_tensor
        members = self.running_mean, self.running_variance, self.gamma, self.beta
        mean, variance, gamma, beta = (None if member is None else member.raw_tensor for member in members)
        three_axes = raw.reshape(raw.shape[:axis].numel(), raw.shape[axis], raw.shape[axis + 1 :].numel())
        result = F.batch_norm(three_axes, mean, variance, gamma, beta, by_batch, self.momentum, self.eps)
        return wrap(result.view(raw.shape), source.dims, self.in_dim)

    def _over_real_frames(self, source: Tensor, others: list[Dim]) -> Tensor:
        mean, variance = moments(source, others)
        if self.running_mean is not None and self.running_variance is not None:
            with torch.no_grad():
                usable = mean.raw_tensor.isfinite()  # one overflow must not spoil the statistics for good
                for running, current in (self.running_mean, mean), (self.running_variance, variance):
                    step = (current.raw_tensor - running.raw_tensor) * self.momentum
                    running.raw_tensor.add_(torch.where(usable, step, 0))
        factor = variance.with_raw(torch.rsqrt(variance.raw_tensor + self.eps))
        if self.gamma is None or self.beta is None:
            return (source - mean) * factor
        return (source - mean) * (factor * self.gamma) + self.beta
