"""A replay runs no Python. So what a captured step takes from the host must be the same each time, or be noticed."""

import operator
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ritorno.dims import Tensor
from ritorno.dims.tensor import wrap
from ritorno.frontend.run_ctx import RunCtx
from ritorno.runtime.model import ModelRunner
from ritorno.system.errors import NotCapturableError

_READ_NAMES = "__bool__ __float__ __index__ __int__ cpu item masked_select nonzero numpy tolist unique"
_READS = {
    getattr(owner, name) for owner in (torch, torch.Tensor) for name in _READ_NAMES.split() if hasattr(owner, name)
}
_COPIES = {torch.Tensor.to: 0, torch.Tensor.cuda: 0, torch.tensor: 0, torch.as_tensor: 0, torch.Tensor.new_tensor: 1}
"""Each with the position of the argument that it copies."""


class StepCounters:
    """The step's number and the epoch, as a captured step may use them: on the device, or in `conditions`."""

    def __init__(self, device: torch.device) -> None:
        self.now = {"step": 0, "epoch": 0}
        self.tensors = {name: torch.zeros((), dtype=torch.int32, device=device) for name in self.now}
        self.conditions: dict[tuple[str, Callable[[Any, Any], bool], float], bool] = {}

    def set_to(self, **now: int) -> None:
        self.now = now
        for name, value in now.items():
            self.tensors[name].fill_(value)

    def conditions_hold(self) -> bool:
        return all(test(self.now[name], other) == outcome for (name, test, other), outcome in self.conditions.items())

    def compare(self, name: str, test: Callable[[Any, Any], bool], other: float) -> bool:
        outcome = self.conditions[name, test, other] = bool(test(self.now[name], other))
        return outcome


class _Step:
    """It may be compared with a number, as SpecAugment does. Whatever else is made of it would be frozen."""

    def __init__(self, clock: StepCounters) -> None:
        self.clock = clock

    def __repr__(self) -> str:
        return str(self.clock.now["step"])


def _refuse(*_: Any) -> Any:
    raise NotCapturableError("it computes with the step's number on the host, not with rf.get_run_ctx_step()")


def _comparison(test: Callable[[Any, Any], bool]) -> Callable[[_Step, Any], bool]:
    return lambda step, other: step.clock.compare("step", test, other) if isinstance(other, int | float) else _refuse()


for _name in "lt", "le", "gt", "ge":
    setattr(_Step, f"__{_name}__", _comparison(getattr(operator, _name)))
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
for _name in "eq", "ne", "bool", "hash", "index", "neg", *_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC):
    setattr(_Step, f"__{_name}__", _refuse)


class CapturedCtx(RunCtx):
    def __init__(self, clock: StepCounters) -> None:
        super().__init__(stage="train_step", train_flag=True, step=_Step(clock))  # type: ignore[arg-type]
        self._clock = clock

    @property
    def epoch(self) -> int:
        self._clock.compare("epoch", operator.eq, self._clock.now["epoch"])
        return self._clock.now["epoch"]

    @epoch.setter
    def epoch(self, _: int) -> None:
        pass

    def get_step_tensor(self) -> Tensor:
        return wrap(self._clock.tensors["step"], ())

    def get_epoch_tensor(self) -> Tensor:
        return wrap(self._clock.tensors["epoch"], ())


class CapturedTensors:
    """The tensors that a model's modules hold. A graph goes on using those that it was captured with."""

    def __init__(self, model: ModelRunner) -> None:
        self._model = model
        self._tensors = self._now()  # Kept, so that no new one gets an old one's address.
        self._places = {name: (each.data_ptr(), each.requires_grad) for name, each in self._tensors.items()}

    def replaced(self) -> str | None:
        """The name of one that is new, has moved, or was frozen or thawed."""
        now = self._now().items()
        return next((name for name, x in now if self._places.get(name) != (x.data_ptr(), x.requires_grad)), None)

    def _now(self) -> dict[str, torch.Tensor]:
        own, mirror = self._model.module, self._model.torch_module
        found = {**dict(mirror.named_parameters()), **dict(mirror.named_buffers())}
        for path, module in (*own.named_modules(), *mirror.named_modules()):
            for name, value in vars(module).items():
                if isinstance(raw := value.raw_tensor if isinstance(value, Tensor) else value, torch.Tensor):
                    found.setdefault(f"{path}.{name}".lstrip("."), raw)
        return {name: each for name, each in found.items() if each.is_leaf and each.layout == torch.strided}


class HostTransferGuard(TorchFunctionMode):
    """Refuses reads from the device. What a warm-up sends there is kept, so that the capture need not send it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._is_warm_up = device, True
        self._sent: dict[Any, torch.Tensor | None] = {}

    @contextmanager
    def watching(self, *, is_warm_up: bool) -> Iterator[None]:
        self._is_warm_up, before = is_warm_up, self._random_states()
        with self, self._waits("error" if is_warm_up else "default"):
            yield
        if self._random_states() != before:
            raise NotCapturableError("it draws random numbers on the host")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS and _is_remote(args[0]):
            raise NotCapturableError(f"it reads from the device, with {func.__name__}")
        if func not in _COPIES or len(args) <= _COPIES[func]:
            return func(*args, **kwargs)
        if _is_remote(source := args[_COPIES[func]]):
            if not _is_remote(result := func(*args, **kwargs)):
                raise NotCapturableError("it copies a tensor to the host")
            return result
        if self._device.type == "cpu" or getattr(source, "requires_grad", False):
            return func(*args, **kwargs)
        key = func, *map(_described, (*args, *kwargs.values()))
        if key not in self._sent:
            if not self._is_warm_up:
                raise NotCapturableError("it sends values from the host that change from step to step")
            with self._waits("default"):
                result = func(*args, **kwargs)
            self._sent[key] = result if _is_remote(result) else None
        return func(*args, **kwargs) if (kept := self._sent[key]) is None else kept.clone()

    def _random_states(self) -> bytes:
        of_torch = None if self._device.type == "cpu" else torch.get_rng_state().numpy()
        return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))

    @contextmanager
    def _waits(self, mode: str) -> Iterator[None]:
        """CUDA also notices the waits within torch's own ops, and those of the backward pass."""
        if self._device.type != "cuda":
            yield
            return
        usual = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)


def _is_remote(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.is_cpu and (value.shape, repr(value.tolist()))
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
