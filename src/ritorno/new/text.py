"""Projects for translation and language models: clean copies of the text, and subwords."""

import random
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ritorno.new.project import NewProject, choose_dev_items, encode_lines, is_unsegmented, require_training_data
from ritorno.new.sizes import Size
from ritorno.new.subwords import load_subwords, train_subwords
from ritorno.system.errors import DataError
from ritorno.text.files import read_text, split_lines

_NUM_PROMPTS = 5
_NUM_PROBES = 2000
_MAX_LINE_LENGTH = 10_000  # in characters. The memory of attention grows with the square of the length.

Rows = list[tuple[str, ...]]


@dataclass(frozen=True)
class TextCorpus:
    """The lines of a training set and a dev set, by side: "source" and "target", or "text" for a language model.

    `project` has clean copies of them, a summary, and for translation the metric. `files` has the user's training
    file of each side.
    """

    project: NewProject
    files: dict[str, Path]
    train: dict[str, list[str]]
    dev: dict[str, list[str]]


def make_text_project(corpus: TextCorpus, size: Size) -> NewProject:
    """Return a project that trains a Transformer from scratch, with subwords for each side."""
    project = corpus.project
    num_pieces, num_labels = [], []
    for side, file in corpus.files.items():
        lines = corpus.train[side]
        project.files[f"{side}.subwords"] = train_subwords(lines, corpus.dev[side], size.max_subwords, file)
        pieces = load_subwords(project.files[f"{side}.subwords"])
        probes = random.Random(0).sample(lines, min(len(lines), _NUM_PROBES))
        num_pieces.append(f"{len(pieces):,}")
        num_labels.append(sum(len(pieces.encode(line)) + 1 for line in probes) * len(lines) / len(probes))
    project.values |= size.make_values(max(num_labels) / size.batch_size)
    # Muon should train the layers' matrices, whose longest side is four times the width, and not large embeddings.
    project.values["max_side"] = max(4 * size.model["width"], 1000)
    project.summary += f" There are {' and '.join(num_pieces)} subwords."
    return project


def read_text_corpus(files: Sequence[Path], dev_files: Sequence[Path]) -> TextCorpus:
    """Read a source and a target file, or one text for a language model, which also gets prompts from the dev set.

    `dev_files` is like `files`, or else empty to hold out a dev set.
    """
    left_out = Counter[str]()
    train = _read_rows(files, left_out)
    if dev_files:
        dev = _read_rows(dev_files, left_out)
        num_rows = len(train) + len(dev)
    else:
        num_rows = len(train)
        chosen = choose_dev_items(map(_get_dedup_key, train), files[0])
        dev = list({_get_dedup_key(row): row for row in train if _get_dedup_key(row) in chosen}.values())
    in_dev = set(map(_get_dedup_key, dev))
    train = [row for row in train if _get_dedup_key(row) not in in_dev]
    require_training_data(train, files[0])
    sides = ["source", "target"] if len(files) == 2 else ["text"]
    project = NewProject()
    corpus = TextCorpus(project, dict(zip(sides, files, strict=True)), _split(train, sides), _split(dev, sides))
    for side in sides:
        project.files[f"train.{side}"] = encode_lines(corpus.train[side])
        project.files[f"dev.{side}"] = encode_lines(corpus.dev[side])
    if sides == ["text"]:
        project.files["prompts.txt"] = encode_lines(list(map(_make_prompt, corpus.dev["text"][:_NUM_PROMPTS])))
    else:
        project.values["metric"] = "chrf" if is_unsegmented(corpus.dev["target"]) else "bleu"
    project.summary = f"{len(train):,} lines to train on, {len(dev):,} {'as the dev set' if dev_files else 'held out'}."
    left_out["lines that repeat one of the dev set"] = num_rows - len(train) - len(dev)
    project.summary += "".join(f" {count:,} {kind} are left out." for kind, count in left_out.items() if count)
    return corpus


def _make_prompt(line: str) -> str:
    """Return the first two words of a line, or its first four characters if it has no spaces between words."""
    return line[:4] if is_unsegmented([line]) else " ".join(line[:40].split()[:2])


def _split(rows: Rows, sides: list[str]) -> dict[str, list[str]]:
    """Return the lines of each side."""
    return {side: [row[index] for row in rows] for index, side in enumerate(sides)}


def _get_dedup_key(row: tuple[str, ...]) -> str:
    """Return the text by which rows count as the same: the source or the only side, with plain spaces and in NFC."""
    return " ".join(unicodedata.normalize("NFC", row[0]).split())


def _read_rows(files: Sequence[Path], left_out: Counter[str]) -> Rows:
    """Return the rows that have text of a usable length in every file. Count the others, by kind, in `left_out`."""
    names = " and ".join(map(str, files))
    rows = [row for row in _read_parallel_lines(files) if any(row)]
    whole = [row for row in rows if all(row)]
    if not whole:
        raise DataError(f"{names}: there is no text.")
    short = [row for row in whole if max(map(len, row)) <= _MAX_LINE_LENGTH]
    if 2 * _count_characters(short) < _count_characters(whole):
        raise DataError(
            f"{names}: most of the text is in lines of over {_MAX_LINE_LENGTH:,} characters, which are too long to "
            "train on. Put each sentence or paragraph on a line of its own."
        )
    left_out["pairs with a blank side"] += len(rows) - len(whole)
    left_out[f"lines of over {_MAX_LINE_LENGTH:,} characters"] += len(whole) - len(short)
    return short


def _read_parallel_lines(files: Sequence[Path]) -> Rows:
    """Return the stripped lines of the files, row by row. Raise `DataError` if a file goes on after another's end."""
    columns = [[line.strip() for line in split_lines(read_text(file))] for file in files]
    num_rows = min(map(len, columns))
    if any(any(lines[num_rows:]) for lines in columns):
        counts = " and ".join(f"{file} has {len(lines):,}" for file, lines in zip(files, columns, strict=True))
        raise DataError(f"The files need one line for each sentence, but {counts} lines.")
    return list(zip(*columns, strict=False))


def _count_characters(rows: Rows) -> int:
    return sum(len(line) for row in rows for line in row)
