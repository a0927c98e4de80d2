"""Ranks go through their batches side by side, though some have fewer than others."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count, islice, zip_longest
from typing import NamedTuple, TypeVar

from ritorno.data.batching import Batch, Cursor
from ritorno.data.loader import Loader
from ritorno.kernels.ranks import alone
from ritorno.system.ranks import own_rank
from ritorno.train.parallel.group import broadcast, gather

T = TypeVar("T")

_TURNS_AHEAD = 10


class Turn(NamedTuple):
    """One training step of all ranks. `fed` tells which of them have a batch of their own."""

    batch: Batch
    fed: tuple[bool, ...] = (True,)

    @property
    def is_own(self) -> bool:
        return self.fed[own_rank().index if len(self.fed) > 1 else 0]


def training_turns(batches: Iterator[Batch], progress_of: Callable[[list[float]], float]) -> Iterator[Turn]:
    """Until the last rank's batches are used. Each batch gets the one progress that is made of all ranks'.

    A rank without a batch borrows another's, since the model's own collectives need it to run the step.
    The ranks look ahead, so that they need not wait for each other at each step.
    """
    ahead = deque(islice(batches, _TURNS_AHEAD))
    while any(plans := gather([batch.progress for batch in ahead])):
        for reached in zip_longest(*plans):
            fed = tuple(progress is not None for progress in reached)
            own = ahead.popleft() if ahead else None
            lent = None if all(fed) else broadcast(own, fed.index(True))
            progress = progress_of([1.0 if progress is None else progress for progress in reached])
            batch = own or lent
            assert batch is not None
            yield Turn(replace(batch, progress=progress), fed)
            ahead.extend(islice(batches, 1))


def split_pass(
    loader: Loader,
    start: Cursor,
    work: Callable[[Batch, int], T],
    collect: Callable[[tuple[T, ...]], Iterable[tuple[T, ...]]] = gather,
) -> Generator[tuple[T, Batch | None], None, None]:
    """`work(batch, number)` for each batch of one process, each done by one rank and on its own.

    The results come in one process's order, to the ranks that `collect` hands them to. A rank's own have their batch.
    """
    rank = own_rank()
    with closing(loader.batches(start.epoch, start, shard=rank.index, num_shards=rank.count)) as batches:
        for number in count(rank.index, rank.count):
            batch = next(batches, None)
            with alone():
                own = () if batch is None else (work(batch, number),)
            if not any(gather(bool(own))):
                return
            for index, results in enumerate(collect(own)):
                for result in own if index == rank.index else results:
                    yield result, batch if index == rank.index else None
