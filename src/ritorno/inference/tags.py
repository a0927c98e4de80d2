"""Tells apart sequences that have the same tag."""

from collections import Counter


class UniqueTags:
    """Returns a tag as it is the first time, and then with "#2", "#3" and so on, so that a dict by tag loses none."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def __call__(self, tag: str) -> str:
        self._counts[tag] += 1
        return tag if self._counts[tag] == 1 else f"{tag}#{self._counts[tag]}"
