"""How many threads a training step on the CPU gets."""

import torch

from ritorno.data.batching import Batch

_WORK_FOR_THREADS = 30_000_000  # weights times input values. Below it, handing work over costs more than it gains.


class Threads:
    """The choice depends on the batch alone, so a resumed training rounds as an unbroken one does."""

    def __init__(self, num_weights: int) -> None:
        self._num_weights, self._most = num_weights, torch.get_num_threads()

    def fit(self, batch: Batch) -> None:
        work = self._num_weights * max(array.size for array in batch.arrays.values())
        self._set(self._most if work >= _WORK_FOR_THREADS else 1)

    def restore(self) -> None:
        self._set(self._most)

    @staticmethod
    def _set(count: int) -> None:
        if count != torch.get_num_threads():
            torch.set_num_threads(count)
