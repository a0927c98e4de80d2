"""`RunCtx`: the stage, step number and train flag of the running step, and the losses and outputs that it marks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ritorno.dims import Dim, Tensor, TensorDict, batch_dim
from ritorno.dims.axes import match_axes
from ritorno.dims.context import current_context
from ritorno.frontend.ops.control_flow import to_bool
from ritorno.frontend.ops.create import cast, convert_to_tensor
from ritorno.frontend.ops.masking import get_lengths_device
from ritorno.frontend.ops.ranges import num_elements_of_shape
from ritorno.frontend.ops.reduce import reduce_sum
from ritorno.frontend.ops.shape import make_unpadded_dim, resolve_out_dim
from ritorno.system.errors import DimError, UserError, did_you_mean

__all__ = ["Loss", "RunCtx", "get_run_ctx", "get_run_ctx_step", "init_forward_step_run_ctx", "init_train_step_run_ctx"]


@dataclass
class Loss:
    """A loss that a step has marked. `RunCtx.mark_as_loss` explains the fields.

    The reported score is `summed / count`, with both added up over the epoch.
    """

    loss: Tensor
    name: str
    scale: Any = 1.0
    as_error: bool = False
    use_normalized_loss: bool = False
    use_flatten_frames: bool = True
    custom_inv_norm_factor: Tensor | torch.Tensor | float | None = None

    def __post_init__(self) -> None:
        is_half_precision = self.loss.raw_tensor.element_size() < 4
        self.summed: torch.Tensor = _sum_all(cast(self.loss, "float32") if is_half_precision else self.loss)
        custom = self.custom_inv_norm_factor
        self.count: torch.Tensor | float = _count_real_elements(self.loss) if custom is None else _sum_all(custom)

    @property
    def is_minimized(self) -> bool:
        """False for an error measure, and for a loss whose scale is the number 0."""
        scale = self._get_raw_scale()
        return not self.as_error and (isinstance(scale, torch.Tensor) or scale != 0)

    def get_objective(self) -> torch.Tensor | None:
        """Return this loss's term of the training objective, or None if it is only reported."""
        if not self.is_minimized:
            return None
        scale = self._get_raw_scale()
        value = self._compute_mean() if self.use_normalized_loss else self.summed
        return value if not isinstance(scale, torch.Tensor) and scale == 1 else value * scale

    def get_summed_loss(self) -> Tensor:
        """Return the sum of the loss over its real frames."""
        return convert_to_tensor(self.summed)

    def get_mean_loss(self) -> Tensor:
        """Return the summed loss divided by `get_inv_norm_factor()`."""
        return convert_to_tensor(self._compute_mean())

    def get_inv_norm_factor(self) -> Tensor | float:
        """Return the number of real frames, or the sum of `custom_inv_norm_factor`."""
        return convert_to_tensor(self.count) if isinstance(self.count, torch.Tensor) else self.count

    def get_scaled_reduced_loss(self) -> Tensor:
        """Return `scale` times the summed loss, or with `use_normalized_loss` times the mean loss."""
        return (self.get_mean_loss() if self.use_normalized_loss else self.get_summed_loss()) * self.scale

    def _get_raw_scale(self) -> Any:
        return self.scale.raw_tensor if isinstance(self.scale, Tensor) else self.scale

    def _compute_mean(self) -> torch.Tensor:
        return self.summed / (self.count + (self.count == 0))  # A batch of empty sequences gives 0, not NaN.


class RunCtx:
    """The context of one step, which `rf.get_run_ctx()` returns. It collects the step's `losses` and `outputs`.

    `stage` is "init", "train_step" or "forward_step". Evaluation on a dev set is a "train_step" with `train_flag` off.
    """

    def __init__(
        self,
        *,
        stage: str,
        train_flag: bool = False,
        step: int = 0,
        epoch: int = 1,
        expected_outputs: TensorDict | None = None,
    ) -> None:
        self.stage = stage
        self.train_flag = to_bool(train_flag)
        self.step = step
        self.epoch = epoch
        self.expected_outputs = expected_outputs
        self.losses: dict[str, Loss] = {}
        self.regularizers: set[str] = set()  # These are the names of losses that do not depend on the data.
        self.outputs = TensorDict()
        self.alignable: list[torch.Tensor] = []  # For each sequence loss, a mask of the targets that can be aligned.
        self._train_flags: dict[Callable[..., Any], bool] = {}

    def get_step_tensor(self) -> Tensor:
        """Return the global step number as a scalar Tensor."""
        return convert_to_tensor(self.step)

    def get_epoch_tensor(self) -> Tensor:
        """Return the epoch as a scalar Tensor."""
        return convert_to_tensor(self.epoch)

    def is_train_flag_enabled(self, *, func: Callable[..., Any] | None) -> bool:
        """Return the train flag for `func`, such as `rf.dropout`. `train_flag_ctx` can override it."""
        return self._train_flags.get(func, self.train_flag) if self._train_flags and func else self.train_flag

    @contextmanager
    def train_flag_ctx(
        self, train_flag: bool, *, func: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    ) -> Iterator[None]:
        """Override the train flag within the block, in general or only for the functions in `func`."""
        previous = self.train_flag, self._train_flags
        train_flag = to_bool(train_flag)
        if func is None:
            self.train_flag = train_flag
        else:
            self._train_flags = self._train_flags | dict.fromkeys([func] if callable(func) else func, train_flag)
        try:
            yield
        finally:
            self.train_flag, self._train_flags = previous

    def mark_as_loss(
        self,
        loss: Tensor | torch.Tensor,
        name: str,
        *,
        dims: Sequence[Dim] | None = None,
        scale: Any = 1.0,
        as_error: bool = False,
        use_normalized_loss: bool = False,
        use_flatten_frames: bool = True,
        custom_inv_norm_factor: Tensor | torch.Tensor | float | None = None,
    ) -> None:
        """Add `scale` times the sum of `loss` over its real frames to the training objective.

        The reported score divides that sum by the number of frames, or by the sum of `custom_inv_norm_factor`. With
        `use_normalized_loss`, the objective is divided too. With `as_error`, the loss is only reported. `dims` are
        those of a raw tensor. `use_flatten_frames` changes no result.

        Raises `UserError` outside `train_step`, or if the step already has a loss of that name.
        """
        self._check_mark("mark_as_loss", "train_step", name, self.losses)
        tensor = convert_to_tensor(loss, dims=dims)
        if not tensor.raw_tensor.is_floating_point():
            tensor = tensor.with_raw(tensor.raw_tensor.float())
        options = scale, as_error, use_normalized_loss, use_flatten_frames, custom_inv_norm_factor
        self.losses[name] = Loss(tensor, name, *options)

    def total_loss(self) -> Tensor:
        """Return the training objective, the sum of the scaled losses. Raise `UserError` if there is none."""
        terms = [loss.get_objective() for loss in self.losses.values()]
        parts = [term for term in terms if term is not None]
        if not parts:
            raise UserError(
                'train_step marked no loss to minimise. Call loss.mark_as_loss("name"), without as_error or scale=0.'
            )
        return convert_to_tensor(sum(parts[1:], parts[0]))

    def mark_as_output(self, tensor: Tensor | torch.Tensor, name: str, *, dims: Sequence[Dim] | None = None) -> None:
        """Pass `tensor` to the forward callback, with its axes in the order of `dims` or of `model_outputs`.

        Without either, the order is batch, time, feature. Raises `UserError` outside `forward_step`, or if the output
        does not match `model_outputs`.
        """
        self._check_mark("mark_as_output", "forward_step", name, self.outputs.data)
        expected = None
        if self.expected_outputs is not None:
            if name not in self.expected_outputs:
                raise UserError(f"model_outputs has no {name!r}. {did_you_mean(name, self.expected_outputs.data)}")
            expected = self.expected_outputs[name]
            if dims is not None and tuple(dims) != expected.dims:
                raise DimError(
                    f"The output {name!r} has the dims {list(dims)}, but model_outputs declares {expected!r}."
                )
            dims = expected.dims
        if not isinstance(tensor, Tensor):
            tensor = _wrap_raw_output(name, tensor, dims, None if expected is None else expected.sparse_dim)
            dims = tensor.dims
        if dims is None:
            dims = _get_default_order(name, tensor)
        match_axes(dims, tensor.dims)  # This raises if the tensor lacks a declared dim.
        if expected is not None and expected.dtype != tensor.dtype:
            raise UserError(f"The output {name!r} is {tensor.dtype}, but model_outputs declares {expected.dtype}.")
        self.outputs.data[name] = tensor.copy_transpose(dims).copy(name)

    def mark_as_default_output(self, tensor: Tensor | torch.Tensor, *, shape: Sequence[Dim] | None = None) -> None:
        """Mark `tensor` as the output named "output"."""
        self.mark_as_output(tensor, "output", dims=shape)

    def check_outputs_complete(self) -> None:
        """Raise `UserError` if the step has not marked every output that `model_outputs` declares."""
        if self.expected_outputs is None:
            return
        missing = [name for name in self.expected_outputs.data if name not in self.outputs]
        if missing:
            raise UserError(f"model_outputs declares {missing}, but forward_step did not mark that as an output.")

    def _check_mark(self, method: str, stage: str, name: str, marked: dict[str, Any]) -> None:
        if self.stage != stage:
            raise UserError(f"{method} belongs in {stage}, but was called during {self.stage}.")
        if name in marked:
            raise UserError(f"{method} got the name {name!r} twice in one step. Use a different name for each.")


def _count_real_elements(x: Tensor) -> Any:
    """Return the number of elements that are not padding. It is computed on the device of the lengths."""
    if not any(dim.need_masking() for dim in x.dims):
        return x.raw_tensor.numel()
    return _sum_all(num_elements_of_shape(x.dims, source=x, device=get_lengths_device()))


def _sum_all(value: Tensor | torch.Tensor | float) -> Any:
    if isinstance(value, Tensor):
        return reduce_sum(value, axis=value.dims).raw_tensor
    return value.sum() if isinstance(value, torch.Tensor) else value


def _wrap_raw_output(name: str, raw: torch.Tensor, dims: Sequence[Dim] | None, sparse_dim: Dim | None) -> Tensor:
    """Wrap a raw output as a Tensor. A dynamic dim without declared lengths is taken to have no padding."""
    if dims is None:
        dims = [batch_dim, *(Dim(size) for size in raw.shape[1:])][: raw.ndim]
    tensor = convert_to_tensor(raw, dims=dims, sparse_dim=sparse_dim)
    for dim, width in zip(dims, raw.shape, strict=True):
        if dim.dyn_size is None and dim.dyn_size_ext is not None and dim.dyn_size_ext.dims:
            raise DimError(f"The output {name!r} needs the lengths of {dim!r}. Assign its dyn_size_ext.raw_tensor.")
        resolve_out_dim(dim, make_unpadded_dim(width, name))
    return tensor


def _get_default_order(name: str, tensor: Tensor) -> list[Dim]:
    """Return the dims in the order batch, time, feature. Raise `DimError` if that is ambiguous."""

    def get_rank(dim: Dim) -> int:
        if dim.is_batch_dim():
            return 0
        if dim.need_masking():
            return 1
        return 2 if dim.is_dynamic() else 3

    if len({get_rank(dim) for dim in tensor.dims}) < len(tensor.dims):
        raise DimError(f"The axis order of the output {name!r}, {tensor!r}, is ambiguous. Pass it as `dims`.")
    return sorted(tensor.dims, key=get_rank)


def get_run_ctx() -> RunCtx:
    """Return the `RunCtx` of the running step. Outside a step, its stage is "init"."""
    context = current_context()
    if context.run_ctx is None:
        context.run_ctx = RunCtx(stage="init")
    return context.run_ctx


def get_run_ctx_step() -> Tensor:
    """Return the global step number as a scalar Tensor."""
    return get_run_ctx().get_step_tensor()


def set_run_ctx(ctx: RunCtx) -> None:
    current_context().run_ctx = ctx


def reset_run_ctx() -> None:
    """Drop the current `RunCtx`, with its losses and outputs."""
    current_context().run_ctx = None


def init_train_step_run_ctx(*, train_flag: bool = True, step: int = 0, epoch: int = 1) -> None:
    """Start a new `RunCtx` for a training step. The trainer does this itself, so only your own loops need it."""
    set_run_ctx(RunCtx(stage="train_step", train_flag=train_flag, step=step, epoch=epoch))


def init_forward_step_run_ctx(*, expected_outputs: TensorDict | None = None, step: int = 0, epoch: int = 1) -> None:
    """Start a new `RunCtx` for a forward step. `expected_outputs` plays the role of `model_outputs`."""
    set_run_ctx(RunCtx(stage="forward_step", expected_outputs=expected_outputs, step=step, epoch=epoch))
