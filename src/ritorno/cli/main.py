"""`ritorno [COMMAND] CONFIG [++key value ...]`. Until a job starts, nothing heavy is imported."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ritorno import __version__
from ritorno.report.console import logging_to_console
from ritorno.system.allocator import tune_allocator
from ritorno.system.errors import ConfigError, closest
from ritorno.system.log import log
from ritorno.system.signals import Terminated, handling_signals

# Each is a module of this package with a function `run(config)`.
COMMANDS = {
    "train": "train the config's model, or go on from its last checkpoint",
    "forward": "run a trained model over forward_data, and hand the outputs to forward_callback",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0, 1 after an error, 2 for wrong arguments, 130 after Ctrl-C, 143 after SIGTERM."""
    parser = _parser()
    try:
        words, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
    except ConfigError as error:
        parser.error(str(error))
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        parser.error(f"there is no flag {unknown[0]}. An option of the config is set as in: ++device cpu")
    files = arguments.config
    if files[0] in COMMANDS:
        overrides["task"] = files.pop(0)
        if not files:
            parser.error("the command needs a config file")
    elif not Path(files[0]).exists() and (close := closest(files[0], COMMANDS, 0.75)):
        parser.error(f"{files[0]!r} is neither a command nor a file. Did you mean {close!r}?")

    tune_allocator()
    with logging_to_console(), handling_signals():
        try:
            from ritorno.cli.job import run_job

            run_job(files, overrides, COMMANDS)
        except KeyboardInterrupt as stop:
            cause = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
            log.error("Interrupted by %s. The same command goes on from the last saved epoch.", cause.name)
            return 128 + cause
        except Exception as error:
            if arguments.traceback:
                raise
            from ritorno.report.failure import describe_failure

            log.error("%s", describe_failure(error))
            return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    commands = "".join(f"  {name:9}{meaning}\n" for name, meaning in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="ritorno",
        usage="ritorno [COMMAND] CONFIG [++key value ...]",
        description=f"Train and run sequence models.\n\ncommands (by default, the config's `task`):\n{commands}",
        epilog="++key value overrides a name in the config, as in: ritorno config.py ++num_epochs 20",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("config", nargs="+", metavar="CONFIG", help="a Python file of any name; several run in turn")
    parser.add_argument("--traceback", action="store_true", help="on an error, show Python's whole traceback")
    parser.add_argument("-V", "--version", action="version", version=f"ritorno {__version__}")
    return parser


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    words, overrides, rest = [], {}, iter(argv)
    for word in rest:
        if not word.startswith("++"):
            words.append(word)
            continue
        key, equals, value = word[2:].partition("=")
        overrides[key] = value if equals else next(rest, "++")
        if overrides[key].startswith("++") or not key.isidentifier():
            raise ConfigError(f"{word} needs the form ++key value")
    return words, overrides
