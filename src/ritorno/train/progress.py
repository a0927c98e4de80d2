"""What a pass over a dataset tells whoever watches it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from ritorno.data.batching import Batch
from ritorno.train.scores import Scores


@dataclass(frozen=True)
class Pass:
    """A pass that is resumed begins with the share `done`."""

    title: str
    device: torch.device
    learns: bool = False
    done: float = 0.0


Meter = Callable[[Batch, Scores, Scores], None]
"""Is told of each batch, with its own scores and those of the pass so far."""

Watch = Callable[[Pass], AbstractContextManager[Meter]]
"""Lasts as long as the pass does."""
