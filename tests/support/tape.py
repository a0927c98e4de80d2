"""A stand-in for CUDA graphs. As in a real graph, a replay runs torch's kernels on the same memory, and no Python."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ritorno.kernels.capturer import GraphCapturer
from ritorno.runtime.cuda_graph import search_steps
from ritorno.train import captured
from tests.support.op_arguments import list_tensors, map_tensors
from tests.support.triton import NEEDS_GPU

ON_GPU = pytest.param("cuda", marks=NEEDS_GPU)


def make_aliases(nest):
    """Return aliases of the tensors, which keep their shapes even if the originals are resized."""
    return map_tensors(torch.Tensor.detach, nest)


class Tape(TorchDispatchMode):
    """Records the ops that run on `device`, and the values that they overwrite."""

    def __init__(self, device):
        super().__init__()
        self.device, self.calls, self.overwritten = device, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or "unsafe" in func.__name__
        written = [x for x, form in zip(args, func._schema.arguments, strict=False) if form.is_write]
        written = list_tensors([written, kwargs.get("out"), args[3:5] if "batch_norm." in func.__name__ else ()])
        before, inputs = [(x.detach(), x.clone()) for x in written if not is_view], make_aliases((args, kwargs))
        result = func(*args, **kwargs)
        sources, results = (
            {x.device for x in list_tensors(nest) if x.ndim or not x.is_cpu} for nest in (inputs, result)
        )
        if self.device.type != "cpu":
            assert len(sources | results) <= 1, f"{func} crosses between host and device"
            assert not (self.device in sources and torch.Tag.data_dependent_output in func.tags), f"{func} waits"
        if not is_view and any(x.device == self.device for x in list_tensors([result, written])):
            self.calls.append((func, *inputs, [] if func._schema.is_mutable else make_aliases(list_tensors(result))))
            self.overwritten += before
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, targets in self.calls:
            for target, value in zip(targets, list_tensors(func(*args, **kwargs)), strict=False):
                target.data.copy_(value)

    def overwrite_results(self):
        for *_, targets in self.calls:
            for target in targets:
                if target.is_floating_point() and 0 not in target.stride():
                    target.data.fill_(torch.nan)


class TapeCapturer(GraphCapturer):
    """A `GraphCapturer` that records tapes. As in a shared pool, a replay overwrites the previous graph's results."""

    captures = replays = 0

    def __init__(self, device):
        self._device, self._tapes, self._latest = device, [], None

    @staticmethod
    def works_on(device):
        return True

    def side_stream(self):
        return nullcontext()

    def capture(self, work):
        TapeCapturer.captures += 1
        tape = Tape(self._device)
        try:
            with tape:
                result = work()
        finally:
            for target, values in reversed(tape.overwritten):  # A capture computes nothing.
                target.data.copy_(values)
        self._tapes.append(tape)
        return partial(self._replay, tape), result

    def release(self):
        self._tapes = []

    def _replay(self, tape):
        assert tape in self._tapes, "the graph has been destroyed"
        TapeCapturer.replays += 1
        if self._latest not in (None, tape):
            self._latest.overwrite_results()
        self._latest = tape
        tape.replay()


class OwnGenerator(TorchDispatchMode):
    """Gives the meta device a random generator of its own, so that it leaves the host's alone, as a GPU does."""

    seed = state = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_remote = any(x.is_meta for x in list_tensors(args)) or str(kwargs.get("device")) == "meta"
        if not (is_remote and torch.Tag.nondeterministic_seeded in func.tags):
            return func(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            if self.seed == torch.initial_seed():
                torch.set_rng_state(self.state)
            result = func(*args, **kwargs)
            self.seed, self.state = torch.initial_seed(), torch.get_rng_state()
        return result


@pytest.fixture
def tape(monkeypatch):
    """Replace CUDA graphs by `TapeCapturer`, which counts the captures and the replays."""
    for module in captured, search_steps:
        monkeypatch.setattr(module, "GraphCapturer", TapeCapturer)
    TapeCapturer.captures = TapeCapturer.replays = 0
    return TapeCapturer
