"""Base classes that say how an encoder is called."""

from ritorno.dims import Dim
from ritorno.frontend.nn.module import Module

__all__ = ["IEncoder", "ISeqDownsamplingEncoder", "ISeqFramewiseEncoder"]


class IEncoder(Module):
    """`encoder(source)` gives a Tensor with `out_dim`."""

    out_dim: Dim


class ISeqFramewiseEncoder(Module):
    """`encoder(source, spatial_dim=time)` gives a Tensor with `out_dim` and the same frames."""

    out_dim: Dim


class ISeqDownsamplingEncoder(Module):
    """`encoder(source, in_spatial_dim=time)` gives a Tensor with `out_dim`, and the dim of its fewer frames."""

    out_dim: Dim
    downsample_factor: float
