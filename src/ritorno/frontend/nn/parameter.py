"""Parameter: a Tensor that a module owns and a checkpoint holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ritorno.dims import Dim, Tensor
from ritorno.frontend.defaults import get_default_float_dtype, get_default_int_dtype
from ritorno.frontend.init import ParamInit
from ritorno.frontend.ops.create import convert_to_tensor, zeros
from ritorno.system.errors import DimError, UserError
from ritorno.system.log import warn_once


class Parameter(Tensor):
    """Made from dims, or from a Tensor that gives dims and first values. Without `initial` it starts at zero.

    An `auxiliary` one, such as a running mean, is saved but not trained. One that is `non_critical_for_restore` may
    be missing from a checkpoint.
    """

    def __init__(
        self,
        dims_or_tensor: Sequence[Dim] | Tensor | None = None,
        dtype: str | None = None,
        *,
        dims: Sequence[Dim] | None = None,
        sparse_dim: Dim | None = None,
        trainable: bool | None = None,
        auxiliary: bool = False,
        non_critical_for_restore: bool = False,
        weight_decay: float | None = 0.0,
        initial: Any = None,
        device: str | None = None,
    ) -> None:
        if isinstance(dims_or_tensor, Tensor):
            initial = dims_or_tensor
            dims, dtype, sparse_dim = dims or initial.dims, dtype or initial.dtype, sparse_dim or initial.sparse_dim
        elif dims_or_tensor is not None:
            dims = dims_or_tensor
        if not isinstance(dims, (list, tuple)) or not all(isinstance(dim, Dim) for dim in dims):
            raise DimError(f"A Parameter takes a list of Dims, such as [Dim(80, name='mel')], not {dims!r}.")
        if len({(dim, dim.match_priority) for dim in dims}) < len(dims):
            raise DimError(f"A dim is twice in {list(dims)}. Make one of them `dim.copy(match_priority=1)`.")

        dtype = dtype or (get_default_int_dtype() if sparse_dim else get_default_float_dtype())
        self._table: dict[str, Any] = {}
        self._key = "value"
        raw = torch.nn.Parameter(zeros(dims, dtype=dtype, device=device).raw_tensor, requires_grad=False)
        super().__init__("parameter", dims, dtype, sparse_dim=sparse_dim, raw_tensor=raw)
        self.auxiliary = auxiliary
        self.non_critical_for_restore = non_critical_for_restore
        self.weight_decay = weight_decay
        self.trainable = trainable
        self.initial = initial

    @property
    def _raw(self) -> Any:
        return self._table[self._key]

    @_raw.setter
    def _raw(self, raw: Any) -> None:
        self._table[self._key] = raw

    def live_in(self, table: dict[str, Any], key: str) -> None:
        """Keep the value in `table[key]` from now on. The bridge passes a torch module's table."""
        table[key] = self._raw
        self._table, self._key = table, key

    @property
    def initial(self) -> Any:
        """A number, an array, a Tensor or an `rf.init` distribution. Setting it sets the values."""
        return self._initial

    @initial.setter
    def initial(self, initial: Any) -> None:
        self._initial = initial
        if isinstance(initial, ParamInit):
            initial = initial(dims=self.dims, dtype=self.dtype, device=self.device)
        if initial is not None:
            self.assign(initial)

    @property
    def trainable(self) -> bool | None:
        """None means: if it is a float and not auxiliary."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool | None) -> None:
        self._trainable = trainable
        if trainable and not self._raw.is_floating_point():
            raise UserError(f"A parameter of dtype {self.dtype} cannot be trainable.")
        self._raw.requires_grad = (
            (self._raw.is_floating_point() and not self.auxiliary) if trainable is None else trainable
        )

    @property
    def weight_decay(self) -> float | None:
        return self._weight_decay

    @weight_decay.setter
    def weight_decay(self, weight_decay: float | None) -> None:
        if weight_decay:
            warn_once("Parameter.weight_decay has no effect, as in RETURNN on PyTorch. Set it in `optimizer`.")
        self._weight_decay = weight_decay

    def assign(self, value: Any) -> None:
        with torch.no_grad():
            self._raw.copy_(self._aligned(value))

    def assign_add(self, value: Any) -> None:
        with torch.no_grad():
            self._raw.add_(self._aligned(value).to(self._raw.device))

    def _aligned(self, value: Any) -> torch.Tensor:
        if not isinstance(value, Tensor):
            return convert_to_tensor(value, dtype=self.dtype).raw_tensor
        return value.copy_compatible_to_dims_raw(self.dims)

    def __deepcopy__(self, memo: object = None) -> Parameter:
        """A copy draws its own first values, so that the copies of a layer differ."""
        twin = Parameter(
            self.dims,
            self.dtype,
            sparse_dim=self.sparse_dim,
            trainable=self.trainable,
            auxiliary=self.auxiliary,
            non_critical_for_restore=self.non_critical_for_restore,
            weight_decay=self.weight_decay,
            initial=self.initial,
            device=self.device,
        )
        if self.initial is None:
            twin.assign(self)
        return twin

    __copy__ = __deepcopy__
