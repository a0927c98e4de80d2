"""Encodings of positions, and of the distances between them."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from ritorno.dims import Dim, Tensor, single_step_dim
from ritorno.dims.dim import width_of
from ritorno.dims.tensor import wrap
from ritorno.frontend.defaults import get_default_device, get_default_float_dtype, torch_dtype
from ritorno.frontend.nn.build import build_part
from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.parameter import Parameter
from ritorno.frontend.ops.binary import combine_bc
from ritorno.frontend.ops.create import convert_to_tensor, range_over_dim
from ritorno.frontend.ops.shape import unpadded_dim
from ritorno.system.errors import UserError


def sinusoidal_positional_encoding(
    *,
    spatial_dim: Dim,
    feat_dim: Dim,
    offset: Tensor | int | None = None,
    base: float = 1e4,
    dtype: str | None = None,
    device: str | None = None,
) -> Tensor:
    """Sines and then cosines of each position, with wavelengths from 2 pi up to `base` times that."""
    device = device or get_default_device()
    if spatial_dim != single_step_dim:
        positions = range_over_dim(spatial_dim, device=device)
        positions = positions if offset is None else combine_bc(positions, "+", offset)
    elif offset is None:
        raise UserError("The position encoding of a single step needs `offset`.")
    else:
        positions = convert_to_tensor(offset, device=device)
    return _sinusoids(positions, feat_dim, dtype, base=base, steps=width_of(feat_dim) // 2 - 1)


def relative_positional_encoding(
    *,
    query_spatial_dim: Dim,
    key_value_spatial_dim: Dim,
    feat_dim: Dim,
    query_offset: int = 0,
    dtype: str | None = None,
    device: str | None = None,
) -> tuple[Tensor, Dim]:
    """Sinusoids of each distance `key - query` in rising order, and the dim of the distances."""
    distances = _distances(query_spatial_dim, key_value_spatial_dim, query_offset, device or get_default_device())
    return _sinusoids(distances, feat_dim, dtype, base=1e4, steps=width_of(feat_dim) // 2), distances.dims[0]


class LearnedRelativePositionalEncoding(Module):
    """A learned vector for each distance. Those beyond `clipping` share the outermost ones."""

    def __init__(self, feat_dim: Dim, *, clipping: int = 16, dtype: str | None = None) -> None:
        self.feat_dim = feat_dim
        self.clipping = clipping
        self.clipped_spatial_dim = Dim(2 * clipping + 1, name="clipped-distance")
        self.pos_emb = Parameter([self.clipped_spatial_dim, feat_dim], dtype)

    def __call__(
        self, *, query_spatial_dim: Dim, key_value_spatial_dim: Dim, query_offset: int = 0
    ) -> tuple[Tensor, Dim]:
        distances = _distances(query_spatial_dim, key_value_spatial_dim, query_offset, self.pos_emb.device)
        rows = distances.raw_tensor.clamp(-self.clipping, self.clipping) + self.clipping
        return wrap(self.pos_emb.raw_tensor[rows], (*distances.dims, self.feat_dim)), distances.dims[0]


def build_position_encoding(spec: Any, feat_dim: Dim) -> Any:
    """What an encoder or decoder makes of its `pos_enc`: None, or something to call with `spatial_dim`."""
    if spec is None or isinstance(spec, (Mapping, type, Module)):
        return spec and build_part(spec, None, feat_dim=feat_dim)
    return functools.partial(spec, feat_dim=feat_dim)


def _distances(queries: Dim, keys: Dim, offset: int, device: str | None) -> Tensor:
    if queries == single_step_dim:
        raise UserError("Relative position encodings do not support single_step_dim yet.")
    raw = torch.arange(1 - max(width_of(queries), 1), width_of(keys), device=device) - offset
    return wrap(raw, (unpadded_dim(len(raw), "distance"),))


def _sinusoids(positions: Tensor, feat_dim: Dim, dtype: str | None, *, base: float, steps: int) -> Tensor:
    """The frequency falls from 1 to `1 / base` in `steps` steps."""
    raw, half = positions.raw_tensor, width_of(feat_dim.div_left(2))
    frequencies = torch.exp(
        torch.arange(half, dtype=torch.float32, device=raw.device) * (-math.log(base) / max(steps, 1))
    )
    angles = raw.unsqueeze(-1) * frequencies
    encoding = torch.cat([angles.sin(), angles.cos()], -1).to(torch_dtype(dtype or get_default_float_dtype()))
    return wrap(encoding, (*positions.dims, feat_dim), feat_dim)
