"""Distributions for a parameter's first values: `parameter.initial = rf.init.Glorot()`."""

import math
from collections.abc import Sequence

import torch

from ritorno.dims import Dim, Tensor
from ritorno.frontend.ops.create import zeros
from ritorno.frontend.ops.masking import shape_of
from ritorno.system.errors import UserError, did_you_mean

__all__ = ["Glorot", "He", "HeNormal", "HeUniform", "Normal", "ParamInit", "VarianceScaling"]

_TRUNCATED_STDDEV = 0.8796256610342398  # of a standard normal distribution that is cut at -2 and 2


class ParamInit:
    """A subclass returns the values for a parameter with the given dims."""

    def __call__(self, dims: Sequence[Dim], dtype: str, *, device: str | None = None) -> Tensor:
        raise NotImplementedError


class Normal(ParamInit):
    """With `truncated`, values beyond two standard deviations are drawn again."""

    def __init__(self, stddev: float, *, truncated: bool = True) -> None:
        if stddev <= 0:
            raise UserError(f"stddev must be above 0, not {stddev}.")
        self.stddev = stddev
        self.truncated = truncated

    def __call__(self, dims: Sequence[Dim], dtype: str, *, device: str | None = None) -> Tensor:
        values = zeros(dims, dtype=dtype, device=device)
        if self.truncated:
            torch.nn.init.trunc_normal_(values.raw_tensor, 0, self.stddev, -2 * self.stddev, 2 * self.stddev)
        else:
            values.raw_tensor.normal_(0, self.stddev)
        return values


class VarianceScaling(ParamInit):
    """Variance `scale / fan`. A matrix is taken as [in, out], and a filter as [out, in, window axes]."""

    scale = 1.0
    mode = "fan_in"
    distribution = "truncated_normal"

    def __init__(self, scale: float | None = None, mode: str | None = None, distribution: str | None = None) -> None:
        self.scale = self.scale if scale is None else scale
        self.mode = mode or self.mode
        self.distribution = distribution or self.distribution
        if self.scale <= 0:
            raise UserError(f"scale must be above 0, not {self.scale}.")
        for value, choices in (
            (self.mode, ["fan_in", "fan_out", "fan_avg"]),
            (self.distribution, ["uniform", "normal", "truncated_normal", "untruncated_normal"]),
        ):
            if value not in choices:
                raise UserError(f"{type(self).__name__} does not know {value!r}. {did_you_mean(value, choices)}")

    def __call__(self, dims: Sequence[Dim], dtype: str, *, device: str | None = None) -> Tensor:
        shape = shape_of(dims) or [1]
        if len(shape) <= 2:
            fan_in, fan_out = shape[0], shape[-1]
        else:
            fan_out, fan_in = (size * math.prod(shape[2:]) for size in shape[:2])
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[self.mode]
        stddev = math.sqrt(self.scale / max(fan, 1))
        if self.distribution == "uniform":
            values = zeros(dims, dtype=dtype, device=device)
            values.raw_tensor.uniform_(-math.sqrt(3) * stddev, math.sqrt(3) * stddev)
            return values
        truncated = self.distribution != "untruncated_normal"
        return Normal(stddev / _TRUNCATED_STDDEV if truncated else stddev, truncated=truncated)(
            dims, dtype, device=device
        )


class Glorot(VarianceScaling):
    mode = "fan_avg"
    distribution = "uniform"


class He(VarianceScaling):
    scale = 2.0


class HeUniform(He):
    distribution = "uniform"


HeNormal = He
