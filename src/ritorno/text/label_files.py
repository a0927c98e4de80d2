"""Files that number labels: a dict from label to id, one label a line, or a label and its id a line."""

import numbers
import os
from collections import Counter
from typing import Any

from ritorno.system.errors import DataError, brief
from ritorno.system.log import warn_once
from ritorno.text.files import FilePath, read_text
from ritorno.text.literals import is_pickle, parse_literal, read_pickle

Numbering = tuple[list[str], dict[str, int]]
"""The label of each id, and the id of each label. Several labels may share an id, and several ids a label."""


def read_labels(path: FilePath, *, with_ids: bool = False) -> Numbering:
    """Unless the file holds a dict, each line is a label, or `with_ids` a label and its id."""
    name = os.fspath(path)
    if is_pickle(path):
        return _from_dict(read_pickle(path), name)
    text = read_text(path)
    if not text.strip("\r\n"):
        raise DataError(f"{name} is empty. It must list the labels.")
    # A brace that starts the file may also be its first label.
    if text.lstrip().startswith("{") and ":" in text and text.lstrip()[1:].lstrip().startswith(("'", '"', "u", "#")):
        return _from_dict(parse_literal(text, path), name)
    lines = text.splitlines()
    return _from_dict(_parse_pairs(lines, name), name) if with_ids else _from_lines(lines, name)


def number_labels(labels: list[str]) -> Numbering:
    return labels, {label: index for index, label in enumerate(labels)}


def _from_lines(labels: list[str], name: str) -> Numbering:
    """Odd lines keep their ids, since checkpoints depend on them, and get a warning."""
    counts = Counter(labels)
    flaws = {
        "is blank, but takes an id": lambda label: not label,
        "has white space in it, so that no word matches it": lambda label: len(label) > 1 and label.split() != [label],
        "is there more than once, and the last id is used": lambda label: label and counts[label] > 1,
    }
    for flaw, has_flaw in flaws.items():
        if lines := [number for number, label in enumerate(labels, 1) if has_flaw(label)]:
            others = f" So it is on {len(lines) - 1} more." if len(lines) > 1 else ""
            warn_once(f"{name}, line {lines[0]}: the label {brief(labels[lines[0] - 1])} {flaw}.{others}")
    return number_labels(labels)


def _parse_pairs(lines: list[str], name: str) -> dict[str, int]:
    ids = {}
    for number, line in enumerate(lines, 1):
        match line.split():
            case []:
                pass
            case [label, index] if index.isdecimal() and len(index) < 19:
                ids[label] = int(index)
            case _:
                raise DataError(f"{name}, line {number}: expected a label, a space and its id, not {brief(line)}.")
    return ids


def _from_dict(ids: Any, name: str) -> Numbering:
    if not isinstance(ids, dict) or not ids:
        raise DataError(f"{name} must hold a dict from label to id, not {brief(ids)}.")
    for label, index in ids.items():
        if not isinstance(label, str) or not isinstance(index, numbers.Integral):
            raise DataError(f"{name}: the entry {brief(label)}: {brief(index)} must be a string and its integer id.")
    # Of the labels that share an id, the last in the alphabet stands for it.
    label_of = {int(ids[label]): label for label in sorted(ids)}
    if unused := [index for index in range(len(label_of)) if index not in label_of]:
        raise DataError(
            f"{name}: no label has the id {unused[0]}. Ids must run from 0 without gaps. Is a label there twice?"
        )
    return [label_of[index] for index in range(len(label_of))], {label: int(index) for label, index in ids.items()}
