"""The training set and the dev set of a speech project, from a manifest of recordings and their transcripts."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ritorno.data.audio.files import TarFolder, is_audio_name
from ritorno.data.sources.manifest import read_manifest_rows, read_manifests
from ritorno.data.sources.manifest.paths import find_manifests
from ritorno.data.sources.manifest.schema import ManifestSchema, normalize_column_name, select_splits
from ritorno.data.sources.speech import UNDECODABLE_MESSAGE, Utterance
from ritorno.new.columns import guess_columns
from ritorno.new.project import (
    NewProject,
    choose_dev_items,
    encode_lines,
    format_dataset_options,
    is_unsegmented,
    require_training_data,
)
from ritorno.new.speakers import choose_dev_speakers
from ritorno.system.errors import DataError, short_repr
from ritorno.system.log import warn_once
from ritorno.text import normalize_transcript

_SPLIT_COLUMNS = "split", "set", "subset", "partition"


@dataclass(frozen=True)
class Subset:
    """The training or the dev set. `options` has the options of its ManifestDataset."""

    utterances: list[Utterance]
    options: dict[str, object]


@dataclass(frozen=True)
class SpeechCorpus:
    """A training set and a dev set. `project` has the lists of ids that they need, and a summary of them."""

    project: NewProject
    manifest: Path
    train: Subset
    dev: Subset

    def format_values(self) -> dict[str, object]:
        """Return the values "train", "dev" and "metric" of a config's template."""
        return {
            "train": format_dataset_options(self.train.options, self.manifest),
            "dev": format_dataset_options(self.dev.options, self.manifest),
            "metric": "cer" if is_unsegmented(each.text for each in self.dev.utterances) else "wer",
        }


def add_character_vocabulary(corpus: SpeechCorpus) -> list[str]:
    """Add the file "characters.vocab" for the normalised transcripts to the project, and return its characters."""
    utterances = *corpus.train.utterances, *corpus.dev.utterances
    characters = sorted(set().union(*(normalize_transcript(each.text) for each in utterances)))
    labels = {label: index for index, label in enumerate(["<unk>", *characters])}
    corpus.project.files["characters.vocab"] = json.dumps(labels, ensure_ascii=False, indent=0).encode()
    return characters


def read_speech_corpus(
    manifest: Path, dev_manifest: Path | None, audio: Path | None, given_columns: Mapping[str, str]
) -> SpeechCorpus:
    """Read the user's manifests. A project's config reads them in place, so rows added later are used.

    `audio` is the folder of the recordings, and `given_columns` maps roles to column names.
    """
    if is_audio_name(manifest.name):
        raise DataError(f"{manifest} is a recording. Give a table with a column of files and a column of transcripts.")
    project = NewProject(manifest=manifest)
    columns = guess_columns(manifest, given_columns)
    column, splits = _count_splits(manifest, columns)
    for_training = select_splits("train", splits)
    if len(splits) > 1 and not for_training:
        raise DataError(
            f"{manifest}: the column {column!r} has {short_repr(sorted(splits))}, "
            "so it is unclear which rows to train on. "
            "Call those 'train', and those of the dev set 'dev'."
        )
    listed = _read_subset(manifest, audio, columns, column, for_training)
    train = replace(listed, utterances=list(filter(_has_transcript, listed.utterances)))
    if not train.utterances:
        raise DataError(f"{manifest} has no transcripts. Name their column, as in: --column text=NAME")
    num_untranscribed = len(listed.utterances) - len(train.utterances)

    for_dev = select_splits("dev", splits) if for_training and not dev_manifest else []
    if dev_manifest:
        dev = _read_dev_manifest(dev_manifest, audio, given_columns)
    elif for_dev:
        dev = _read_subset(manifest, audio, columns, column, for_dev)
    else:
        dev = _hold_out_dev(project, train, manifest)
    if not any(map(_has_transcript, dev.utterances)):
        raise DataError(f"{dev_manifest or manifest}: the dev set has no transcripts. Fill them in.")
    train = _exclude_dev(project, train, dev)
    require_training_data(train.utterances, manifest)

    minutes = sum(each.duration or 0 for each in train.utterances) / 60
    project.summary = (
        f"{len(train.utterances):,} recordings ({minutes:,.0f} min) to train on, "
        f"{len(dev.utterances):,} {'as the dev set' if dev_manifest or for_dev else 'held out'}."
    )
    project.summary += _describe_dev_speakers(train, dev)
    if num_untranscribed:
        project.summary += f" {num_untranscribed:,} rows without a transcript are left out."
    unused = sorted(splits.keys() - {*for_training, *for_dev})
    if for_training and unused:
        project.summary += (
            f" {sum(splits[each] for each in unused):,} rows with {short_repr(unused)} as {column!r} are left out."
        )
    return SpeechCorpus(project, manifest, train, dev)


def _has_transcript(utterance: Utterance) -> bool:
    return bool(normalize_transcript(utterance.text))


def _read_dev_manifest(path: Path, audio: Path | None, given_columns: Mapping[str, str]) -> Subset:
    """Read the rows of the dev split, or else those of the test split, or else all rows."""
    columns = guess_columns(path, given_columns)
    column, splits = _count_splits(path, columns)
    return _read_subset(path, audio, columns, column, select_splits("dev", splits) or select_splits("test", splits))


def _count_splits(path: Path, columns: Mapping[str, str]) -> tuple[str, Counter[str]]:
    """Return the name of the column of splits, and the number of rows in each split.

    Both are empty if there is none.
    """
    found = defaultdict[str, Counter[str]](Counter)
    for manifest in find_manifests([str(path)]):
        for record in read_manifest_rows(manifest, ManifestSchema(columns, {}, needs_audio=False, needs_text=False)):
            for column, value in record.values.items():
                if normalize_column_name(column) in _SPLIT_COLUMNS:
                    found[column][str(value)] += 1
    for column, values in found.items():
        if normalize_column_name(column) == "split" or select_splits("train", values):  # The other names are ambiguous.
            return column, values
    return "", Counter()


def _read_subset(
    path: Path, audio: Path | None, columns: Mapping[str, str], column: str, splits: Collection[str]
) -> Subset:
    """Read the rows that have one of `splits` in `column`, or all rows if it is empty. Drop those without audio."""
    where = {column: list(splits)} if splits else {}
    roots = [str(audio.absolute())] if audio else []
    options: dict[str, object] = {"path": str(path.absolute()), "columns": dict(columns), "where": where}
    try:
        schema = ManifestSchema(columns, where, needs_audio=True, needs_text=True)
        found = read_manifests([str(path)], schema, roots, skip_damaged=True)
        folders = dict.fromkeys(each.location[0] for each in found)
        if any(isinstance(folder, TarFolder) for folder in folders):  # Shards are many, and are found again.
            options["audio_root"] = roots
        else:
            options["audio_root"] = list(dict.fromkeys(str(Path(folder.path).absolute()) for folder in folders))
    except DataError:  # A spreadsheet may name its recordings without their folders or suffixes.
        schema = ManifestSchema(columns, where, needs_audio=True, needs_text=True, by_name=True)
        found = read_manifests([str(path)], schema, roots, skip_damaged=True)
        options |= {"audio_root": roots, "find_audio_by_name": True}
    lost = [each for each in found if not each.duration]
    if len(lost) == len(found):
        raise DataError(f"{path}: {UNDECODABLE_MESSAGE.format(short_repr(lost[0].location[1]))}")
    if lost:
        warn_once(f"{path}: the audio of {len(lost)} rows is missing or damaged, such as {short_repr(lost[0].tag)}.")
    return Subset([each for each in found if each.duration], options)


def _identify_recording(utterance: Utterance) -> tuple[Path, float, int | None]:
    """Return a key that is equal for rows of the same recording, whatever their ids and their paths to it are."""
    folder, name = utterance.location
    start = round((utterance.start or 0) * utterance.speed, 1)  # Copies at other speeds are the same recording.
    return Path(folder.path, name).resolve(), start, utterance.channel


def _identify_speaker(utterance: Utterance) -> str:
    """Return a key that is equal for rows of the same speaker, or an empty string if the speaker is unknown."""
    if utterance.speaker == utterance.tag:  # This is how Kaldi's utt2spk says that the speaker is unknown.
        return ""
    return utterance.speaker.casefold()


def _hold_out_dev(project: NewProject, whole: Subset, origin: Path) -> Subset:
    """Return a dev set of whole speakers, or else of random recordings. Add the list of its ids to the project."""
    rows = [(each, _identify_recording(each)) for each in whole.utterances]
    seconds = {recording: each.duration or 0 for each, recording in rows}
    by_speaker = defaultdict(set)
    for each, recording in rows:
        if speaker := _identify_speaker(each):
            by_speaker[speaker].add(recording)
    chosen = choose_dev_speakers(by_speaker, seconds) or choose_dev_items(seconds, origin)
    tags = dict.fromkeys(each.tag for each, recording in rows if recording in chosen)
    project.files["dev.ids"] = encode_lines(list(tags))
    own = [each for each in whole.utterances if each.tag in tags]
    return Subset(own, whole.options | {"segment_file": "dev.ids"})


def _exclude_dev(project: NewProject, train: Subset, dev: Subset) -> Subset:
    """Return `train` without the recordings of `dev`."""
    in_dev = set(map(_identify_recording, dev.utterances))
    tags = dict.fromkeys(each.tag for each in train.utterances if _identify_recording(each) in in_dev)
    if not tags:
        return train
    if "dev.ids" not in project.files:
        warn_once(
            f"{len(tags):,} recordings, such as {short_repr(next(iter(tags)))}, are in the dev set, and not trained on."
        )
    project.files["dev.ids"] = encode_lines(list(tags))
    rest = [each for each in train.utterances if each.tag not in tags]
    return Subset(rest, train.options | {"exclude_segment_file": "dev.ids"})


def _describe_dev_speakers(train: Subset, dev: Subset) -> str:
    """Return a sentence on whether the dev set's speakers are new to the model, or nothing if they are unknown."""
    speakers = set(map(_identify_speaker, dev.utterances)) - {""}
    if not speakers:
        return ""
    if speakers.isdisjoint(map(_identify_speaker, train.utterances)):
        return f" The dev set has {len(speakers):,} of the speakers, on whom the model is not trained."
    return " The dev set shares speakers with the training set, so expect more errors on new speakers."
