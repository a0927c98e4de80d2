"""Marks on the dims that `Tensor.verify_out_shape` expects."""

from __future__ import annotations

from dataclasses import dataclass

from ritorno.dims.dim import Dim


@dataclass(frozen=True)
class MarkedDim:
    tag: Dim


class OptionalDim(MarkedDim):
    """The tensor may lack it."""


class ImplicitDim(MarkedDim):
    """It has no axis of its own."""


class ImplicitSparseDim(ImplicitDim):
    """The tensor's values are indices into it."""


class ImplicitDynSizeDim(ImplicitDim):
    """The lengths of one of the tensor's dims go by it."""
