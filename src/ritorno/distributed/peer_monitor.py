"""The end of one rank reaches all others at once, whatever they are waiting for."""

import os
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ritorno.system.log import log
from ritorno.system.ranks import own_rank

_FOREVER = timedelta(days=365)
_SECONDS_TO_UNWIND = 3.0


class PeerFailureMonitor:
    """The ranks form a ring. In each, a thread waits for the last word of the one before, and passes it on.

    A rank that is killed says nothing, but the kernel closes its connections, which ends the wait too.
    """

    def __init__(self) -> None:
        self.news: tuple[int, int] | None = None
        """The rank that has ended the job, and its exit code."""
        self._rank, self._group = own_rank(), dist.new_group(backend="gloo", timeout=_FOREVER)
        self._speaking, self._has_said = threading.Lock(), False
        self._listener = threading.Thread(target=self._listen, name="ritorno-lifeline", daemon=True)
        self._listener.start()

    def wait_for_all(self) -> None:
        """With no timeout, since rank 0 may take long to write a job's results."""
        dist.all_reduce(torch.zeros(1, device="cpu"), group=self._group)

    def close(self) -> None:
        """Once all ranks are done."""
        self.say(self._rank.index, 0)
        self._listener.join()

    def say(self, origin: int, code: int) -> None:
        """Only the first word counts. Both threads wait until it is out, or an exit would look like a kill."""
        with self._speaking, suppress(RuntimeError):  # The next rank may have ended already.
            if not self._has_said:
                self._has_said = True
                word = torch.tensor([origin, code], device="cpu")
                dist.send(word, (self._rank.index + 1) % self._rank.count, self._group)

    def await_news(self) -> None:
        """Does not return if another rank ends the job within moments."""
        self._listener.join(2 * _SECONDS_TO_UNWIND)

    def _listen(self) -> None:
        before, word = (self._rank.index - 1) % self._rank.count, torch.zeros(2, dtype=torch.int64, device="cpu")
        try:
            dist.recv(word, before, self._group)
            origin, code = word.tolist()
        except RuntimeError:
            origin, code = before, 1
            log.error("The connection to rank %d is lost: it was killed, or its machine is gone.", before)
        if code:
            self.news = origin, code
            self.say(origin, code)
            time.sleep(_SECONDS_TO_UNWIND)
            os._exit(code)
