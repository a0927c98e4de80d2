"""Reports on training steps without waiting for the device."""

from collections import deque
from collections.abc import Callable

from ritorno.runtime.metrics import LossAccumulator


class Backlog:
    """Puts off what needs a step's scores until they have reached the host. All have by the end of an epoch."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[LossAccumulator, Callable[[], None]]] = deque()

    def add(self, scores: LossAccumulator, report: Callable[[], None]) -> None:
        """Call `report` once `scores` are final, and after all that was added before."""
        self._waiting.append((scores, report))
        self.run_ready()

    def run_ready(self) -> None:
        while self._waiting and self._waiting[0][0].is_final:
            self._waiting.popleft()[1]()
