"""A replay runs no Python. So what a captured step takes from the host must be the same each time, or be noticed."""

import operator
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ritorno.dims import Tensor
from ritorno.dims.tensor import wrap
from ritorno.frontend.run_ctx import RunCtx
from ritorno.system.errors import NotCapturableError

Comparison = Callable[[Any, Any], bool]


class StepCounters:
    """The step's number and the epoch on the device, and what a captured step has learned of them on the host."""

    def __init__(self, device: torch.device) -> None:
        self.step = self.epoch = 0
        self.step_tensor, self.epoch_tensor = (torch.zeros((), dtype=torch.int32, device=device) for _ in range(2))
        self.outcomes: dict[tuple[Comparison, float], bool] = {}
        self.epoch_was_read = False

    def set_to(self, step: int, epoch: int) -> None:
        self.step, self.epoch = step, epoch
        self.step_tensor.fill_(step)
        self.epoch_tensor.fill_(epoch)

    def outcomes_hold(self) -> bool:
        """Return whether each comparison of the step's number comes out as it did for the capture."""
        return all(compare(self.step, other) == outcome for (compare, other), outcome in self.outcomes.items())


class _StepNumber:
    """It may be compared with a number. Whatever else is made of it would be frozen, and is refused."""

    def __init__(self, counters: StepCounters) -> None:
        self._counters = counters

    def __repr__(self) -> str:
        return str(self._counters.step)

    def _refuse(self, *_: Any) -> Any:
        raise NotCapturableError("it computes with the step's number on the host, not with rf.get_run_ctx_step()")

    def _compare(self, compare: Comparison, other: Any) -> bool:
        if not isinstance(other, int | float):
            self._refuse()
        outcome = self._counters.outcomes[compare, other] = bool(compare(self._counters.step, other))
        return outcome

    def __lt__(self, other: Any) -> bool:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> bool:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> bool:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> bool:
        return self._compare(operator.ge, other)

    __eq__ = __ne__ = __bool__ = __hash__ = __index__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse


class CapturedCtx(RunCtx):
    """The run context of a step with static shapes. It tells `counters` how the step uses them."""

    def __init__(self, counters: StepCounters) -> None:
        super().__init__(stage="train_step", train_flag=True, step=_StepNumber(counters))  # type: ignore[arg-type]
        self._counters = counters

    @property
    def epoch(self) -> int:
        self._counters.epoch_was_read = True
        return self._counters.epoch

    @epoch.setter
    def epoch(self, _: int) -> None:
        pass

    def get_step_tensor(self) -> Tensor:
        return wrap(self._counters.step_tensor, ())

    def get_epoch_tensor(self) -> Tensor:
        return wrap(self._counters.epoch_tensor, ())


@contextmanager
def forbid_host_randomness(device: torch.device) -> Iterator[None]:
    """Raise `NotCapturableError` if the block has drawn from a global generator of the host."""

    def states() -> bytes:
        of_torch = None if device.type == "cpu" else torch.get_rng_state().numpy()
        return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))

    before = states()
    yield
    if states() != before:
        raise NotCapturableError("it draws random numbers on the host")


@contextmanager
def sync_debug_mode(device: torch.device, mode: str) -> Iterator[None]:
    """With the mode "error", each op that waits for the GPU raises, also within torch's ops and the backward pass."""
    if device.type != "cuda":
        yield
        return
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)
