"""The usual names of a corpus's splits."""

import re
from collections.abc import Iterable

_NAMES = {
    "train": {"train", "training", "trn", "tr"},
    "dev": {"dev", "devel", "development", "val", "valid", "validation", "cv"},
    "test": {"test", "testing", "tst", "eval", "evaluation"},
}


def splits_for(use: str, splits: Iterable[str]) -> list[str]:
    """Return the splits that are meant for "train", "dev" or "test" by their first word, as "Train-clean-100" is."""
    return sorted({split for split in splits if re.split(r"[^a-z]", split.casefold())[0] in _NAMES[use]})
