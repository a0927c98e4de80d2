"""A project for speech recognition, from a manifest of recordings and their transcripts."""

import csv
import inspect
import io
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path, PurePosixPath

from ritorno.data.audio.decode import DamagedAudioError, decode
from ritorno.data.audio.files import AudioFiles, Folder
from ritorno.data.sources.manifest import Schema, read_manifest
from ritorno.data.sources.manifest.durations import fill_durations
from ritorno.data.sources.speech import Utterance
from ritorno.new.columns import AUDIO_SUFFIXES, guessed_columns
from ritorno.new.project import Project, as_lines, held_out, num_epochs
from ritorno.system.errors import ConfigError, DataError, brief
from ritorno.system.log import warn_once

_DEV_SPLITS = "dev", "valid", "validation", "val"
_MAX_RATE, _NUM_PROBES = 16_000, 20
_FRAMES_PER_SECOND = 100
_MAX_UNFIT = 0.001
_UNREADABLE = "the audio cannot be decoded, such as {}. Convert it to WAV or FLAC."


@dataclass(frozen=True)
class _Part:
    """`options` are those of its ManifestDataset, each as Python source."""

    utterances: list[Utterance]
    options: dict[str, str]


def speech(manifest: Path, dev_manifest: Path | None, audio: Path | None, columns: Mapping[str, str]) -> Project:
    project, columns = Project(), guessed_columns(manifest, columns)

    def read(path: Path, name: str, *splits: str | None) -> _Part | None:
        """The first of `splits` that the manifest has. None stands for all rows."""
        for split in splits:
            if split is None or _has_split(path, columns, split):
                return _read(project, name, path, audio, columns, {"split": split} if split else {})
        return None

    train = read(manifest, "recordings", "train", None)
    assert train is not None
    if dev_manifest:
        dev = read(dev_manifest, "dev", *_DEV_SPLITS, None)
    else:
        dev = read(manifest, "dev", *_DEV_SPLITS) if _has_split(manifest, columns, "train") else None
    how = "as the dev set" if dev else "held out"
    if dev is None:
        train, dev = _divided(project, train, manifest)

    texts = [normalise(each.text) for each in train.utterances]
    characters = sorted(set().union(*texts, *(normalise(each.text) for each in dev.utterances)))
    if not any(texts):
        raise DataError(f"{manifest} has no transcripts. Name their column, as in: --column text=NAME")
    labels = {label: index for index, label in enumerate(["<unk>", *characters])}
    project.files["characters.vocab"] = json.dumps(labels, ensure_ascii=False, indent=0).encode()
    frames = [(each.duration or 0) * _FRAMES_PER_SECOND for each in train.utterances]
    batch_size = int(min(max(round(sum(frames) / len(frames) * 16, -3), 2000), 10_000))
    project.values = {
        "normalise": inspect.getsource(normalise),
        "train": _as_source(train.options),
        "dev": _as_source(dev.options),
        "sample_rate": _sample_rate(train.utterances, manifest),
        "stride": _stride(texts, frames),
        "batch_size": batch_size,
        "num_epochs": num_epochs(sum(frames) / batch_size, 1000, least=10),
    }
    project.summary = (
        f"{len(texts):,} recordings ({sum(frames) / _FRAMES_PER_SECOND / 60:,.0f} min) to train on, "
        f"{len(dev.utterances):,} {how}, {len(characters)} characters."
    )
    return project


def normalise(text: str) -> str:
    """What the model learns to write, and is scored on."""
    return " ".join(re.sub(r'[.,;:!?"]', " ", unicodedata.normalize("NFC", text).lower()).split())


def _has_split(path: Path, columns: Mapping[str, str], split: str) -> bool:
    schema = Schema(columns, {"split": split}, needs_audio=False, needs_text=False)
    with suppress(ConfigError, DataError):  # Any other cause comes again when the manifest is read.
        return bool(read_manifest(str(path), schema, [], skip_damaged=True))
    return False


def _read(
    project: Project, name: str, path: Path, audio: Path | None, columns: Mapping[str, str], where: dict[str, str]
) -> _Part:
    """The config reads the user's own manifest, or if that does not tell where the files are, a copy that does."""
    roots = [str(audio)] if audio else []
    try:
        schema = Schema(columns, where, needs_audio=True, needs_text=True)
        found = read_manifest(str(path), schema, roots, skip_damaged=True)
        folders = list(dict.fromkeys(str(Path(each.location[0].path).absolute()) for each in found))
        options = {"path": str(path.absolute()), "audio_root": folders, "columns": dict(columns), "where": where}
        part = _Part(found, {option: repr(value) for option, value in options.items() if value})
    except DataError:
        rows = read_manifest(
            str(path), Schema(columns, where, needs_audio=False, needs_text=True), [], skip_damaged=True
        )
        if not (found := _looked_up(rows, audio or path.parent)):
            raise DataError(
                f"{path}: there is no audio file {brief(rows[0].location[1] or rows[0].tag)} in or below "
                f"{(audio or path.parent).absolute()}, nor any other of the list. Name their folder with --audio, or "
                "their column with --column file=NAME."
            ) from None
        fill_durations(found, path, skip_damaged=True)
        project.files[f"{name}.csv"] = _as_table(found)
        part = _Part(found, {"path": f'folder / "{name}.csv"'})
    if len(lost := [each for each in found if not each.duration]) == len(found):
        raise DataError(f"{path}: {_UNREADABLE.format(brief(lost[0].location[1]))}")
    if lost:
        warn_once(f"{path}: the audio of {len(lost)} rows is missing or damaged, such as {brief(lost[0].tag)}.")
    return replace(part, utterances=[each for each in found if each.duration])


def _looked_up(rows: list[Utterance], folder: Path) -> list[Utterance]:
    """A spreadsheet may name its recordings without their folders or suffixes. Empty if none of them is there."""
    files = defaultdict(list)
    for file in folder.absolute().rglob("[!.]*"):
        if file.suffix.lower() in AUDIO_SUFFIXES:
            for name in file.stem, file.name:
                files[unicodedata.normalize("NFC", name)].append(file)  # macOS decomposes the accents in names
    names = [unicodedata.normalize("NFC", PurePosixPath(row.location[1] or row.tag).name) for row in rows]
    for name in names:
        if len(files.get(name, ())) > 1:
            raise DataError(f"{name!r} may be {files[name][0]} or {files[name][1]}. List the paths, or narrow --audio.")
    if not any(name in files for name in names):
        return []
    here = Folder("/")
    return [
        replace(row, location=(here, str(files[name][0] if name in files else folder.absolute() / name)))
        for row, name in zip(rows, names, strict=True)
    ]


def _as_table(utterances: list[Utterance]) -> bytes:
    rows = ([each.tag, each.location[1], each.text, each.start, each.duration] for each in utterances)
    csv.writer(table := io.StringIO()).writerows([["id", "file", "text", "start", "duration"], *rows])
    return table.getvalue().encode()


def _divided(project: Project, whole: _Part, origin: Path) -> tuple[_Part, _Part]:
    tags = list(dict.fromkeys(each.tag for each in whole.utterances))
    for_dev = {tags[index] for index in held_out(len(tags), origin)}

    def part(name: str, is_dev: bool) -> _Part:
        project.files[f"{name}.ids"] = as_lines([tag for tag in tags if (tag in for_dev) == is_dev])
        own = [each for each in whole.utterances if (each.tag in for_dev) == is_dev]
        return _Part(own, whole.options | {"segment_file": f'folder / "{name}.ids"'})

    return part("train", False), part("dev", True)


def _as_source(options: Mapping[str, str]) -> str:
    return "\n    ".join(f'"{option}": {source},' for option, source in options.items())


def _sample_rate(utterances: list[Utterance], origin: Path) -> int:
    probes = utterances[:: len(utterances) // _NUM_PROBES + 1]
    files, rates = AudioFiles([each.location for each in probes]), Counter[int]()
    for row in range(len(probes)):
        with suppress(DamagedAudioError), files.open(row, whole=False) as file:
            rates[decode(file, files.describe(row), start=0).rate] += 1
    if not rates:
        raise DataError(f"{origin}: {_UNREADABLE.format(files.describe(0))}")
    return min(rates.most_common(1)[0][0], _MAX_RATE)


def _stride(texts: list[str], frames: list[float]) -> int:
    """The coarsest that leaves CTC a frame for each character, and a blank between two equal ones."""
    needed = [len(text) + sum(first == second for first, second in pairwise(text)) for text in texts]
    for stride in 4, 3:
        if sum(need * stride > own for need, own in zip(needed, frames, strict=True)) <= _MAX_UNFIT * len(texts):
            return stride
    return 2
