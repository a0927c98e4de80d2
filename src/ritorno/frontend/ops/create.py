"""New tensors, and changes of dtype and device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ritorno.dims import Dim, Tensor
from ritorno.dims.dim import width_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.defaults import get_default_device, get_default_float_dtype, get_default_int_dtype, torch_dtype
from ritorno.frontend.ops.masking import move, shape_of
from ritorno.system.errors import UserError, brief


def convert_to_tensor(
    value: Any,
    *,
    dims: Sequence[Dim] | None = None,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    shape: Sequence[Dim] | None = None,
    device: str | None = None,
    name: str | None = None,
) -> Tensor:
    """A Tensor from a number, a list, or a NumPy or torch array. Without `dims`, each axis gets a new static dim."""
    if isinstance(value, Tensor):
        value = copy_to_device(value, device) if device else value
        return cast(value, dtype) if dtype else value
    if isinstance(value, torch.Tensor):
        raw = move(value if dtype is None else value.to(torch_dtype(dtype)), device)
    elif isinstance(value, (np.ndarray, list, tuple)):
        raw = torch.tensor(np.asarray(value), dtype=torch_dtype(dtype) if dtype else None)
        raw = move(raw, device or get_default_device())
    else:
        raw = torch.full((), value, dtype=torch_dtype(dtype or _dtype_of(value)), device=device or get_default_device())
    dims = shape if dims is None else dims
    if dims is None:
        dims = [Dim(size, name=f"{name or 'raw'}:{axis}") for axis, size in enumerate(raw.shape)]
    return Tensor(name or "raw", dims, sparse_dim=sparse_dim, feature_dim=feature_dim, raw_tensor=raw)


def full(
    *,
    dims: Sequence[Dim],
    fill_value: Any,
    dtype: str | None = None,
    device: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
) -> Tensor:
    raw_dtype, device = torch_dtype(dtype or _dtype_of(fill_value)), device or get_default_device()
    if isinstance(fill_value, Tensor):
        if fill_value.dims:
            raise UserError(f"fill_value must be a scalar, not {fill_value!r}. Use rf.expand_dim to repeat a Tensor.")
        raw = move(fill_value.raw_tensor, device).to(raw_dtype).expand(shape_of(dims)).clone()
    else:
        raw = torch.full(shape_of(dims), fill_value, dtype=raw_dtype, device=device)
    return wrap(raw, tuple(dims), feature_dim, sparse_dim)


def constant(fill_value: Any, *, dims: Sequence[Dim], **options: Any) -> Tensor:
    """Takes the options of `full`, as do `zeros` and `ones`."""
    return full(dims=dims, fill_value=fill_value, **options)


def zeros(dims: Sequence[Dim], *, dtype: str | None = None, **options: Any) -> Tensor:
    return full(dims=dims, fill_value=0, dtype=dtype or get_default_float_dtype(), **options)


def ones(dims: Sequence[Dim], *, dtype: str | None = None, **options: Any) -> Tensor:
    return full(dims=dims, fill_value=1, dtype=dtype or get_default_float_dtype(), **options)


def zeros_like(other: Tensor) -> Tensor:
    return other.with_raw(torch.zeros_like(other.raw_tensor))


def ones_like(other: Tensor) -> Tensor:
    return other.with_raw(torch.ones_like(other.raw_tensor))


def range_over_dim(dim: Dim, *, dtype: str | None = None, device: str | None = None) -> Tensor:
    """0, 1, 2, ... along `dim`."""
    sizes = dim.dyn_size_ext
    raw_dtype = torch_dtype(dtype or (get_default_int_dtype() if sizes is None else sizes.dtype))
    raw = torch.arange(width_of(dim), dtype=raw_dtype, device=device or get_default_device())
    return wrap(raw, (dim,), None, None if raw_dtype.is_floating_point else dim)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    raw = tensor.raw_tensor.to(torch_dtype(dtype))
    if raw is tensor.raw_tensor:
        return tensor
    return wrap(raw, tensor.dims, tensor.feature_dim, tensor.sparse_dim if "int" in dtype else None)


def copy_to_device(x: Tensor, device: str | None = None) -> Tensor:
    raw = move(x.raw_tensor, device or get_default_device())
    return x if raw is x.raw_tensor else x.with_raw(raw)


def set_sparse_dim(source: Tensor, sparse_dim: Dim) -> Tensor:
    return wrap(source.raw_tensor, source.dims, None, sparse_dim)


def _dtype_of(value: Any) -> str:
    if isinstance(value, (Tensor, np.generic)):
        return str(value.dtype)
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, (int, float)):
        return get_default_int_dtype() if isinstance(value, int) else get_default_float_dtype()
    raise UserError(f"Cannot make a Tensor from {brief(value)}. Pass a number, a list or an array.")
