"""RETURNN's scripts, as Ritorno's commands. The folder that `ritorno returnn-root` writes calls `run_script`.

Each function below takes a script's arguments under their old names, and yields the commands that do its work.
Those get --backup: a workflow manager runs an interrupted job again, and must not be stopped by what that has left.
"""

import argparse
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ritorno.cli.main import main
from ritorno.system.log import warn_once

Commands = Iterator[list[str]]

DEFAULTS = "defaults.config"
_DUMP_TYPES = {"stdout": "values", "print_shape": "shapes", "print_tag": "tags", "numpy": "arrays"}
_DUMP_FILES = {"dump_tag": ("tags", "seq-tags.txt"), "dump_seq_len": ("lengths", "seq-lens.txt")}


def run_script(name: str, root: str | Path, argv: Sequence[str] | None = None) -> int:
    """`name` is the script's path within the folder `root`. Returns the exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    if name == "rnn.py":
        defaults = Path(root, DEFAULTS)
        return main([str(defaults), *words] if words and defaults.exists() else words)
    translate = SCRIPTS[name]
    for command in translate(**vars(_parser(name, translate).parse_args(words))):
        if code := main(command):
            return code
    return 0


def _parser(name: str, translate: Callable[..., Commands]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=Path(name).name, description=f"Stands in for {translate.__doc__}")
    for key, parameter in inspect.signature(translate).parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(key)
            continue
        is_required = parameter.default is parameter.empty
        options: dict[str, Any] = {"required": is_required, "default": None if is_required else parameter.default}
        if parameter.annotation is bool:
            options["action"] = "store_true"
        elif parameter.annotation == Sequence[str]:
            options["nargs"] = "+" if is_required else "*"
        parser.add_argument(*dict.fromkeys([f"--{key}", f"--{key.replace('_', '-')}"]), **options)
    return parser


def _flags(**values: object) -> list[str]:
    """True gives a bare flag, and "" or False none."""
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def _overrides(**values: str) -> list[str]:
    return [f"++{name}={value!r}" for name, value in values.items() if value]


def _idle(**values: object) -> None:
    if names := [f"--{name}" for name, value in values.items() if value]:
        warn_once(f"Ritorno has no need of {', '.join(names)}, so that has no effect.")


def _last(number: str) -> str:
    return "" if number.startswith("-") else number


def _average(
    *, checkpoints: Sequence[str], output_path: str, separator: str = ",", prefix: str = "", postfix: str = ""
) -> Commands:
    """`ritorno average`."""
    names = [name for word in checkpoints for name in (word.split(separator) if separator else [word])]
    yield ["average", *(f"{prefix}{name}{postfix}" for name in names), *_flags(output=output_path, backup=True)]


def _inspect_checkpoint(
    checkpoint: str,
    *,
    key: str = "",
    all_tensors: bool = False,
    stats_only: bool = False,
    stats: bool = False,
    device: str = "",
    mmap: bool = False,
) -> Commands:
    """`ritorno inspect --tensors`."""
    _idle(device=device, mmap=mmap)
    values = bool(key or all_tensors) and not (stats or stats_only)
    yield ["inspect", checkpoint, *_flags(tensors=True, key=key, values=values)]


def _count_parameters(checkpoint: str, *, ignore_prefix: Sequence[str] = ()) -> Commands:
    """`ritorno inspect --depth`."""
    yield ["inspect", checkpoint, "--depth=99", *(f"--ignore={prefix}" for prefix in ignore_prefix)]


def _best_epoch(*, config: str = "", learning_rate_file: str = "", key: str = "", n: str = "") -> Commands:
    """`ritorno best-epoch`."""
    yield ["best-epoch", *filter(None, [learning_rate_file or config]), *_flags(key=key, count=n)]


def _clean(*, config: str = "", cwd: str = "", model: str = "", scores: str = "", dry_run: bool = False) -> Commands:
    """`ritorno clean`."""
    os.chdir(cwd or ".")
    yield [
        "clean",
        *filter(None, [config]),
        *_overrides(model=model, learning_rate_file=scores),
        *_flags(dry_run=dry_run),
    ]


def _export(
    config: str,
    checkpoint: str,
    out_onnx_filename: str,
    *,
    device: str = "cpu",
    verbosity: str = "",
    input_names: str = "",
    output_names: str = "",
) -> Commands:
    """`ritorno export`."""
    _idle(device=device != "cpu", verbosity=verbosity)
    flags = _flags(output=out_onnx_filename, backup=True, input_names=input_names, output_names=output_names)
    yield ["export", config, *_overrides(load=checkpoint), *flags]


def _hdf_dump(source: str, hdf_filename: str, *, start_seq: str = "", end_seq: str = "", epoch: str = "") -> Commands:
    """`ritorno dump --format hdf`."""
    flags = _flags(format="hdf", output=hdf_filename, backup=True, first=start_seq, last=end_seq, epoch=epoch)
    yield ["dump", source, *flags]


def _dump_dataset(
    source: str,
    *,
    dataset: str = "",
    epoch: str = "",
    startseq: str = "",
    endseq: str = "",
    seqtags: str = "",
    get_num_seqs: bool = False,
    type: str = "stdout",
    stdout_limit: str = "",
    verbosity: str = "",
    dump_prefix: str = f"{tempfile.gettempdir()}/returnn.dump-dataset.",
    dump_postfix: str = "",
    key: str = "",
    stats: bool = False,
    dump_stats: str = "",
    max_seq_length: str = "",
    min_seq_length: str = "",
) -> Commands:
    """`ritorno dump`."""
    _idle(verbosity=verbosity)
    data, last = [source, *_flags(dataset=dataset, epoch=epoch)], _last(endseq or ("-1" if seqtags else "10"))
    limits = _flags(first=startseq, last=last, tags=seqtags, max_length=max_seq_length, min_length=min_seq_length)
    if get_num_seqs or (type == "null" and not (stats or dump_stats)):
        yield ["inspect", *data, *_flags(samples="0", most=not get_num_seqs and last.isdecimal() and int(last) + 1)]
        return
    if type != "null":
        kind, file = _DUMP_FILES.get(type, (_DUMP_TYPES.get(type, type), "" if type == "numpy" else None))
        flags = _flags(format=kind, output=file is not None and dump_prefix + file, backup=True, limit=stdout_limit)
        yield ["dump", *data, *limits, *flags, *_flags(key=kind != "tags" and key, postfix=dump_postfix)]
    if stats or dump_stats:
        yield ["dump", *data, *limits, *_flags(format="stats", key=key, output=dump_stats, backup=True)]


def _dump_strings(
    *,
    out: str,
    config: str = "",
    dataset: str = "",
    startseq: str = "",
    endseq: str = "",
    key: str = "",
    verbosity: str = "",
) -> Commands:
    """`ritorno dump --format texts`."""
    _idle(verbosity=verbosity)
    flags = _flags(format="texts", output=out, backup=True, first=startseq, last=_last(endseq), key=key)
    yield ["dump", *([dataset] if dataset else [config, "--dataset=eval"]), *flags]


def _analyze_batches(
    source: str, *, dataset: str = "", epoch: str = "", endseq: str = "", key: str = "", verbosity: str = ""
) -> Commands:
    """`ritorno inspect --batches`."""
    _idle(key=key, verbosity=verbosity)
    most = endseq.isdecimal() and int(endseq) + 1
    yield ["inspect", source, *_flags(batches=True, samples="0", dataset=dataset, epoch=epoch, most=most)]


def _bliss_to_ogg_zip(
    bliss_filename: str,
    *,
    output: str,
    subset_segment_file: str = "",
    no_ogg: bool = False,
    no_conversion: bool = False,
    no_cleanup: bool = False,
    sprint_cache: str = "",
    raw_sample_rate: str = "",
    feat_sample_rate: str = "",
    ffmpeg_loglevel: str = "",
    ffmpeg_acodec: str = "",
    ffmpeg_resample: str = "0",
    number_of_channels: str = "0",
) -> Commands:
    """`ritorno ogg-zip`."""
    _idle(no_cleanup=no_cleanup, ffmpeg_loglevel=ffmpeg_loglevel, raw_sample_rate=raw_sample_rate)
    audio = "none" if no_ogg else "copy" if no_conversion else "encode"
    flags = _flags(output=output, backup=True, segments=subset_segment_file, audio=audio, codec=ffmpeg_acodec)
    flags += _flags(sample_rate=ffmpeg_resample.lstrip("0"), channels=number_of_channels.lstrip("0"))
    yield ["ogg-zip", bliss_filename, *flags, *_flags(features=sprint_cache, frame_rate=feat_sample_rate)]


def _word_error_rate(
    *,
    hyps: str,
    refs: str = "",
    config: str = "",
    dataset: str = "",
    key: str = "",
    out: str = "",
    expect_full: bool = False,
    verbosity: str = "",
) -> Commands:
    """`ritorno score`."""
    _idle(verbosity=verbosity)
    with tempfile.TemporaryDirectory() as folder:
        if not refs:
            refs = f"{folder}/references.py"
            yield from _dump_strings(out=refs, config=config, dataset=dataset, key=key)
        yield ["score", refs, hyps, *_flags(output=out, backup=True, spare_hypotheses=not expect_full)]


SCRIPTS: dict[str, Callable[..., Commands]] = {
    "tools/torch_avg_checkpoints.py": _average,
    "tools/torch_inspect_checkpoint.py": _inspect_checkpoint,
    "tools/torch_count_params_via_checkpoint.py": _count_parameters,
    "tools/get-best-model-epoch.py": _best_epoch,
    "tools/cleanup-old-models.py": _clean,
    "tools/torch_export_to_onnx.py": _export,
    "tools/hdf_dump.py": _hdf_dump,
    "tools/dump-dataset.py": _dump_dataset,
    "tools/dump-dataset-raw-strings.py": _dump_strings,
    "tools/analyze-dataset-batches.py": _analyze_batches,
    "tools/bliss-to-ogg-zip.py": _bliss_to_ogg_zip,
    "tools/calculate-word-error-rate.py": _word_error_rate,
}
