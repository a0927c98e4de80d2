"""`ritorno new`: start a project from the user's recordings or text."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ritorno.cli.arguments import parse_assignments, reword_manifest_errors
from ritorno.new.project import CONFIG, NewProject, require_new_project
from ritorno.new.sizes import LM_SIZES, SPEECH_SIZES, TRANSLATION_SIZES
from ritorno.system.errors import ConfigError
from ritorno.system.log import log

if TYPE_CHECKING:
    from ritorno.new.speech_corpus import SpeechCorpus

SUMMARY = "write a config and a vocabulary for your own recordings or text"
_FILES_BY_KIND = {"speech": ["MANIFEST"], "translation": ["SOURCE", "TARGET"], "lm": ["TEXT"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind", choices=list(_FILES_BY_KIND), help="speech recognition, translation, or a language model"
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder for the config and the checkpoints")
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="speech: a manifest, such as a CSV of files and transcripts; translation: source and target; lm: a text",
    )
    parser.add_argument(
        "--dev",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="the dev set's files; by default a part of the data is held out",
    )
    parser.add_argument(
        "--audio", type=Path, metavar="DIR", help="speech: the folder of the recordings, if not near the manifest"
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help="speech: the column of the file, text, id, speaker, channel, start, end or duration, if not the usual",
    )
    parser.add_argument(
        "--size",
        choices=list(SPEECH_SIZES),
        help="the model and its training: small (the default) for a CPU, medium or large for one GPU",
    )
    parser.add_argument(
        "--model", choices=["ctc", "transducer", "attention"], help="speech: the kind of model, by default ctc"
    )
    parser.add_argument(
        "--streaming", action="store_true", help="speech: a model that also recognises speech while it is spoken"
    )
    parser.add_argument("--characters", action="store_true", help="speech: the labels are characters, not subwords")
    parser.add_argument(
        "--from",
        dest="source",
        metavar="MODEL",
        help="fine-tune this pretrained model: an id on the Hugging Face Hub, or a folder",
    )
    parser.add_argument(
        "--llm", metavar="MODEL", help="speech with --from: put this language model behind that model's encoder"
    )
    parser.add_argument("--lora", action="store_true", help="with --from: train small LoRA adapters, not the weights")
    parser.add_argument(
        "--language",
        metavar="CODE",
        help="with Whisper: the spoken language, by default detected; with NLLB and the like: SOURCE,TARGET",
    )
    parser.add_argument(
        "--prefix",
        default="",
        metavar="TEXT",
        help='translation with --from: text before each source, such as "translate English to German: " for T5',
    )


def run(arguments: argparse.Namespace) -> None:
    kind, config = arguments.kind, arguments.folder / CONFIG
    num_files = len(_FILES_BY_KIND[kind])
    if len(arguments.files) != num_files or len(arguments.dev) not in (0, num_files):
        files = " ".join(_FILES_BY_KIND[kind])
        raise ConfigError(f"The number of files is wrong. The form is: ritorno new {kind} DIR {files} [--dev {files}]")
    require_new_project(arguments.folder)
    _check_options(arguments)
    if arguments.source:
        project = _make_fine_tuning_project(arguments)
        project.write(f"pretrained_{kind}", arguments.folder)
    else:
        project = _make_project(arguments)
        project.write(kind, arguments.folder)
    name, page = shlex.quote(str(config)), shlex.quote(str(arguments.folder / "report.html"))
    searches = [] if kind == "speech" else [f"search {name}"]  # A speech training searches after each epoch.
    is_pretrained = arguments.source and not arguments.llm  # A speech LLM's projector is new.
    baseline = [f"search {name}  # the pretrained model, before any training"] if is_pretrained else []
    commands = *baseline, f"check {name}", f"train {name}", *searches, f"report {name} --output {page}"
    log.info("Wrote %s: %s Next:%s", config, project.summary, "".join(f"\n  ritorno {each}" for each in commands))


def _check_options(arguments: argparse.Namespace) -> None:
    """Raise `ConfigError` for an option that does not apply to this project."""
    if arguments.kind != "speech" and (arguments.audio or arguments.column):
        raise ConfigError("--audio and --column are for speech.")
    if arguments.kind != "speech" and (arguments.model or arguments.streaming or arguments.characters):
        raise ConfigError("--model, --streaming and --characters are for speech.")
    from_scratch = [f"--{name}" for name in ("size", "model", "streaming", "characters") if getattr(arguments, name)]
    if arguments.source and from_scratch:
        raise ConfigError(f"{from_scratch[0]} is for a model that is trained from scratch. Remove it, or --from.")
    if arguments.streaming and arguments.model == "attention":
        raise ConfigError(
            "--streaming does not work with --model attention, whose decoder needs the whole recording. "
            "Use --model ctc or transducer."
        )
    num_languages = {"speech": 1, "translation": 2, "lm": 0}[arguments.kind]
    if arguments.language and len(arguments.language.split(",")) != num_languages:
        raise ConfigError(
            f"--language is {arguments.language!r}, but takes one code for speech, and SOURCE,TARGET for translation."
        )
    if arguments.llm and not (arguments.kind == "speech" and arguments.source):
        raise ConfigError("--llm is for speech, and needs an encoder. Name one with --from.")
    if arguments.llm and arguments.language:
        raise ConfigError("--language has no use with --llm. Name the language in the config's prompt.")
    if arguments.kind != "translation" and arguments.prefix:
        raise ConfigError("--prefix is for translation.")
    if not arguments.source and (arguments.lora or arguments.language or arguments.prefix):
        raise ConfigError("--lora, --language and --prefix are for a pretrained model. Name one with --from.")


def _make_project(arguments: argparse.Namespace) -> NewProject:
    from ritorno.new.speech import make_speech_project
    from ritorno.new.text import make_text_project, read_text_corpus

    size = arguments.size or "small"
    if arguments.kind == "speech":
        corpus, settings = _read_speech_corpus(arguments), SPEECH_SIZES[size]
        if arguments.characters:
            settings = replace(settings, max_subwords=0)
        return make_speech_project(corpus, settings, arguments.model or "ctc", streaming=arguments.streaming)
    sizes = TRANSLATION_SIZES if arguments.kind == "translation" else LM_SIZES
    return make_text_project(read_text_corpus(arguments.files, arguments.dev), sizes[size])


def _make_fine_tuning_project(arguments: argparse.Namespace) -> NewProject:
    from ritorno.new import pretrained_speech, pretrained_text
    from ritorno.new.fine_tuning import FineTuning
    from ritorno.new.text import read_text_corpus
    from ritorno.pretrained import Repository

    languages = {}
    if arguments.kind == "translation" and arguments.language:
        languages = dict(zip(("src_lang", "tgt_lang"), arguments.language.split(","), strict=True))
    tuning = FineTuning(Repository(arguments.source, tokenizer_options=languages), arguments.lora)
    tuning.require_kind(arguments.kind)
    if arguments.llm:
        return pretrained_speech.make_llm_project(_read_speech_corpus(arguments), tuning, Repository(arguments.llm))
    if arguments.kind == "speech":
        return pretrained_speech.make_project(_read_speech_corpus(arguments), tuning, arguments.language)
    return pretrained_text.make_project(read_text_corpus(arguments.files, arguments.dev), tuning, arguments.prefix)


def _read_speech_corpus(arguments: argparse.Namespace) -> "SpeechCorpus":
    from ritorno.new.speech_corpus import read_speech_corpus

    columns = parse_assignments("--column", "ROLE=NAME, such as text=Transcript", arguments.column)
    if columns.get("text") == "":
        raise ConfigError("--column text= names no column, but a training needs transcripts. Use --column text=NAME.")
    with reword_manifest_errors():
        return read_speech_corpus(arguments.files[0], next(iter(arguments.dev), None), arguments.audio, columns)
