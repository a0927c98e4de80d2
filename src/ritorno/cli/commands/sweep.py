"""`ritorno sweep`: train and score a config with each setting of a grid and with several seeds."""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ritorno.cli.arguments import build_job_arguments, positive_int, split_overrides
from ritorno.jobs.sweep.grid import parse_evaluation, parse_grid
from ritorno.system.errors import ConfigError
from ritorno.system.locks import lock_for_writing
from ritorno.system.log import log
from ritorno.system.secrets import redact

if TYPE_CHECKING:
    from ritorno.jobs.sweep.folder import Sweep
    from ritorno.jobs.sweep.plan import Work

SUMMARY = "train and score a config for a grid of settings and several seeds, and tabulate mean and spread"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", nargs="+", metavar="CONFIG", help="config files with any ++key value, which apply to all runs")
    add(
        "--grid",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="the values to try for a name of the config; several --grid give all combinations",
    )
    add("--seeds", type=positive_int, default=1, metavar="N", help="the runs of each setting; 1 by default")
    add("--output", default="sweep", metavar="FOLDER", help="the folder of the runs and the report; sweep by default")
    add(
        "--score",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="train nothing, and score the trained runs with this override, such as split=test; may be repeated",
    )
    add("--jobs", type=positive_int, default=1, metavar="N", help="the runs at a time, which share cores and GPUs")
    add("--ranks", type=positive_int, metavar="N", help="train each run as N processes, one for each GPU")
    add("--dry-run", action="store_true", help="check the settings and list the work that is left, and write nothing")


def run(arguments: argparse.Namespace) -> int:
    """Run the sweep. Return 1 if one of the requested runs has failed."""
    files, overrides = split_overrides(arguments.config)
    if not files:
        raise ConfigError("The command needs a config file.")
    settings = parse_grid(arguments.grid, arguments.seeds)
    evaluation = parse_evaluation(arguments.score)
    folder = Path(arguments.output).expanduser()

    from ritorno.config.execute import require_config
    from ritorno.jobs.sweep.folder import SWEEP_FILE, Sweep
    from ritorno.jobs.sweep.plan import SweepRequest, plan_sweep

    for file in files:
        require_config(file)
    request = SweepRequest(
        files=files, overrides=overrides, settings=settings, num_seeds=arguments.seeds, evaluation=evaluation
    )
    path = folder / SWEEP_FILE
    is_new = not path.exists()
    lock = lock_for_writing(path.with_suffix(""), "--output")
    with ExitStack() as stack:
        if not (is_new or arguments.dry_run):
            stack.enter_context(lock)
        sweep = Sweep.open(folder, overrides, arguments.ranks)
        work = plan_sweep(sweep, request)
        if arguments.dry_run:
            _list_work(sweep, work, files, arguments)
            return 0
        if is_new:  # Locking creates the folder, which a refused command must not do.
            stack.enter_context(lock)
            if path.exists():
                raise ConfigError(f"Another command has just started a sweep in {folder}. Run this one again.")
        sweep.write()
        return _run_and_report(sweep, work, files, arguments)


def _build_training_arguments(
    sweep: "Sweep", work: "Work", files: Sequence[str], arguments: argparse.Namespace
) -> list[str] | None:
    """Return the arguments of `ritorno` that train a run, or None if it is trained."""
    if work.training is None:
        return None
    ranks = ["--ranks", str(sweep.ranks)] if sweep.ranks > 1 else []
    return ["train", *build_job_arguments(files, work.training, traceback=arguments.traceback), *ranks]


def _list_work(sweep: "Sweep", work: Sequence["Work"], files: Sequence[str], arguments: argparse.Namespace) -> None:
    for each in work:
        if training := _build_training_arguments(sweep, each, files, arguments):
            log.info("To train and score: %s\n    %s", each.run.name, redact(shlex.join(["ritorno", *training])))
        else:
            log.info("To score: %s", each.run.name)
    log.info("Runs with work left: %d", len(work))


def _run_and_report(sweep: "Sweep", work: Sequence["Work"], files: Sequence[str], arguments: argparse.Namespace) -> int:
    from ritorno.jobs.sweep.folder import RunState
    from ritorno.jobs.sweep.processes import run_all, share_devices
    from ritorno.jobs.sweep.summary import build_table, write_sweep_report

    def build_command(each: "Work") -> list[str]:
        keywords = {
            "folder": str(each.run.folder.absolute()),
            "training": _build_training_arguments(sweep, each, files, arguments),
            "files": files,
            "scoring": each.scoring,
            "evaluation": each.evaluation,
            "config_digest": sweep.config_digest,
            "traceback": arguments.traceback,
        }
        return [sys.executable, "-u", "-m", "ritorno.cli.sweep_worker", json.dumps(keywords)]

    try:
        if work:
            log.info("Runs with work left: %d. Each writes a log, such as %s", len(work), work[0].run.log_path)
            run_all(work, build_command, share_devices(min(arguments.jobs, len(work))))
    finally:  # An interrupted sweep shows what it has so far.
        table = build_table(sweep)
        log.info("\n%s", table)
        log.info("Wrote %s", write_sweep_report(sweep, table, sweep.folder / "report.html"))
    return int(any(each.evaluation in RunState.read(each.run.folder).failures for each in work))
