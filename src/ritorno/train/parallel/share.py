"""A rank's share of the training data."""

from collections import Counter
from collections.abc import Generator

from ritorno.data.batching import Batch, Cursor
from ritorno.data.loader import Loader
from ritorno.system.log import log
from ritorno.system.ranks import ONLY_RANK, own_rank
from ritorno.train.parallel.group import gather
from ritorno.train.parallel.options import ParallelOptions


class Share:
    """With `shard_data`, all ranks have one loader, whose batches are dealt out. Otherwise each has its own."""

    def __init__(self, loader: Loader, options: ParallelOptions) -> None:
        self._loader = loader
        self._hand = own_rank() if options.shard_data else ONLY_RANK
        self._num_loaders = own_rank().count // self._hand.count

    def batches(self, epoch: int, start: Cursor | None) -> Generator[Batch, None, None]:
        return self._loader.batches(epoch, start, shard=self._hand.index, num_shards=self._hand.count)

    def fingerprint(self, epoch: int) -> str:
        """A cursor among dealt batches holds for any number of ranks."""
        return self._loader.fingerprint(epoch) + f" of {self._num_loaders}" * (self._num_loaders > 1)

    def settle_account(self) -> None:
        """At an epoch's end, let the loader's account cover all ranks."""
        if self._num_loaders > 1:
            accounts, total = gather(self._loader.account), self._loader.account
            total |= {key: sum(account[key] for account in accounts) for key in ("used", "oversized")}
            total["dropped"] = dict(sum((Counter(account["dropped"]) for account in accounts), Counter()))
            lost = "".join(f", and dropped {count} {reason}" for reason, count in total["dropped"].items())
            log.info("Epoch %d train: all ranks together used %d sequences%s.", total["epoch"], total["used"], lost)
