"""Zip files of audio with transcriptions: RETURNN's OggZipDataset.

`NAME.zip` holds `NAME.txt`, a list of dicts with "text", "duration", "file" and perhaps "seq_name", and each
audio file as `NAME/FILE`, in any format that libsndfile reads.
"""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ritorno.data.audio import AudioReader
from ritorno.data.block import Block, Column, Ragged
from ritorno.data.encoding import TextEncoder
from ritorno.data.source import Field, OpenFiles, Source, block_size_for
from ritorno.data.tags import ListedTags, select_listed
from ritorno.system.errors import ConfigError, DataError, brief
from ritorno.text import Utf8ByteTargets
from ritorno.text.files import FilePath, decode, read_bytes, unreadable
from ritorno.text.literals import parse_literal

_MAX_SECONDS = 1e9


@dataclass(frozen=True)
class Archive:
    """A zip file, or the folder that it was unpacked into."""

    path: str
    name: str
    audio_prefix: str
    listing: str | None = None
    """A file that replaces `NAME.txt`."""
    unpacked: bool = False


class OggZipSource(Source):
    """The keys are "data" (with `audio`), "classes" (with `targets`), and the text as bytes ("orth") and as is ("raw").

    It has the sequences in `segment_file`, and of those a random `subset`, which is a count or a share.
    """

    def __init__(
        self,
        archives: Sequence[Archive],
        audio: AudioReader | None,
        targets: TextEncoder | None,
        *,
        segment_file: FilePath | None = None,
        subset: float | None = None,
        subset_seed: int = 42,
    ) -> None:
        self._archives, self._audio, self._targets = archives, audio, targets
        self._zips = OpenFiles(zipfile.ZipFile)
        listings = [self._read_listing(archive) for archive in archives]
        entries = [entry for listing in listings for entry in listing]
        tags = ListedTags.of([entry[_tag_key(entry)] for entry in entries], archives[0].path)
        rows = np.flatnonzero(select_listed(tags, segment_file)) if segment_file else np.arange(len(entries))
        if subset and len(rows):
            count = int(len(rows) * subset if subset < 1 else subset)
            if not count:
                raise ConfigError(f"fixed_random_subset={subset} leaves none of the {len(rows)} sequences. Raise it.")
            rows = np.random.RandomState(subset_seed).permutation(rows)[:count]

        entries = [entries[row] for row in rows]
        self.tags = ListedTags(tags.encoded(rows))
        self._archive_of = np.repeat(np.arange(len(archives)), [len(listing) for listing in listings])[rows]
        self._durations = np.array([entry["duration"] for entry in entries], np.float64)
        self._texts = Ragged.of_strings([entry["text"] for entry in entries])
        self._file_names = Ragged.of_strings([entry["file"] for entry in entries] if audio else [])

        spec = {"data": audio.field} if audio else {}
        if targets:
            spec["classes"] = targets.field
        self.spec = {**spec, "orth": Field.of_labels(Utf8ByteTargets(), "uint8"), "raw": Field("string", ())}
        size = self._durations.sum() * audio.bytes_per_second if audio else 0
        self.block_size = min(block_size_for(size, len(self)), 64 if audio else 1024)
        self.num_readers = 4 if audio else 0

    def _read_member(self, archive: Archive, member: str) -> bytes:
        if archive.unpacked:
            return read_bytes(Path(archive.path, member))
        try:
            with self._zips.lock:
                return self._zips[archive.path].read(member)
        except KeyError:
            suffix = Path(member).suffix
            similar = next((name for name in self._zips[archive.path].namelist() if name.endswith(suffix)), None)
            option = "content_name" if suffix == ".txt" else "zip_audio_files_have_name_as_prefix"
            hint = f" It has {brief(similar)}: check the option {option!r}." if similar else ""
            raise DataError(f"{archive.path} has no file {brief(member)}.{hint}") from None
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise unreadable(archive.path, error) from error

    def _read_listing(self, archive: Archive) -> list[dict[str, Any]]:
        origin = archive.listing or f"{archive.name}.txt in {archive.path}"
        content = read_bytes(archive.listing) if archive.listing else self._read_member(archive, f"{archive.name}.txt")
        entries = parse_literal(decode(content, origin), origin)
        if not isinstance(entries, list):
            raise DataError(f"{origin} must hold a list of dicts, not {brief(entries)}.")
        for number, entry in enumerate(entries, 1):
            if fault := _fault_of(entry, needs_file=self._audio is not None):
                raise DataError(f"{origin}: entry {number} {fault}: {brief(entry)}")
        return entries

    def sort_keys(self) -> np.ndarray:
        return (self._durations * 100).astype(np.int64)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Block:
        orth = self._texts[indices]
        texts = orth.strings()
        columns: dict[str, Column] = {}
        if self._audio:
            jobs = zip(indices.tolist(), self._file_names[indices].strings(), seeds.tolist(), strict=True)
            columns["data"] = Ragged.of_arrays([self._read_audio(self._audio, *job) for job in jobs])
        if self._targets:
            columns["classes"], _ = self._targets.encode(texts, seeds, lambda row: self._place(indices[row]))
        return Block({**columns, "orth": orth, "raw": np.array(texts)})

    def _read_audio(self, audio: AudioReader, index: int, file_name: str, seed: int) -> np.ndarray:
        archive = self._archives[self._archive_of[index]]
        member = archive.audio_prefix + file_name
        content, origin = self._read_member(archive, member), f"{member} in {archive.path}"
        return audio.read(content, origin=origin, tag=self.tags[index], duration=self._durations[index], seed=seed)

    def _place(self, index: int) -> str:
        return f"The text of {brief(self.tags[index])} in {self._archives[self._archive_of[index]].path}"


def _tag_key(entry: dict[str, Any]) -> str:
    return "seq_name" if "seq_name" in entry else "file"


def _fault_of(entry: Any, *, needs_file: bool) -> str | None:
    if not isinstance(entry, dict):
        return "is no dict"
    for key in ("text", _tag_key(entry), *(["file"] if needs_file else [])):
        if not isinstance(entry.get(key), str):
            return f"needs a string as {key!r}"
    duration = entry.get("duration")
    if not isinstance(duration, int | float) or not abs(duration) < _MAX_SECONDS:
        return "needs a number of seconds as 'duration'"
    return None
