"""The search for a manifest's audio files, in folders, zip files and tar files."""

import math
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from ritorno.data.audio.files import Archive, Folder, Location, TarFolder, ZipFolder, is_audio_name, select_audio_names
from ritorno.data.sources.manifest.paths import is_shard
from ritorno.data.sources.speech import Utterance
from ritorno.system.errors import DataError, format_list, short_repr

_NUM_PROBES = 20
_MAX_CHECKED = 20_000  # Lookups are slow on a file server, so a larger corpus has only a sample checked.
# NeMo stores a recording once, and lists its further segments as NAME-sub1.wav, NAME-sub2.wav and so on.
_NEMO_SEGMENT = re.compile(r"-sub\d+(?=\.\w+$|$)")


class AudioLocator:
    """Finds the audio files of manifests in the `given` folders and archives, or else in the usual places near each."""

    def __init__(self, given: Sequence[str], *, by_name: bool, skip_missing: bool) -> None:
        self._given, self._by_name, self._skip_missing = given, by_name, skip_missing
        # Many manifests can share thousands of shards, so these are opened and merged only once.
        self._open_root = cache(_open_root)
        self._get_search_path = cache(lambda paths: _SearchPath([self._open_root(path) for path in paths]))

    def locate(self, utterances: Sequence[Utterance], manifest: Path) -> None:
        """Set each utterance's location to the first root that has its file.

        Raise DataError if all files are missing, or if any is and `skip_missing` is not set.
        """
        if self._by_name:
            _locate_by_name(utterances, manifest, self._given, skip_missing=self._skip_missing)
            return
        names = list(dict.fromkeys(utterance.location[1] for utterance in utterances))
        roots = self._choose_roots(manifest, _sample(names, _NUM_PROBES))
        search_path = self._get_search_path(tuple(roots))
        locations = {name: search_path.find(name) for name in names}
        for utterance in utterances:
            utterance.location = locations[utterance.location[1]]

        checked = _sample(names, _MAX_CHECKED)
        missing = [name for name in checked if not _exists(locations[name])]
        if len(missing) == len(checked) or (missing and not self._skip_missing):
            is_all = len(missing) == len(checked)
            fix = "Set audio_root to their folder or archive" if is_all else "Set skip_damaged_audio"
            looked = "" if posixpath.isabs(missing[0]) else f" in {format_list(roots, 3)}"
            raise DataError(
                f"{manifest}: there is no audio file {short_repr(missing[0])}{looked}. "
                f"Of {len(checked)} files, {len(missing)} cannot be found. {fix}, or correct the list."
            )

    def _choose_roots(self, manifest: Path, names: list[str]) -> list[str]:
        """Return the given roots, or else the usual folder that has most of the files in `names`.

        A folder that has none of the files also stands for the archives in it.
        """
        if self._given:
            return [root for path in self._given for root in _add_archives(Path(path), names)]
        home = manifest if manifest.is_dir() else manifest.parent
        # Common Voice has clips/. Kaldi's and Lhotse's paths start at the recipe, two levels above data/train.
        folders = home, home / "clips", Path.cwd(), *home.absolute().parents[:2]
        counts = {str(folder): _count_files(folder, names) for folder in folders}
        if any(counts.values()):
            return [max(counts, key=counts.__getitem__)]
        if home.name == "sharded_manifests" and (number := re.fullmatch(r"manifest_(\d+)", manifest.stem)):  # NeMo's
            return [str(home.parent / f"audio_{number[1]}.tar")]
        return _add_archives(home, names)


class _SearchPath:
    """Folders and archives that are searched in order. The time does not grow with the number of archives."""

    def __init__(self, roots: list[Folder]) -> None:
        self._roots = roots
        self._folder_ranks = [rank for rank, root in enumerate(roots) if not isinstance(root, Archive)]
        self._member_ranks: dict[str, int] = {}
        for rank, root in reversed(list(enumerate(roots))):
            if isinstance(root, Archive):
                self._member_ranks.update(dict.fromkeys(root.members, rank))

    def find(self, name: str) -> Location:
        """Return the file's location in the first root that has it, or else in the last root."""
        member = posixpath.normpath(name)
        if self._member_ranks and member not in self._member_ranks:
            recording = _NEMO_SEGMENT.sub("", member)
            member = recording if recording in self._member_ranks else member
        last_rank = self._member_ranks.get(member, len(self._roots) - 1)
        earlier = (rank for rank in self._folder_ranks if rank < last_rank and self._roots[rank].has_file(name))
        root = self._roots[next(earlier, last_rank)]
        return root, member if isinstance(root, Archive) else name


def _locate_by_name(
    utterances: Sequence[Utterance], manifest: Path, given: Sequence[str], *, skip_missing: bool
) -> None:
    """Set each utterance's location to the file with its file name or id, anywhere below the `given` folders.

    The name may lack the suffix, and folders in it are ignored. Without `given`, the manifest's folder is searched.
    Raise DataError if a name is ambiguous, or for missing files as `AudioLocator` does.
    """
    folders = [Path(path).absolute() for path in given or [str(manifest.parent)]]
    files = defaultdict(list)
    for file in (file for folder in folders for file in folder.rglob("[!.]*")):
        if is_audio_name(file.name):
            for name in file.stem, file.name:
                files[unicodedata.normalize("NFC", name)].append(str(file))  # macOS decomposes accents in names.
    root = Folder("/")
    missing = []
    for utterance in utterances:
        name = unicodedata.normalize("NFC", PurePosixPath(utterance.location[1] or utterance.tag).name)
        found = select_audio_names(files.get(name, []))
        if len(found) > 1:
            raise DataError(f"{name!r} may be {found[0]} or {found[1]}. List the paths, or narrow audio_root.")
        if not found:
            missing.append(name)
        utterance.location = root, str(found[0] if found else folders[0] / name)
    if len(missing) == len(utterances):
        raise DataError(
            f"{manifest}: there is no audio file {short_repr(missing[0])} in or below {folders[0]}, "
            "nor any other of the list. "
            "Name their folder with audio_root, or their column with 'columns': {'file': ...}."
        )
    if missing and not skip_missing:
        raise DataError(
            f"{manifest}: there is no audio file {short_repr(missing[0])} in or below {folders[0]}. "
            f"Of {len(utterances)} files, {len(missing)} cannot be found. Set skip_damaged_audio, or correct the list."
        )


def _open_root(path: str) -> Folder:
    if Path(path).is_dir():
        return Folder(path)
    return TarFolder(path) if is_shard(path) else ZipFolder(path)


def _count_files(folder: Path, names: list[str]) -> int:
    return sum(map(Folder(str(folder)).has_file, names))


def _add_archives(path: Path, names: list[str]) -> list[str]:
    """Return `path`, after the archives in it if it is a folder that has none of the files in `names`."""
    if not path.is_dir() or _count_files(path, names):
        return [str(path)]
    return [*map(str, sorted([*path.glob("[!.]*.zip"), *path.glob("[!.]*.tar")])), str(path)]


def _exists(location: Location) -> bool:
    return location[0].has_file(location[1])


def _sample(names: list[str], count: int) -> list[str]:
    """Return at most `count` evenly spaced names."""
    return names[:: math.ceil(len(names) / count)]
