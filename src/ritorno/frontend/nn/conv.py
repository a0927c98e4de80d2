"""Convolution modules."""

from collections.abc import Sequence
from typing import Any

from ritorno.dims import Dim, Tensor
from ritorno.frontend.init import Glorot
from ritorno.frontend.nn.module import Module
from ritorno.frontend.nn.parameter import Parameter
from ritorno.frontend.ops.conv import Ints, Padding, conv, per_axis
from ritorno.frontend.ops.shape import dim_match_priority_when_needed
from ritorno.system.errors import DimError


class _Conv(Module):
    """The filter is [out_dim, in_dim / groups, window axes]. `padding` is "same", "valid" or a number of frames."""

    nd: int

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim,
        filter_size: int | Dim | Sequence[int | Dim],
        *,
        padding: Padding,
        strides: Ints | None = None,
        dilation_rate: Ints | None = None,
        groups: int | None = None,
        with_bias: bool = True,
    ) -> None:
        if groups and any((dim.dimension or 0) % groups for dim in (in_dim, out_dim)):
            raise DimError(f"groups={groups} must divide both {in_dim!r} and {out_dim!r}.")
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.filter_size = [
            size if isinstance(size, Dim) else Dim(size, name=f"window{axis}")
            for axis, size in enumerate(per_axis(filter_size, self.nd))
        ]
        self.padding = padding
        self.strides = per_axis(strides or 1, self.nd)
        self.dilation_rate = dilation_rate
        self.groups = groups
        self.with_bias = with_bias
        self.filter_in_dim = dim_match_priority_when_needed(in_dim // (groups or 1), out_dim)
        self.filter = Parameter([out_dim, self.filter_in_dim, *self.filter_size], initial=Glorot())
        self.bias = Parameter([out_dim], initial=0.0) if with_bias else None

    def __call__(
        self, source: Tensor, *, in_spatial_dims: Sequence[Dim], out_spatial_dims: Sequence[Dim] | None = None
    ) -> Any:
        """Returns the output, and its spatial dims."""
        settings = "in_dim", "out_dim", "filter", "filter_size", "padding", "strides", "dilation_rate", "groups", "bias"
        options = {name: getattr(self, name) for name in settings}
        return conv(source, in_spatial_dims=in_spatial_dims, out_spatial_dims=out_spatial_dims, **options)


class Conv1d(_Conv):
    nd = 1

    def __call__(  # type: ignore[override]
        self, source: Tensor, *, in_spatial_dim: Dim, out_spatial_dim: Dim | None = None
    ) -> tuple[Tensor, Dim]:
        given = None if out_spatial_dim is None else [out_spatial_dim]
        result, (dim,) = super().__call__(source, in_spatial_dims=[in_spatial_dim], out_spatial_dims=given)
        return result, dim


class Conv2d(_Conv):
    nd = 2


class Conv3d(_Conv):
    nd = 3
