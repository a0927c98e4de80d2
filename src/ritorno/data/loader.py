"""An epoch's batches: plan it, read it block by block, cut and pad."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

import numpy as np

from ritorno.data.batching import Batch, Batcher, BatchOptions, Cursor, collate
from ritorno.data.block import Block
from ritorno.data.dataset import Dataset, naming_dataset
from ritorno.data.order import Plan
from ritorno.system.errors import DataError
from ritorno.system.log import log

T = TypeVar("T")

_BLOCKS_AHEAD = 32  # Enough for several large batches.


class Loader:
    """`num_workers` threads read ahead, by default as many as the source can use. Batches never depend on it."""

    def __init__(self, dataset: Dataset, options: BatchOptions, *, num_workers: int | None = None) -> None:
        self.dataset, self.options = dataset, options
        self.num_workers = min(dataset.source.num_readers, os.cpu_count() or 1) if num_workers is None else num_workers

    def batches(self, epoch: int, start: Cursor | None = None) -> Generator[Batch, None, None]:
        """The batches of `epoch`, or those from a batch's cursor on. Closing the generator stops the threads."""
        name, source = self.dataset.name, self.dataset.source
        plan = self.dataset.plan(epoch)
        size, start = len(plan.indices), start or Cursor(epoch)
        if start.epoch != epoch or not 0 <= start.position <= size:
            raise DataError(
                f"Dataset {name!r} cannot resume at sequence {start.position} of epoch {start.epoch}: "
                f"this is epoch {epoch}, with {size} sequences. Have its files or options changed?"
            )

        def read(first: int) -> tuple[np.ndarray, Block]:
            positions = np.arange(first, min(first + source.block_size, size))
            with naming_dataset(name):
                return positions, source.read(plan.indices[positions], plan.seeds(positions))

        batcher = Batcher(self.options, source.spec)
        with closing(_read_ahead(read, range(start.position, size, source.block_size), self.num_workers)) as blocks:
            for pieces in batcher.cut(blocks):
                positions = np.concatenate([piece.positions for piece in pieces])
                done = int(positions[-1]) + 1
                tags = source.tags.take(plan.indices[positions])
                # RETURNN's schedules see the progress in single precision.
                yield Batch(*collate(pieces), tags, Cursor(epoch, done), progress=float(np.float32(done / size)))
        self._account(epoch, plan, batcher)

    def fingerprint(self, epoch: int) -> str:
        """Changes with the data, order or batching of `epoch`, so that a cursor is not used where it means nothing."""
        indices = self.dataset.plan(epoch).indices
        sample = self.dataset.source.tags.take(indices[:: len(indices) // 1000 + 1])
        digest = hashlib.sha256(np.ascontiguousarray(indices, np.int64).data)
        digest.update(repr((sample.tolist(), list(self.dataset.spec), self.options)).encode())
        return digest.hexdigest()[:16]

    def close(self) -> None:
        """Free what outlives an epoch. The loader can be used again."""

    def _account(self, epoch: int, plan: Plan, batcher: Batcher) -> None:
        """Say where the epoch's sequences went, if not all into batches."""
        subject = f"Dataset {self.dataset.name!r}, epoch {epoch}"
        dropped = {f"by {option}": count for option, count in plan.removed.items()} | batcher.dropped
        reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
        total = len(plan.indices) + sum(plan.removed.values())
        if not total:
            raise DataError(
                f"{subject} is empty: {len(self.dataset.source)} sequences are too few "
                f"for partition_epoch={self.dataset.order.partition_epoch} and its seq_ordering. Lower it."
            )
        if sum(dropped.values()) == total:
            raise DataError(f"{subject}: all {total} sequences were dropped: {reasons}. Loosen that limit.")
        if dropped:
            log.info("%s: dropped %d of %d sequences: %s.", subject, sum(dropped.values()), total, reasons)
        if batcher.num_oversized:
            log.info("%s: %d sequences exceed batch_size, and each got its own batch.", subject, batcher.num_oversized)


def _read_ahead(read: Callable[[int], T], items: Iterable[int], num_threads: int) -> Generator[T, None, None]:
    """`map(read, items)`, with the next results made in the background. An error, too, comes at its turn."""
    if num_threads < 1:
        yield from map(read, items)
        return
    pending: deque[Future[T]] = deque()
    threads = ThreadPoolExecutor(num_threads, thread_name_prefix="ritorno-reader")
    try:
        for item in items:
            pending.append(threads.submit(read, item))
            if len(pending) > max(_BLOCKS_AHEAD, num_threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
