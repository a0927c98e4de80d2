"""Measures an epoch from within, the same way under any framework, and leaves the figures in steps.json."""

import json
import resource
import sys
import time
from pathlib import Path

import psutil
import torch

PROFILED = range(1, 3)  # These steps run under the profiler, if it is asked for. The clock starts after them.
PRODUCTS = "mm", "convolution", "conv_depthwise", "rnn_layer", "flash_attention", "efficient_attention", "cudnn_rnn"


class Stopwatch:
    def __init__(self, *, profiles):
        self._profiler = torch.profiler.profile() if profiles else None
        self._report = {"sizes": [], "losses": []}

    def step(self, size, loss):
        """Call it after each forward pass."""
        number, report = len(self._report["sizes"]), self._report
        report["sizes"].append(size)
        report["losses"].append(loss.detach())
        if number == 0:
            report["first"] = report["began"] = now()
        elif self._profiler and number == PROFILED.start:
            self._profiler.start()
            report["began"] = now()
        elif self._profiler and number == PROFILED.stop:
            seconds = now() - report["began"]
            self._profiler.stop()
            report["products"] = seconds_in_products(self._profiler.key_averages()) / seconds
            report["began"] = now()

    def stop(self):
        report = self._report | {"end": now(), "losses": [float(loss) for loss in self._report["losses"]]}
        Path("steps.json").write_text(json.dumps(report | {"memory": memory_of_tree()}))


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


def seconds_in_products(events):
    """Matrix products, and the convolutions and fused kernels that consist of them."""
    side = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
    ops = (event for event in events if event.key.startswith("aten::"))
    return sum(getattr(op, side) for op in ops if any(name in op.key for name in PRODUCTS)) / 1e6


def memory_of_tree():
    """In bytes: this process's peak, and what its workers do not share with it."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak + sum(child.memory_full_info().uss for child in psutil.Process().children(recursive=True))
