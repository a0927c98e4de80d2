"""What comes before every job: read the config, check it, and set the process up."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ritorno import __version__, compat
from ritorno.cli.overrides import job_arguments
from ritorno.cli.ranks import as_rank, rank_of_job
from ritorno.compat.dialects import runnable
from ritorno.config.build import apply_behavior, build_store, read_options
from ritorno.config.check import check_config
from ritorno.config.load import load_config, new_config
from ritorno.config.table import JobOptions, ReportOptions
from ritorno.config.values import Config, global_config_ctx
from ritorno.report.console import configure_log
from ritorno.report.ranks import log_files_of, quiet_console, watch_of_rank
from ritorno.report.watches import job_watch
from ritorno.system import file_cache
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, did_you_mean
from ritorno.system.log import log, warn_once
from ritorno.system.restarts import join_manager, run_with_restarts
from ritorno.train.pacer import OUT_OF_TIME


def run_job(files: Sequence[str], overrides: Mapping[str, str], tasks: Collection[str], *, traceback: bool) -> int:
    """Returns the exit code. `traceback` is for the processes that a manager starts."""
    is_managed, folder = join_manager(), Path.cwd()
    with loaded_config(files, overrides) as config:
        job, report = read_options(config, JobOptions), read_options(config, ReportOptions)
        rank = rank_of_job(config)
        quiet_console(rank)
        configure_log(dataclasses.replace(report, log=log_files_of(rank, report.log)))
        if job.task not in tasks and not job.task.startswith("config:"):
            raise ConfigError(f"Ritorno does not support the task {job.task!r}. {did_you_mean(job.task, tasks)}")
        if job.use_train_proc_manager and rank.count > 1:
            warn_once("use_train_proc_manager has no effect on several ranks. Give torchrun --max-restarts.")
        elif job.use_train_proc_manager and job.task == "train" and not is_managed:
            command = [sys.executable, "-m", "ritorno", *job_arguments(files, overrides, traceback=traceback)]
            return run_with_restarts(command, folder, build_store(config).progress, (0, OUT_OF_TIME))
        log.info("Ritorno %s: %s %s", __version__, job.task, " ".join(files))
        with as_rank(rank, config, full_traceback=traceback):
            check_config(config)
            set_up_process(config)
            if job.task in tasks:
                with watch_of_rank(partial(job_watch, report)) as watch:
                    importlib.import_module(f"ritorno.cli.{job.task}").run(config, watch)
            else:
                _call(config, job.task.removeprefix("config:"))
    return 0


@contextmanager
def loaded_config(files: Sequence[str], overrides: Mapping[str, Any]) -> Iterator[Config]:
    """The scope in which the files' config is the global one. The check and the Python interface load it so too."""
    compat.activate()
    if "" not in sys.path and not sys.flags.safe_path:
        sys.path.append("")  # so that `ritorno` finds the user's modules that `python -m ritorno` finds
    config = new_config()
    with global_config_ctx(config):
        load_config(config, files, overrides)
        yield runnable(config)


def set_up_process(config: Config) -> None:
    apply_behavior(config)
    job = read_options(config, JobOptions)
    file_cache.configure(job.file_cache_opts or None)
    if job.PYTORCH_CUDA_ALLOC_CONF is not None:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = job.PYTORCH_CUDA_ALLOC_CONF
    if job.use_lovely_tensors:
        try:
            importlib.import_module("lovely_tensors").monkey_patch()
        except ImportError:
            warn_once("use_lovely_tensors has no effect, since the package lovely-tensors is not installed.")
    if job.startup_callback:
        with_keywords(job.startup_callback, "startup_callback", "config")(config=config)


def _call(config: Config, name: str) -> None:
    functions = {key: value for key, value in config.typed_dict.items() if callable(value)}
    if name not in functions:
        raise ConfigError(
            f"task is 'config:{name}', but the config has no such function. {did_you_mean(name, functions)}"
        )
    with_keywords(functions[name], name)()
