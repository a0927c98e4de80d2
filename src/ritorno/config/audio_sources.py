"""The options of the datasets that read audio, and the Source that each builds."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ritorno.config.source_options import Cleaners, Files, VocabularySpec, read_cleaners, read_paths, read_vocabulary
from ritorno.data.audio import AudioReader
from ritorno.data.encoding import TextEncoder
from ritorno.data.source import Source
from ritorno.data.sources.ogg_zip import Archive, OggZipSource
from ritorno.system.arguments import call_with_options
from ritorno.system.errors import ConfigError
from ritorno.system.log import warn_once
from ritorno.text.files import FilePath


def ogg_zip(
    *,
    path: Files,
    audio: Mapping[str, Any] | None,
    targets: VocabularySpec,
    targets_post_process: Cleaners = None,
    content_name: str | Sequence[str] | None = None,
    resolve_symlink_for_name: bool = False,
    zip_audio_files_have_name_as_prefix: bool = True,
    segment_file: FilePath | None = None,
    fixed_random_subset: float | None = None,
    fixed_random_subset_seed: int = 42,
) -> Source:
    if not 0 <= (fixed_random_subset or 0) < sys.maxsize or not 0 <= fixed_random_subset_seed < 2**32:
        raise ConfigError("fixed_random_subset must be a count or a share, and its seed lie between 0 and 2**32 - 1.")
    if targets is None and targets_post_process:
        warn_once("targets_post_process has no effect without targets.")
    archives = _archives(
        read_paths("path", path), content_name, resolve_symlink_for_name, zip_audio_files_have_name_as_prefix
    )
    return OggZipSource(
        archives,
        None if audio is None else _audio_reader(audio),
        None
        if targets is None
        else TextEncoder(read_vocabulary(targets), cleaners=read_cleaners(targets_post_process)),
        segment_file=segment_file,
        subset=fixed_random_subset,
        subset_seed=fixed_random_subset_seed,
    )


def _archives(paths: list[str], given: str | Sequence[str] | None, resolve: bool, prefixed: bool) -> list[Archive]:
    names = [given] * len(paths) if given is None or isinstance(given, str) else given
    if len(names) != len(paths):
        raise ConfigError(f"content_name has {len(names)} names, but path has {len(paths)} files.")
    zips, listings = [], {}
    for path, name in zip(paths, names, strict=True):
        file_name = (Path(path).resolve() if resolve else Path(path)).name
        if Path(path).is_dir():
            zips.append((str(Path(path).parent), file_name, True))
        elif file_name.endswith(".txt.gz"):
            listings[name or file_name.removesuffix(".txt.gz")] = path
        else:
            zips.append((path, name or Path(file_name).stem, False))
    if strays := listings.keys() - {name for _, name, _ in zips}:
        raise ConfigError(f"path has {listings[min(strays)]}, but no {min(strays)}.zip whose list it could replace.")
    return [
        Archive(path, name, f"{name}/" if prefixed else "", listings.get(name), unpacked)
        for path, name, unpacked in zips
    ]


def _audio_reader(audio: Mapping[str, Any]) -> AudioReader:
    options = dict(audio)
    for option in ("with_delta", "random_permute", "raw_ogg_opts"):
        if options.pop(option, None):
            raise ConfigError(f"RETURNN's audio option {option!r} is not supported yet.")
    return call_with_options(AudioReader, options, "audio")


CLASSES: dict[str, Callable[..., Source]] = {"OggZipDataset": ogg_zip}
