"""All that touches CUDA's streams and graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


class GraphCapturer:
    """Its graphs share one pool of memory, so a result holds only until the next replay of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def leave_pool(self) -> None:
        """CUDA's pool ends with its last graph, and cannot be used again."""
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A warm-up must run on the stream that captures, which cannot be the default one."""
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Nothing is computed until the first replay."""
        graph = torch.cuda.CUDAGraph()
        # If a capture fails, torch leaves its stream as the current one. `aside` goes back.
        with self.aside(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result
