"""Complex numbers, and their two real parts."""

import torch

from ritorno.dims import Dim, Tensor
from ritorno.dims.tensor import wrap
from ritorno.frontend.ops.shape import chosen

__all__ = ["complex_as_real", "make_complex", "real_as_complex"]


def make_complex(real: Tensor, imag: Tensor) -> Tensor:
    return real.with_raw(torch.complex(real.raw_tensor, imag.copy_compatible_to_dims_raw(real.dims)))


def real_as_complex(x: Tensor, *, pair_dim: Dim) -> Tensor:
    """`pair_dim` holds the real part and then the imaginary one."""
    others = tuple(x.remaining_dims(pair_dim))
    return wrap(torch.complex(*x.copy_compatible_to_dims_raw([pair_dim, *others])), others)


def complex_as_real(x: Tensor, *, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    out_dim = chosen(out_dim, Dim(2, name="real-imaginary"))
    return wrap(torch.view_as_real(x.raw_tensor), (*x.dims, out_dim)), out_dim
