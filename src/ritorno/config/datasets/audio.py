"""Builders of the datasets that read audio. The keyword parameters of each are the options of its class."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from ritorno.config.datasets.augment import AugmentSpec, read_augmentation
from ritorno.config.datasets.context import Cleaners, Files, VocabularySpec, read_cleaners, read_paths, read_vocabulary
from ritorno.data.audio.extract import ExtractAudioFeatures
from ritorno.data.audio.files import Folder
from ritorno.data.encoding import TextEncoder
from ritorno.data.source import Source
from ritorno.data.sources.librispeech import LibriSpeechSource, find_parts, read_part
from ritorno.data.sources.manifest import read_manifests
from ritorno.data.sources.manifest.paths import is_manifest_path
from ritorno.data.sources.manifest.schema import ManifestSchema, select_splits
from ritorno.data.sources.ogg_zip import OggZipArchive, read_ogg_zip
from ritorno.data.sources.speech import SpeechSource, Utterance
from ritorno.data.tags import ListedTags, read_tags, select_listed
from ritorno.system.errors import ConfigError, format_list
from ritorno.system.file_cache import cf
from ritorno.system.log import warn_once
from ritorno.system.signatures import call_with_options
from ritorno.text.cleaners import apply_cleaners
from ritorno.text.files import FilePath

T = TypeVar("T")
AudioSpec = Mapping[str, Any] | None


def build_ogg_zip(
    *,
    path: Files,
    audio: AudioSpec,
    targets: VocabularySpec,
    targets_post_process: Cleaners = None,
    content_name: str | Sequence[str] | None = None,
    resolve_symlink_for_name: bool = False,
    zip_audio_files_have_name_as_prefix: bool = True,
    use_cache_manager: bool = False,
    segment_file: FilePath | None = None,
    fixed_random_subset: float | None = None,
    fixed_random_subset_seed: int = 42,
    skip_damaged_audio: bool = False,
    augment: AugmentSpec = None,
) -> Source:
    """Build the source of an `OggZipDataset`: zip files with audio and a list of utterances."""
    features = read_features(audio)
    augmentation = read_augmentation(augment, features)
    encoder = _build_encoder(targets, targets_post_process)
    paths = read_paths("path", path)
    archives = _list_archives(paths, content_name, resolve_symlink_for_name, zip_audio_files_have_name_as_prefix)
    if use_cache_manager:
        archives = [archive if archive.unpacked else replace(archive, path=cf(archive.path)) for archive in archives]
    utterances = [utterance for archive in archives for utterance in read_ogg_zip(archive, with_audio=bool(features))]
    utterances = _sample_subset(
        _filter_by_segments(utterances, segment_file, paths), fixed_random_subset, fixed_random_subset_seed
    )
    return SpeechSource(
        utterances,
        features,
        encoder,
        origin=format_list(paths, 1),
        skip_damaged=skip_damaged_audio,
        augmentation=augmentation,
    )


def build_manifest(
    *,
    path: Files,
    audio: AudioSpec,
    targets: VocabularySpec,
    targets_post_process: Cleaners = None,
    audio_root: Files | None = None,
    find_audio_by_name: bool = False,
    columns: Mapping[str, str | None] | None = None,
    where: Mapping[str, Any] | None = None,
    segment_file: FilePath | None = None,
    exclude_segment_file: FilePath | None = None,
    fixed_random_subset: float | None = None,
    fixed_random_subset_seed: int = 42,
    skip_damaged_audio: bool = False,
    augment: AugmentSpec = None,
) -> Source:
    """Build the source of a `ManifestDataset`: manifests or tar shards with audio files and their transcripts."""
    features = read_features(audio)
    augmentation = read_augmentation(augment, features)
    encoder = _build_encoder(targets, targets_post_process)
    schema = ManifestSchema(
        columns or {}, where or {}, needs_audio=bool(features), needs_text=bool(encoder), by_name=find_audio_by_name
    )
    paths = read_paths("path", path)
    roots = read_paths("audio_root", audio_root) if audio_root else []
    utterances = read_manifests(paths, schema, roots, skip_damaged=skip_damaged_audio)
    if exclude_segment_file:
        tags = ListedTags.from_strings([utterance.tag for utterance in utterances], format_list(paths, 1))
        utterances = [utterances[row] for row in np.flatnonzero(read_tags(exclude_segment_file).find(tags) < 0)]
    if segment_file:  # The user has chosen the rows, whatever their splits.
        utterances = [replace(utterance, split="") for utterance in utterances]
    utterances = _sample_subset(
        _filter_by_segments(utterances, segment_file, paths), fixed_random_subset, fixed_random_subset_seed
    )
    return SpeechSource(
        utterances,
        features,
        encoder,
        origin=format_list(paths, 1),
        skip_damaged=skip_damaged_audio,
        augmentation=augmentation,
    )


def build_librispeech(
    *,
    path: FilePath,
    prefix: str,
    audio: AudioSpec,
    orth_post_process: Cleaners = None,
    targets: VocabularySpec | Literal["bpe", "chars"] = None,
    chars: Mapping[str, Any] | None = None,
    bpe: Mapping[str, Any] | None = None,
    use_zip: bool = False,
    use_ogg: bool = False,
    use_cache_manager: bool = False,
    fixed_random_subset: float | None = None,
    seq_tag_format: str = "%(subdir)s-%(speaker)i-%(chapter)i-%(seq)04i",
    skip_damaged_audio: bool = False,
    augment: AugmentSpec = None,
) -> Source:
    """Build the source of a `LibriSpeechCorpus`, from the corpus's folders or zip files."""
    features = read_features(audio)
    augmentation = read_augmentation(augment, features)
    encoder = _build_encoder(read_librispeech_targets(targets, chars, bpe), None)
    cleaners = read_cleaners(orth_post_process)
    path = os.fspath(path)
    suffix = ".flac.ogg" if use_ogg else ".flac"
    found: list[tuple[str, Utterance]] = []
    for name, part in find_parts(path, prefix, use_zip=use_zip).items():
        location = cf(part) if use_zip and use_cache_manager else part
        found += [(name, each) for each in read_part(name, location, seq_tag_format, suffix)]
    found = _sample_subset(found, fixed_random_subset, 42)
    for _, utterance in found:
        utterance.text = apply_cleaners(utterance.text, cleaners)
    return LibriSpeechSource(
        found, features, encoder, origin=path, skip_damaged=skip_damaged_audio, augmentation=augmentation
    )


def read_librispeech_targets(targets: Any, chars: AudioSpec, bpe: AudioSpec) -> VocabularySpec:
    """Return the vocabulary options of a `LibriSpeechCorpus`, which has them in `targets`, `chars` or `bpe`."""
    given = {"targets": None if isinstance(targets, str) else targets, "chars": chars, "bpe": bpe}
    names = [name for name, options in given.items() if options is not None]
    if len(names) > 1 or (isinstance(targets, str) and names != [targets]):
        raise ConfigError("LibriSpeechCorpus takes its vocabulary's options in one of 'targets', 'chars' and 'bpe'.")
    if chars is None and bpe is None:
        return targets
    return {"class": "BytePairEncoding" if chars is None else "CharacterTargets", **(chars or bpe or {})}


def require_training_rows(source: Source) -> None:
    """Raise a `ConfigError` if a manifest mixes rows of a training split with rows of a dev or test split."""
    splits = source.splits if isinstance(source, SpeechSource) else ()
    training, held_out = select_splits("train", splits), select_splits("dev", splits) + select_splits("test", splits)
    if training and held_out:
        raise ConfigError(
            f"The training would also learn from the rows of the split {held_out[0]!r}. "
            f"List the splits to train on, as in 'where': {{'split': {training}}}."
        )


def list_input_utterances(paths: Sequence[Path]) -> list[Utterance]:
    """Return an utterance without a text for each audio file in `paths`, and then those that its manifests list."""
    names = list(dict.fromkeys(map(str, paths)))
    working_dir = Folder(".")
    files = [Utterance(name, "", (working_dir, name)) for name in names if not is_manifest_path(name)]
    schema = ManifestSchema({}, {}, needs_audio=True, needs_text=False)
    return files + read_manifests(list(filter(is_manifest_path, names)), schema, [], skip_damaged=False)


def _list_archives(
    paths: list[str], given: str | Sequence[str] | None, resolve: bool, has_prefix: bool
) -> list[OggZipArchive]:
    """Return the archives in `paths`. A folder is an unpacked zip, and NAME.txt.gz replaces the list in NAME.zip."""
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
    if unmatched := listings.keys() - {name for _, name, _ in zips}:
        raise ConfigError(
            f"path has {listings[min(unmatched)]}, but no {min(unmatched)}.zip whose list it could replace."
        )
    return [
        OggZipArchive(path, name, f"{name}/" if has_prefix else "", listings.get(name), unpacked)
        for path, name, unpacked in zips
    ]


def read_features(audio: AudioSpec) -> ExtractAudioFeatures | None:
    """Return the feature extractor for the option `audio`, or `None` if the dataset reads no audio."""
    if audio and "random_state" in audio:
        raise ConfigError("The audio option 'random_state' is not supported in a dataset. Set fixed_random_seed.")
    return None if audio is None else call_with_options(ExtractAudioFeatures, audio, "audio")


def _build_encoder(targets: VocabularySpec, cleaners: Cleaners) -> TextEncoder | None:
    if targets is None and cleaners:
        warn_once("targets_post_process has no effect without targets.")
    return None if targets is None else TextEncoder(read_vocabulary(targets), cleaners=read_cleaners(cleaners))


def _filter_by_segments(
    utterances: list[Utterance], segment_file: FilePath | None, paths: list[str]
) -> list[Utterance]:
    if not segment_file:
        return utterances
    tags = ListedTags.from_strings([utterance.tag for utterance in utterances], format_list(paths, 1))
    return [utterances[row] for row in np.flatnonzero(select_listed(tags, segment_file))]


def _sample_subset(items: list[T], size: float | None, seed: int) -> list[T]:
    """Return a random subset of `items`. `size` is a count, or a fraction if it is below 1."""
    if not 0 <= (size or 0) < sys.maxsize or not 0 <= seed < 2**32:
        raise ConfigError("fixed_random_subset must be a count or a fraction, and its seed between 0 and 2**32 - 1.")
    if not size or not items:
        return items
    count = int(len(items) * size if size < 1 else size)
    if not count:
        raise ConfigError(f"fixed_random_subset={size} leaves none of the {len(items)} sequences. Raise it.")
    return [items[row] for row in np.random.RandomState(seed).permutation(len(items))[:count]]


CLASSES: dict[str, Callable[..., Source]] = {
    "LibriSpeechCorpus": build_librispeech,
    "ManifestDataset": build_manifest,
    "OggZipDataset": build_ogg_zip,
}
