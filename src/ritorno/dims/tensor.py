"""Tensor: a raw array with a Dim for each axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ritorno.dims import behavior
from ritorno.dims.axes import align, axis_of, missing_dim
from ritorno.dims.dim import Dim, batch_dim, width_of
from ritorno.dims.late_ops import ops
from ritorno.dims.shorthand import default_feature_dim, dims_from_shape, sparse_dim_from
from ritorno.system.errors import DimError, brief

_UNSET: Any = object()


def _operator(kind: str, *, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        return ops.binary(other, kind, self) if swapped else ops.binary(self, kind, other)

    return method


class Tensor:
    """`raw_tensor` is a torch tensor, a NumPy array, or None in a template. Its axes are `dims`, in that order.

    With a `sparse_dim`, the values are indices into that dim. `feature_dim` names the axis that ops take by default.
    In place of `dims`, the shorthand of `shape`, `dim` and `sparse` makes new dims: `dim=80` is [batch, time, 80].
    """

    __slots__ = ("_dtype", "_raw", "available_for_inference", "dims", "feature_dim", "name", "sparse_dim")
    __array_ufunc__ = None  # makes `numpy_scalar * tensor` come to our operators
    _raw: Any
    dims: tuple[Dim, ...]

    def __init__(
        self,
        name: str,
        dims: Sequence[Dim] | None = None,
        dtype: str | None = None,
        *,
        sparse_dim: Dim | None = None,
        feature_dim: Dim | None = None,
        feature_dim_axis: int | None = _UNSET,
        raw_tensor: Any = None,
        available_for_inference: bool = True,
        dim_tags: Sequence[Dim] | None = None,
        shape: Sequence[int | None] | None = None,
        dim: int | None = None,
        sparse: bool | None = None,
        vocab: Any = None,
        batch_dim_axis: int | None = 0,
        time_dim_axis: int | None = _UNSET,
    ) -> None:
        self.name = name
        self.available_for_inference = available_for_inference
        self.sparse_dim = sparse_dim = sparse_dim_from(name, sparse_dim, sparse, dim, vocab)
        if dims is None:
            dims = dim_tags
            if dims is None:
                if shape is None:
                    shape = [None] * (time_dim_axis is not None) + [dim] * (sparse_dim is None)
                dims = dims_from_shape(name, shape, batch_dim_axis)
                for time in (item for item in dims if item.need_masking()):  # a template for the user to fill
                    time.dyn_size_ext = Tensor(f"{name}:lengths", [batch_dim] * (batch_dim_axis is not None), "int32")
            if feature_dim is None and sparse_dim is None and feature_dim_axis is _UNSET:
                feature_dim = default_feature_dim(dims)
        self.dims = tuple(dims)
        if not all(isinstance(item, Dim) for item in self.dims):
            raise DimError(f"Tensor {name!r}: dims must be Dim objects, but they are {brief(dims)}.")
        if isinstance(feature_dim_axis, int):
            feature_dim = self.dims[feature_dim_axis]
        if feature_dim is not None and feature_dim not in self.dims:
            raise missing_dim(feature_dim, self.dims)
        self.feature_dim = feature_dim
        self._dtype = dtype or (("int32" if sparse_dim else "float32") if raw_tensor is None else None)
        self._raw = None
        self.raw_tensor = raw_tensor

    def with_raw(self, raw: Any, dims: tuple[Dim, ...] | None = None) -> Tensor:
        """The result of an op on this tensor: it keeps the sparse dim, and the feature dim if that is still there."""
        if dims is None:
            return wrap(raw, self.dims, self.feature_dim, self.sparse_dim)
        feature_dim = self.feature_dim
        return wrap(raw, dims, feature_dim if feature_dim and feature_dim in dims else None, self.sparse_dim)

    def __repr__(self) -> str:
        parts = [f"[{', '.join(dim.short_repr() for dim in self.dims)}]", self.dtype]
        if self.sparse_dim is not None:
            parts.append(f"sparse_dim={self.sparse_dim.short_repr()}")
        return f"{type(self).__name__}({', '.join(parts)})"

    # Contents

    @property
    def raw_tensor(self) -> Any:
        return self._raw

    @raw_tensor.setter
    def raw_tensor(self, raw: Any) -> None:
        if raw is None:
            self._dtype = self.dtype
        elif not hasattr(raw, "shape") or isinstance(raw, Tensor):
            raise DimError(f"raw_tensor takes a torch tensor or a NumPy array, not {brief(raw)}.")
        elif len(raw.shape) != len(self.dims) or any(
            dim.dimension not in (None, size) for dim, size in zip(self.dims, raw.shape, strict=True)
        ):
            raise DimError(f"A raw tensor of shape {list(raw.shape)} does not fit the dims {list(self.dims)}.")
        self._raw = raw

    placeholder = raw_tensor

    @property
    def dtype(self) -> str:
        """That of the raw tensor. A template has the one that it was given."""
        return (self._dtype or "float32") if self._raw is None else dtype_name(self._raw.dtype)

    @dtype.setter
    def dtype(self, dtype: str) -> None:
        self._dtype = dtype

    @property
    def device(self) -> str | None:
        return None if self._raw is None else str(getattr(self._raw, "device", "cpu"))

    # Dims

    @property
    def dims_set(self) -> set[Dim]:
        return set(self.dims)

    @property
    def dim_tags(self) -> tuple[Dim, ...]:
        return self.dims

    @property
    def batch_shape(self) -> tuple[int | None, ...]:
        return tuple(dim.dimension for dim in self.dims)

    @property
    def batch_ndim(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes without the batch axis."""
        return tuple(dim.dimension for dim in self.dims if not dim.is_batch_dim())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def batch_dim_axis(self) -> int | None:
        return self.dims.index(batch_dim) if batch_dim in self.dims else None

    @property
    def time_dim_axis(self) -> int | None:
        """That of the first dynamic dim other than the batch."""
        return next((axis for axis, dim in enumerate(self.dims) if dim.is_dynamic() and dim != batch_dim), None)

    @property
    def feature_dim_axis(self) -> int | None:
        return None if self.feature_dim is None else self.dims.index(self.feature_dim)

    @feature_dim_axis.setter
    def feature_dim_axis(self, axis: int | None) -> None:
        self.feature_dim = None if axis is None else self.dims[axis]

    @property
    def feature_dim_or_sparse_dim(self) -> Dim | None:
        return self.sparse_dim or self.feature_dim

    @property
    def dim(self) -> int | None:
        features = self.feature_dim_or_sparse_dim
        return None if features is None else features.dimension

    @property
    def sparse(self) -> bool:
        return self.sparse_dim is not None

    @property
    def vocab(self) -> Any:
        return self.sparse_dim and self.sparse_dim.vocab

    def get_axis_from_description(self, axis: Dim) -> int:
        return axis_of(self.dims, axis)

    def get_time_dim_tag(self) -> Dim:
        if self.time_dim_axis is None:
            raise DimError(f"{self!r} has no time dim.")
        return self.dims[self.time_dim_axis]

    def get_sequence_lengths(self) -> Any:
        return self.get_time_dim_tag().get_size_tensor().raw_tensor

    def remaining_dims(self, remove: Dim | Sequence[Dim] | None = None) -> list[Dim]:
        dims = list(self.dims)
        for dim in [remove] if isinstance(remove, Dim) else remove or ():
            if dim not in dims:
                raise missing_dim(dim, self.dims)
            dims.remove(dim)
        return dims

    # Copies. They share the raw tensor's memory.

    def copy(self, name: str | None = None) -> Tensor:
        result = self.with_raw(self._raw)
        result.name, result._dtype = name or self.name, self._dtype
        result.available_for_inference = self.available_for_inference
        return result

    def copy_template(self, name: str | None = None, *, dtype: str | None = None) -> Tensor:
        result = self.copy(name)
        result._raw, result._dtype = None, dtype or self.dtype
        return result

    def copy_template_new_dim_tags(self, new_dim_tags: Sequence[Dim], name: str | None = None) -> Tensor:
        return Tensor(name or self.name, new_dim_tags, self.dtype, sparse_dim=self.sparse_dim)

    def copy_transpose(self, perm: Sequence[Dim | int]) -> Tensor:
        dims = tuple(self.dims[item] if isinstance(item, int) else item for item in perm)
        if len(dims) > len(self.dims):
            raise DimError(f"Cannot transpose {self!r} to {list(dims)}.")
        result = self.copy()
        result.dims, result._raw = dims, None if self._raw is None else align(self._raw, self.dims, dims)
        return result

    def copy_compatible_to_dims_raw(self, dims: Sequence[Dim], *, unbroadcast: bool = False) -> Any:
        """The raw tensor with the axes `dims`. Those that it lacks have size 1, or with `unbroadcast` their own."""
        raw = align(self._raw, self.dims, dims)
        return raw.expand([-1 if dim in self.dims else width_of(dim) for dim in dims]) if unbroadcast else raw

    def copy_masked(self, mask_value: float, *, dims: Sequence[Dim] | None = None) -> Tensor:
        """A copy with `mask_value` on the padding of `dims`, or of all dims."""
        return ops.masked(self, mask_value, self.dims if dims is None else dims)

    # The run context

    def mark_as_loss(self, name: str, **options: Any) -> None:
        """See `RunCtx.mark_as_loss`."""
        ops.get_run_ctx().mark_as_loss(self, name, **options)

    def mark_as_output(self, name: str, *, shape: Sequence[Dim] | None = None) -> None:
        ops.get_run_ctx().mark_as_output(self, name, dims=shape)

    def mark_as_default_output(self, *, shape: Sequence[Dim] | None = None) -> None:
        self.mark_as_output("output", shape=shape)

    # Operators

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", swapped=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", swapped=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __eq__(self, other: object) -> Any:
        return ops.binary(self, "equal", other) if self._is_comparable(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return ops.binary(self, "not_equal", other) if self._is_comparable(other) else NotImplemented

    def _is_comparable(self, other: object) -> bool:
        return self._raw is not None and (isinstance(other, (Tensor, int, float)) or hasattr(other, "dtype"))

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Tensor:
        return self.with_raw(-self._raw)

    def __abs__(self) -> Tensor:
        return self.with_raw(abs(self._raw))

    def __invert__(self) -> Tensor:
        return self.with_raw(self._raw == 0)

    def __bool__(self) -> bool:
        if behavior.is_on("tensor_has_no_truth_value"):
            raise TypeError(f"{self!r} has no truth value. Use `is not None`, or look at its raw_tensor.")
        return True


def wrap(raw: Any, dims: tuple[Dim, ...], feature_dim: Dim | None = None, sparse_dim: Dim | None = None) -> Tensor:
    """A Tensor with no checks, for the results of ops."""
    tensor = object.__new__(Tensor)
    tensor._raw = raw
    tensor.dims = dims
    tensor.feature_dim = feature_dim
    tensor.sparse_dim = sparse_dim
    tensor.name = "result"
    tensor._dtype = None
    tensor.available_for_inference = True
    return tensor


def dtype_name(dtype: Any) -> str:
    """The name that a torch or NumPy dtype has in Tensors and configs."""
    return "string" if getattr(dtype, "kind", "") in ("U", "S", "O") else str(dtype).removeprefix("torch.")
