"""The reader of ManifestDataset's files: tables, JSON, Kaldi data folders, Lhotse's manifests and tar shards.

`paths` finds the manifests, and each format's module yields rows. `schema` turns the rows into utterances,
`audio_roots` finds their audio files, and `durations` measures what the manifest does not state.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

from ritorno.data.audio.files import TarFolder
from ritorno.data.sources.manifest import lhotse
from ritorno.data.sources.manifest.audio_roots import AudioLocator
from ritorno.data.sources.manifest.durations import fill_durations
from ritorno.data.sources.manifest.json_lines import is_json, read_json_rows
from ritorno.data.sources.manifest.kaldi import read_kaldi_rows
from ritorno.data.sources.manifest.paths import Manifest, expand_patterns, find_manifests, is_shard
from ritorno.data.sources.manifest.row import ManifestRow
from ritorno.data.sources.manifest.schema import ManifestSchema
from ritorno.data.sources.manifest.table import read_table_rows
from ritorno.data.sources.manifest.web_dataset import read_shard_rows
from ritorno.data.sources.speech import Utterance
from ritorno.system.errors import DataError, format_list, short_repr
from ritorno.system.log import warn_once
from ritorno.text.files import read_text


def read_manifests(
    paths: Sequence[str],
    schema: ManifestSchema,
    audio_roots: Sequence[str],
    *,
    skip_damaged: bool,
    measure_whole_files: bool = True,
) -> list[Utterance]:
    """Return the utterances of manifests. If the schema needs audio, their files are located and durations known.

    Without `measure_whole_files`, only segments are sure to have a duration.
    """

    def measure(found: Iterable[Utterance], path: str) -> None:
        wanted = [utterance for utterance in found if measure_whole_files or utterance.start is not None]
        fill_durations(wanted, Path(path), skip_damaged=skip_damaged)

    locator = AudioLocator(expand_patterns(audio_roots), by_name=schema.by_name, skip_missing=skip_damaged)
    utterances = []
    for are_shards, manifests in groupby(find_manifests(paths), lambda manifest: is_shard(manifest.path)):
        if are_shards:
            # Shards form one list, so `where` need not match in each. A sample's audio is already cut out, and the
            # times in its metadata refer to the recording that it came from.
            found = _read_utterances(list(manifests), schema.without_roles("start", "end"))
            if schema.needs_audio:
                for shard, samples in groupby(found, lambda utterance: utterance.location[0]):
                    measure(samples, shard.path)
            utterances += found
            continue
        for manifest in manifests:
            found = _read_utterances([manifest], schema)
            if schema.needs_audio:
                locator.locate(found, Path(manifest.path))
                measure(found, manifest.path)
            utterances += found
    return utterances


def read_manifest_rows(manifest: Manifest, schema: ManifestSchema) -> Iterator[ManifestRow]:
    """Yield the rows of a manifest in any of the formats."""
    path = manifest.path
    if Path(path).is_dir():
        if schema.needs_file and not Path(path, "wav.scp").exists():
            raise DataError(f"{path} has no wav.scp, so it is not a Kaldi data folder. Give a manifest file.")
        return read_kaldi_rows(Path(path), with_audio=schema.needs_audio, with_text=schema.needs_text)
    if is_shard(path):
        return read_shard_rows(TarFolder(path))
    if path.endswith(".zip"):
        raise DataError(f"{path} is not a manifest. Give it as audio_root, or if it holds its list, to OggZipDataset.")
    text = read_text(path)
    if is_json(text):
        return _convert_json_rows(read_json_rows(text, path), manifest, schema)
    return read_table_rows(text, path, schema)


def _read_utterances(manifests: list[Manifest], schema: ManifestSchema) -> list[Utterance]:
    """Return the utterances of manifests that form one list. Warn of repeated ids and empty texts."""
    origin = format_list([manifest.path for manifest in manifests], 1)
    rows = chain.from_iterable(read_manifest_rows(manifest, schema) for manifest in manifests)
    utterances = schema.make_utterances(rows, origin)
    if repeated := [tag for tag, count in Counter(u.tag for u in utterances).items() if count > 1]:
        warn_once(f"{origin}: {len(repeated)} of its ids are there more than once, such as {short_repr(repeated[0])}.")
    empty = [utterance.tag for utterance in utterances if not utterance.text.strip()]
    if schema.needs_text and empty:
        warn_once(f"{origin}: {len(empty)} of its texts are empty, such as that of {short_repr(empty[0])}.")
    return utterances


def _convert_json_rows(
    rows: Iterator[ManifestRow], manifest: Manifest, schema: ManifestSchema
) -> Iterator[ManifestRow]:
    """Yield the rows, with Lhotse's objects converted to the usual columns."""
    recordings = None
    if manifest.recordings and schema.needs_audio:
        listed = (row for path in manifest.recordings for row in read_json_rows(read_text(path), path))
        recordings = lhotse.index_recordings(listed)
    for row in rows:
        if row.values.get("_skipme"):
            warn_once(f"{manifest.path}: the rows with `_skipme` are left out, as in NeMo.")
        elif manifest.recordings:
            yield lhotse.convert_supervision(row, recordings)
        elif lhotse.is_cut(row.values):
            yield lhotse.convert_cut(row, with_audio=schema.needs_audio, with_text=schema.needs_text)
        elif lhotse.is_recording(row.values):
            if schema.needs_text:
                raise row.make_error("a Lhotse recording has no text. Give the file of its supervisions too.")
            yield lhotse.convert_recording(row)
        elif lhotse.is_supervision(row.values) and schema.needs_file and "file" not in schema.match_columns(row.values):
            raise row.make_error("a Lhotse supervision names no audio file. Give the file of its recordings too.")
        else:
            yield row
