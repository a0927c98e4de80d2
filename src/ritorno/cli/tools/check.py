"""`ritorno check`"""

import argparse
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ritorno.cli.overrides import split_overrides
from ritorno.system.allocator import importing_for_good, tune_allocator
from ritorno.system.errors import ConfigError
from ritorno.system.log import log
from ritorno.system.read_only import read_only

if TYPE_CHECKING:
    from ritorno.check.findings import Findings

SUMMARY = "find a config's mistakes in seconds, and estimate its cost; it writes nothing"
SECONDS = 4.0
SKIPPABLE = "gradients", "padding"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="+", metavar="CONFIG", help="as for a job, with any ++key value; ++task search checks that task"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=SECONDS,
        help=f"how long to read the training data (default: {SECONDS:g}); inf reads all of epoch 1",
    )
    parser.add_argument(
        "--skip", action="append", choices=SKIPPABLE, default=[], help="accept unused parameters, or a padding leak"
    )


def run(arguments: argparse.Namespace) -> int:
    files, overrides = split_overrides(arguments.config)
    tune_allocator()
    findings = check(files, overrides, seconds=arguments.seconds, skip=arguments.skip)
    log.log(logging.ERROR if findings.problems else logging.INFO, "%s", findings)
    return int(bool(findings.problems))


def check(files: Sequence[str], overrides: Mapping[str, Any], *, seconds: float, skip: Collection[str]) -> "Findings":
    """A config that fails as it loads raises its error, since nothing else can be checked."""
    if not files:
        raise ConfigError("The check needs a config file.")
    if not seconds >= 0 or set(skip) - set(SKIPPABLE):
        raise ConfigError(f"seconds must be 0 or more, and skip among {SKIPPABLE}. They are {seconds} and {skip}.")
    with importing_for_good():
        from ritorno.check.run import Check
        from ritorno.cli.job import loaded_config, set_up_process

    with read_only(), loaded_config(files, overrides) as config:
        return Check(config, seconds=seconds, skip=skip).run(set_up_process)
