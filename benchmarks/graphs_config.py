"""Goes on top of workloads.py. A replayed step runs none of its Python, so the rate's schedule keeps the time."""

import atexit
import json
import time
from pathlib import Path
from types import SimpleNamespace

config, times = globals()["config"], {}
stopwatch, epoch_end, num_epochs = SimpleNamespace(step=lambda *_: None), None, config.int("epochs", 8)
speech = config.value("workload", None) == "speech"
max_seqs = globals().get("max_seqs", 32 if speech else 128)

if config.int("graphs", 0):  # RETURNN needs the bounds, which are as tight as the corpus allows.
    longest = {"data": 80_000, "classes": 40} if speech else {"data": 16, "classes": 19}
    torch_cuda_graph = {"batch_size_bound": max_seqs, "dim_capacity": longest}


def dynamic_learning_rate(*, epoch, learning_rate, **_):
    times.setdefault(epoch, []).append(time.time())
    return learning_rate


@atexit.register
def report():
    """Of the last epoch, since Ritorno captures each shape when it comes for the second time."""
    if last := times.get(num_epochs):
        Path("steps.json").write_text(
            json.dumps({"first": last[0], "began": last[1], "end": last[-1], "count": len(last) - 2})
        )
