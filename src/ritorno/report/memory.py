"""How much memory a job uses: on its device, and on the host by process."""

import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ritorno.runtime.passes import BatchCallback, PassInfo
from ritorno.system.log import log

_SECONDS_PER_LOOK = 5.0
_NOTABLE_CHANGE = 0.1
_MIB = 1 << 20


def peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        used, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        return f"peak memory {used // _MIB:,} MiB ({reserved // _MIB:,} reserved)"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"peak memory {peak // _MIB:,} MiB"


@contextmanager
def log_peak_memory(current: PassInfo) -> Iterator[BatchCallback]:
    """On a GPU it is the pass's own peak, and on the CPU the process's."""
    if current.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(current.device)
    yield lambda *_: None
    log.info("%s: %s", current.title, peak_memory(current.device))


@contextmanager
def watching_processes() -> Iterator[None]:
    """Logs the memory of this process and its descendants, at first and whenever one has changed by a tenth."""
    finished = threading.Event()

    def watch() -> None:
        shown: dict[str, int] = {}
        while True:
            sizes = _sizes()
            if any(
                abs(size - shown.get(name, 0)) > _NOTABLE_CHANGE * shown.get(name, 0) for name, size in sizes.items()
            ):
                shown = sizes
                parts = ", ".join(f"{name} {size // _MIB:,}" for name, size in sizes.items())
                log.info("Memory: %s MiB in all: %s", f"{sum(sizes.values()) // _MIB:,}", parts)
            if finished.wait(_SECONDS_PER_LOOK):
                return

    thread = threading.Thread(target=watch, name="ritorno-memory", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _sizes() -> dict[str, int]:
    """Where the system can tell, a page that processes share is divided among them."""
    import psutil

    main, sizes = psutil.Process(), {}
    for process in main, *main.children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            sizes[f"{'main' if process is main else process.name()}[{process.pid}]"] = getattr(
                memory, "pss", memory.rss
            )
    return sizes
