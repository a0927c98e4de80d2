"""The options of the datasets that read files, and the Source that each builds."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ritorno.data.audio import AudioReader
from ritorno.data.encoding import TextEncoder
from ritorno.data.order import Curriculum
from ritorno.data.source import Source
from ritorno.data.sources.corpus import CorpusSource
from ritorno.data.sources.hdf import HdfSource
from ritorno.data.sources.lines import LineIndex
from ritorno.data.sources.ogg_zip import Archive, OggZipSource
from ritorno.data.tags import ListedTags, read_tags
from ritorno.system.arguments import call_with_options
from ritorno.system.errors import ConfigError, DataError, brief
from ritorno.system.log import warn_once
from ritorno.text import Vocabulary
from ritorno.text.files import FilePath
from ritorno.text.label_files import read_labels
from ritorno.text.literals import read_dict
from ritorno.text.symbols import Spelling, SymbolTable

Files = FilePath | Sequence[FilePath]
LateFile = FilePath | Callable[[], FilePath] | None
Cleaner = str | Callable[[str], str]
Cleaners = Cleaner | Sequence[Cleaner] | None
VocabularySpec = Mapping[str, Any] | Vocabulary | None

_END, _UNKNOWN = "[END]", "[UNKNOWN]"


def hdf(*, files: Files) -> Source:
    return HdfSource(_paths("files", files))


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
        _paths("path", path), content_name, resolve_symlink_for_name, zip_audio_files_have_name_as_prefix
    )
    return OggZipSource(
        archives,
        None if audio is None else _audio_reader(audio),
        None if targets is None else TextEncoder(_vocabulary(targets), cleaners=_cleaners(targets_post_process)),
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


def curricula(epoch_wise_filter: Mapping[Any, Mapping[str, Any]]) -> tuple[Curriculum, ...]:
    def read_stage(*, max_mean_len: float | None = None) -> float | None:
        return max_mean_len

    stages = []
    for epochs, options in epoch_wise_filter.items():
        match epochs:
            case (int() | None as first, int() | None as last):
                span = range(first or 1, sys.maxsize if last in (None, -1) else (last or 0) + 1)
            case _:
                span = range(0)
        if not span:
            raise ConfigError(f"epoch_wise_filter's keys must be (first epoch, last epoch), not {brief(epochs)}.")
        if max_mean_len := call_with_options(read_stage, options, "epoch_wise_filter"):
            stages.append(Curriculum(span, max_mean_len))
    return tuple(sorted(stages, key=lambda stage: (stage.epochs.start, stage.epochs.stop)))


def corpus(
    *,
    corpus_file: Files | Callable[[], Files],
    skip_empty_lines: bool = True,
    seq_list_file: Files | None = None,
    tag_prefix: str | None = None,
    orth_post_process: Cleaners = None,
    orth_vocab: VocabularySpec = None,
    orth_symbols_file: LateFile = None,
    orth_symbols_map_file: LateFile = None,
    orth_replace_map_file: LateFile = None,
    word_based: bool = False,
    word_end_symbol: str | None = None,
    seq_end_symbol: str | None = _END,
    unknown_symbol: str | None = _UNKNOWN,
    auto_replace_unknown_symbol: bool = False,
    parse_orth_opts: Mapping[str, Any] | None = None,
    error_on_invalid_seq: bool = True,
    add_delayed_seq_data: bool = False,
    delayed_seq_data_start_symbol: str = "[START]",
    dtype: Any = None,
) -> Source:
    symbols_file = orth_symbols_file or orth_symbols_map_file
    if sum(map(bool, (orth_vocab, orth_symbols_file, orth_symbols_map_file))) != 1:
        raise ConfigError("LmDataset needs exactly one of orth_vocab, orth_symbols_file and orth_symbols_map_file.")
    if symbols_file:
        space = word_end_symbol if word_end_symbol and not word_based else None
        postfix = [symbol for symbol in (space, seq_end_symbol) if symbol is not None]
        options = {"word_based": word_based, "postfix": postfix, **(parse_orth_opts or {})}
        replacements = _replacements(_called(orth_replace_map_file), word_based) if orth_replace_map_file else {}
        vocab: Vocabulary = SymbolTable(
            os.fspath(symbols_path := _called(symbols_file)),
            read_labels(symbols_path, with_ids=not orth_symbols_file),
            call_with_options(Spelling, options, "parse_orth_opts"),
            replacements | ({" ": [space]} if space else {}),
            space or " ",
            stand_in=([] if unknown_symbol is None else [unknown_symbol]) if auto_replace_unknown_symbol else None,
        )
    else:
        vocab = _vocabulary(orth_vocab)
        unused = {
            "orth_replace_map_file": orth_replace_map_file,
            "word_based": word_based,
            "word_end_symbol": word_end_symbol,
            "seq_end_symbol": seq_end_symbol not in (None, _END),
            "unknown_symbol": unknown_symbol not in (None, _UNKNOWN),
            "auto_replace_unknown_symbol": auto_replace_unknown_symbol,
            "parse_orth_opts": parse_orth_opts,
        }
        for option in filter(unused.get, unused):
            warn_once(f"LmDataset's option {option!r} has no effect with orth_vocab, whose own options decide.")

    start_id = vocab.label_to_id(delayed_seq_data_start_symbol, None) if add_delayed_seq_data else None
    if add_delayed_seq_data and start_id is None:
        raise ConfigError(
            f"delayed_seq_data_start_symbol is {delayed_seq_data_start_symbol!r}. Set it to a label of the vocabulary."
        )
    if seq_list_file and tag_prefix:
        warn_once("LmDataset's option 'tag_prefix' has no effect with seq_list_file.")
    encoder = TextEncoder(vocab, _id_dtype(dtype, vocab), _cleaners(orth_post_process), not error_on_invalid_seq)
    files = [LineIndex(path, skip_blank=skip_empty_lines) for path in _paths("corpus_file", _called(corpus_file))]
    lists = [read_tags(path) for path in _paths("seq_list_file", seq_list_file)] if seq_list_file else []
    if len(lists) > 1 and (counts := list(map(len, lists))) != (lines := list(map(len, files))):
        raise DataError(f"The files of seq_list_file have {counts} tags, but those of corpus_file have {lines} lines.")
    tags = ListedTags.joined(lists) if lists else tag_prefix or "line-"
    return CorpusSource(files, encoder, tags=tags, delay_with=start_id)


def _replacements(path: FilePath, word_based: bool) -> dict[str, Sequence[str]]:
    table = read_dict(path)
    for symbol, text in table.items():
        if not isinstance(text, str):
            raise DataError(f"{os.fspath(path)}: {brief(symbol)} must be replaced by a string, not by {brief(text)}.")
    return {symbol: Spelling(word_based=word_based).split(text) for symbol, text in table.items()}


def _id_dtype(dtype: Any, vocab: Vocabulary) -> str:
    largest = max([vocab.num_labels - 1, *vocab.seq_postfix])
    if not dtype:
        return next(name for name in ("int8", "uint8", "int32", "int64") if largest <= np.iinfo(name).max)
    try:
        if largest <= np.iinfo(dtype).max:
            return np.dtype(dtype).name
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"dtype must be an integer type that holds the id {largest}, like 'int32', not {brief(dtype)}.")


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


_NAMED_CLEANERS: dict[str, list[Callable[[str], str]]] = {
    "lowercase": [str.lower],
    "collapse_whitespace": [_collapse_whitespace],
    "basic_cleaners": [str.lower, _collapse_whitespace],
}


def _cleaners(spec: Cleaners) -> list[Callable[[str], str]]:
    cleaners: list[Callable[[str], str]] = []
    for cleaner in [] if not spec else [spec] if isinstance(spec, str) or callable(spec) else spec:
        if isinstance(cleaner, str) and cleaner not in _NAMED_CLEANERS:
            raise ConfigError(
                f"The text post-processor {brief(cleaner)} is not supported yet. "
                f"Give a function, or one of {', '.join(_NAMED_CLEANERS)}."
            )
        cleaners += _NAMED_CLEANERS[cleaner] if isinstance(cleaner, str) else [cleaner]
    return cleaners


def _vocabulary(spec: Any) -> Vocabulary:
    return spec if isinstance(spec, Vocabulary) else Vocabulary.create_vocab(**spec)


def _called(value: Any) -> Any:
    return value() if callable(value) and not isinstance(value, os.PathLike) else value


def _paths(option: str, files: Any) -> list[str]:
    listed = files if isinstance(files, list | tuple) else [files]
    if not listed or not all(isinstance(file, FilePath) for file in listed):
        raise ConfigError(f"{option} must be a path or a list of paths, not {brief(files)}.")
    return [os.fspath(file) for file in listed]
