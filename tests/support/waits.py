"""Counting how often the host waits for the simulated GPU."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.op_arguments import list_tensors
from tests.support.second_device import Remote, SecondDevice

_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Transfers(TorchDispatchMode):
    """Records each op that makes the host wait for the stand-in device, and each copy to it."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given, made = list_tensors(args), list_tensors(result)
        if any(x.is_meta for x in given):
            is_plain_index = func is torch.ops.aten.index.Tensor and all(x.dtype != torch.bool for x in given[1:])
            if any(x.is_cpu for x in made) or (_READ_TAGS & set(func.tags) and not is_plain_index):
                self.events.append("read")
        elif any(x.is_meta for x in made) and func is torch.ops.aten._to_copy.default:
            self.events.append("send")
        return result


@contextmanager
def record_transfers():
    """Make "meta" the simulated GPU, and yield a list that gets "read" for each wait, and "send" for each copy to it.

    A copy from pageable memory also makes the host wait on a real GPU.
    """
    events, tolist = [], Remote.tolist

    def read_list(tensor):
        events.append("read")
        return tolist(tensor)

    with patch.object(Remote, "tolist", read_list), SecondDevice(), Transfers(events):
        yield events
