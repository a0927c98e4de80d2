"""How far an unfinished epoch has got."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ritorno.data.batching import Cursor


@dataclass
class Place:
    """A resume file stores these fields, so a new one needs a default. `fingerprint` tells whether `cursor` holds."""

    first_step: int
    first_rate: float | None = None
    cursor: Cursor | None = None
    fingerprint: str | None = None
    done: float = 0.0
    seconds: float = 0.0
    scores: dict[str, Any] = field(default_factory=dict)
    num_skipped: int = 0
    unfit_targets: tuple[int, int] = (0, 0)
    tally: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_saved(cls, fields: Mapping[str, Any]) -> "Place":
        return cls(**{**fields, "cursor": fields["cursor"] and Cursor(**fields["cursor"])})
