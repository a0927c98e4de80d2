"""A stand-in for CUDA graphs. As with those, a replay runs torch's kernels on the same memory, and no Python."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ritorno.runtime.cuda_graph.capturer import GraphCapturer


def tensors_in(nest):
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]


def aliases(nest):
    """They keep their shapes, whatever is done to the originals."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, nest)


class Tape(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.calls, self.overwritten = device, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or "unsafe" in func.__name__
        written = [x for x, form in zip(args, func._schema.arguments, strict=False) if form.is_write]
        written = tensors_in([written, kwargs.get("out"), args[3:5] if "batch_norm." in func.__name__ else ()])
        before, inputs = [(x.detach(), x.clone()) for x in written if not is_view], aliases((args, kwargs))
        result = func(*args, **kwargs)
        sources, results = ({x.device for x in tensors_in(nest) if x.ndim or not x.is_cpu} for nest in (inputs, result))
        if self.device.type != "cpu":
            assert len(sources | results) <= 1, f"{func} crosses between host and device"
            assert not (self.device in sources and torch.Tag.data_dependent_output in func.tags), f"{func} waits"
        if not is_view and any(x.device == self.device for x in tensors_in([result, written])):
            self.calls.append((func, *inputs, [] if func._schema.is_mutable else aliases(tensors_in(result))))
            self.overwritten += before
        return result

    @torch.no_grad()
    def replay(self):
        TapeRecorder.replays += 1
        for func, args, kwargs, places in self.calls:
            for place, value in zip(places, tensors_in(func(*args, **kwargs)), strict=False):
                place.data.copy_(value)


class TapeRecorder(GraphCapturer):
    captures = replays = 0

    def __init__(self, device):
        self._device = device

    @staticmethod
    def works_on(device):
        return True

    def leave_pool(self):
        pass

    def aside(self):
        return nullcontext()

    def record(self, work):
        TapeRecorder.captures += 1
        with Tape(self._device) as tape:
            result = work()
        for place, values in reversed(tape.overwritten):  # A capture computes nothing.
            place.data.copy_(values)
        return tape.replay, result


class OwnGenerator(TorchDispatchMode):
    """The stand-in for a GPU leaves the host's random numbers alone, as a GPU does."""

    seed = state = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_remote = any(x.is_meta for x in tensors_in(args)) or str(kwargs.get("device")) == "meta"
        if not (is_remote and torch.Tag.nondeterministic_seeded in func.tags):
            return func(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            if self.seed == torch.initial_seed():
                torch.set_rng_state(self.state)
            result = func(*args, **kwargs)
            self.seed, self.state = torch.initial_seed(), torch.get_rng_state()
        return result
