"""Tensors that hold their real frames alone, behind unchanged dims, so that nothing is computed on padding.

A projection packs its input where that pays. Ops that treat each frame on its own go on with the frames. Whoever else
reads the raw tensor gets a padded one, with one frame's values all over its padding.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch

from ritorno.dims import Dim, Tensor
from ritorno.dims.backends import dtype_name
from ritorno.dims.dim import bound
from ritorno.dims.tensor import wrap
from ritorno.kernels.mode import is_eager
from ritorno.kernels.packing import Packing

# Estimates for the CPU: what the calls for packing cost, and what the copy of one element does, in multiplications.
FIXED_COST, COST_OF_A_COPY = 1_000_000, 3


class Layout(NamedTuple):
    """`frames` stands for the batch and time dims together."""

    packing: Packing
    frames: Dim


class Packed(Tensor):
    """Its first dims, `outer`, are packed. Once the raw tensor has been read, it is a Tensor like any other."""

    # `rows` is the raw tensor of the frames. Ops may use it while `_is_packed`.
    __slots__ = ("_is_packed", "_padded", "_zeros", "layout", "rows")

    def __init__(self, frames: Tensor, outer: tuple[Dim, ...], layout: Layout, *, zeros: bool = False) -> None:
        self.rows, self.layout, self._zeros, self._is_packed = frames._raw, layout, zeros, True
        self.dims, self.feature_dim, self.sparse_dim = outer + frames.dims[1:], frames.feature_dim, frames.sparse_dim
        self.name, self._dtype, self.available_for_inference = "result", None, True

    @property
    def _raw(self) -> Any:
        if self._is_packed:
            with torch.inference_mode(False), torch.enable_grad():  # A first look must not cut later uses off.
                self._padded, self._is_packed = self.layout.packing.unpack(self.rows, zeros=self._zeros), False
        return self._padded

    @_raw.setter
    def _raw(self, raw: Any) -> None:
        self._padded, self._is_packed, self.rows = raw, False, None

    @property
    def outer(self) -> tuple[Dim, ...]:
        return self.dims[: len(self.layout.packing.shape)]

    @property
    def inner(self) -> tuple[Dim, ...]:
        return self.dims[len(self.layout.packing.shape) :]

    def frames(self) -> Tensor:
        """As a plain Tensor, with one axis for the packed ones."""
        return wrap(self.rows, (self.layout.frames, *self.inner), self.feature_dim, self.sparse_dim)

    def holding(self, frames: Tensor) -> Tensor:
        """The result of an op on `frames()`."""
        if frames.dims[0] is not self.layout.frames:
            frames = frames.copy_transpose([self.layout.frames, *frames.remaining_dims(self.layout.frames)])
        return Packed(frames, self.outer, self.layout, zeros=self._zeros)

    def zeroed(self) -> Tensor:
        """It has zeros as padding once it is unpacked, and so has whatever is computed from it before."""
        return Packed(self.frames(), self.outer, self.layout, zeros=True)

    def along(self, dim: Dim) -> Tensor:
        """The real frames one after another, without a copy. Users pack to be rid of all that padding holds."""
        layout = Layout(self.layout.packing.in_line, Dim(self.layout.packing.num_real, name="frames"))
        return Packed(self.with_raw(self.real_rows(), (layout.frames, *self.inner)), (dim,), layout)

    def real_rows(self) -> torch.Tensor:
        return self.rows.split(self.layout.packing.num_real)[0]

    def frames_of(self, other: Any) -> Any:
        """`other` as an op on `frames()` needs it. None if it goes by only one of the packed dims."""
        if not isinstance(other, Tensor):
            return other if isinstance(other, int | float) else None
        if isinstance(other, Packed) and other._is_packed and other.layout is self.layout:
            return other.frames() if other.outer == self.outer else None
        if other.device != self.device or not isinstance(other._raw, torch.Tensor):
            return None
        rank = len(outer := self.outer)
        if other.dims[:rank] == outer and other._raw.shape[:rank] == self.layout.packing.shape:
            return _pack(other, self.layout).frames() if _are_static(other.dims[rank:]) else None
        return other if _are_static(other.dims) and not any(dim in outer for dim in other.dims) else None

    def is_current(self) -> bool:
        """Users may have changed the lengths since."""
        return len(self.outer) == 2 and _layout(self.dims, self.layout.packing.shape) is self.layout

    # What needs no padded tensor

    @property
    def dtype(self) -> str:
        return dtype_name(self.rows.dtype) if self._is_packed else super().dtype

    @dtype.setter
    def dtype(self, dtype: str) -> None:
        self._dtype = dtype

    @property
    def device(self) -> str | None:
        return str(self.rows.device) if self._is_packed else super().device

    def get_dim(self, axis: int) -> Any:
        if not self._is_packed:
            return super().get_dim(axis)
        return (*self.layout.packing.shape, *self.rows.shape[1:])[axis]

    def __repr__(self) -> str:
        return super().__repr__().replace("Packed", "Tensor", 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._raw, self.dims, self.feature_dim, self.sparse_dim)


def _operator(name: str) -> Callable[[Packed, Any], Tensor]:
    plain = getattr(Tensor, name)

    def method(self: Packed, other: Any) -> Tensor:
        own, others = self.dims, getattr(other, "dims", ())
        keeps_order = others == own or (len(others) < len(own) and all(dim in own for dim in others))
        theirs = self.frames_of(other) if keeps_order and is_packed(self) else None
        return plain(self, other) if theirs is None else self.holding(plain(self.frames(), theirs))

    return method


for _name in (f"__{side}{kind}__" for side in ("", "r") for kind in ("add", "sub", "mul", "truediv", "pow")):
    setattr(Packed, _name, _operator(_name))


def is_packed(x: Tensor, *axes: Dim) -> TypeGuard[Packed]:
    """Whether an op along `axes` can work on the frames of `x`."""
    if not (isinstance(x, Packed) and x._is_packed):
        return False
    return all(axis.is_static() and axis in x.inner for axis in axes) and _runs_once()


def packed_for_projection(x: Tensor, inputs: int, outputs: int) -> Tensor:
    """`x`, packed if that costs less than to multiply its padding with a matrix of that size."""
    if x._is_packed or len(x.dims) < 3 or x._raw.numel() * outputs < FIXED_COST:
        return x
    if (layout := _usable_layout(x)) is None:
        return x
    spared, kept = len(layout.packing.padding), layout.packing.num_real
    pays = spared * inputs * outputs >= FIXED_COST + COST_OF_A_COPY * kept * (inputs + outputs)
    return _pack(x, layout) if pays else x


def packed(x: Tensor) -> Tensor:
    """`x`, packed if its first two dims are a batch and a time with padding."""
    layout = _usable_layout(x) if not x._is_packed and len(x.dims) >= 2 else None
    return x if layout is None else _pack(x, layout)


def by_head(x: Tensor, dims: Sequence[Dim]) -> torch.Tensor:
    """`x.copy_compatible_to_dims_raw(dims)`. Packed heads go straight to attention's layout, with zeros as padding."""
    if not (is_packed(x) and (order := _order_of_heads(x, dims))):
        return x.copy_compatible_to_dims_raw(dims)
    return x.layout.packing.by_head(x.rows.shape[1], order).unpack(x.rows.flatten(0, 1), zeros=True)


def packed_like(query: Tensor, heads: Tensor) -> Tensor:
    """The way back: attention's result `heads`, packed if its query was."""
    if not (is_packed(query) and (order := _order_of_heads(query, (*heads.dims[:-1], query.dims[-1])))):
        return heads
    rows = query.layout.packing.by_head(query.rows.shape[1], order).pack(heads.raw_tensor)
    frames = rows.unflatten(0, query.rows.shape[:2])
    return query.holding(heads.with_raw(frames, (query.layout.frames, query.dims[2], heads.dims[-1])))


def _order_of_heads(x: Packed, dims: Sequence[Dim]) -> tuple[int, ...] | None:
    fits = len(dims) == len(x.dims) == len(set(x.dims)) == 4 and dims[3] == x.dims[3] and set(dims) == set(x.dims)
    return tuple(map(x.dims.index, dims[:3])) if fits and len(x.outer) == 2 else None


def _pack(x: Tensor, layout: Layout) -> Packed:
    rank = len(layout.packing.shape)
    return Packed(x.with_raw(layout.packing.pack(x._raw), (layout.frames, *x.dims[rank:])), x.dims[:rank], layout)


def _usable_layout(x: Tensor) -> Layout | None:
    raw = x._raw
    if not (_runs_once() and type(raw) is torch.Tensor and raw.is_cpu and _are_static(x.dims[2:])):
        return None
    return _layout(x.dims, raw.shape[:2])


def _layout(dims: tuple[Dim, ...], shape: torch.Size) -> Layout | None:
    place = int(dims[1].need_masking())
    time, batch = dims[place], dims[1 - place]
    if not time.need_masking() or batch.need_masking():
        return None
    sizes, extent = bound(time)
    if sizes.dims != (batch,) or not shape.numel() or extent.fills(shape[place]):
        return None

    def make() -> Layout | None:
        mask = extent.mask(shape[place], torch.device("cpu"))
        if len(mask) != shape[1 - place] or not mask[:, -1].any():  # Frames beyond all lengths are there on purpose.
            return None
        packing = Packing.of(mask if place else mask.t())
        return Layout(packing, Dim(len(packing.places), name="frames"))

    return extent.cached(("layout", place, shape), make)


def _runs_once() -> bool:
    """A checkpointed block runs again in backward, and must then take the same path, whatever was unpacked since."""
    return is_eager() and torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def _are_static(dims: tuple[Dim, ...]) -> bool:
    return all(dim.dimension is not None for dim in dims)
