"""What comes before every command: read the config, check it, and set the process up."""

import importlib
import sys
from collections.abc import Collection, Mapping, Sequence

from ritorno import __version__, compat
from ritorno.config.build import apply_behavior, read_options
from ritorno.config.check import check_config
from ritorno.config.load import load_config, new_config
from ritorno.config.table import JobOptions
from ritorno.config.values import global_config_ctx
from ritorno.report.console import configure_log
from ritorno.system.errors import ConfigError, did_you_mean
from ritorno.system.log import log


def run_job(files: Sequence[str], overrides: Mapping[str, str], commands: Collection[str]) -> None:
    compat.activate()
    if "" not in sys.path and not sys.flags.safe_path:
        sys.path.append("")  # so that `ritorno` finds the user's modules that `python -m ritorno` finds
    config = new_config()
    with global_config_ctx(config):
        trees = load_config(config, files, overrides)
        job = read_options(config, JobOptions)
        configure_log(job.log, job.log_verbosity)
        if job.task not in commands:
            raise ConfigError(f"Ritorno does not support the task {job.task!r}. {did_you_mean(job.task, commands)}")
        log.info("Ritorno %s: %s %s", __version__, job.task, " ".join(files))
        check_config(config, trees)
        apply_behavior(config)
        importlib.import_module(f"ritorno.cli.{job.task}").run(config)
