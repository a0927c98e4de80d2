"""The overrides that give a run of a sweep its own files and its own random numbers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ritorno.config.build import read_options
from ritorno.config.config import Config
from ritorno.config.loaders import DataOptions
from ritorno.config.options import ReportOptions
from ritorno.jobs.sweep.folder import Run
from ritorno.jobs.sweep.grid import Setting, make_file_name
from ritorno.runtime.options import ModelOptions

RESERVED_OPTIONS = {
    *("task", "model", "learning_rate_file", "metrics_file", "log", "dry_run", "torch_profile"),
    *("search_input", "search_output_file", "search_replace_output"),
}
"""The options that the sweep sets for each run."""
SEED_OPTIONS = "random_seed", "dataset_random_seed_offset"

# An epoch's order is seeded with its number plus the offset. With offsets of 0, 1 and 2, the runs would share orders.
_OFFSET_PER_SEED = 1_000_003


@dataclass(frozen=True)
class RunOverrides:
    """Builds the overrides of each run, from the values that the config has for one setting."""

    random_seed: int
    dataset_offset: int | None
    online_shuffle_batches: Any
    report: ReportOptions

    @classmethod
    def from_config(cls, config: Config) -> Self:
        seed = read_options(config, ModelOptions).random_seed
        data, report = read_options(config, DataOptions), read_options(config, ReportOptions)
        return cls(seed, data.dataset_random_seed_offset, data.online_shuffle_batches, report)

    def get_dataset_offset(self, seed: int) -> int:
        return (self.dataset_offset or 0) + _OFFSET_PER_SEED * (seed - 1)

    def for_training(self, run: Run) -> dict[str, str]:
        """Return the overrides of a training. Seed 1 keeps the config's seeds, so it equals `ritorno train`."""
        folder = run.folder.absolute()  # The config may change the working directory.
        values: dict[str, Any] = {
            "model": folder / "model",
            "learning_rate_file": folder / "learning_rates",
            "metrics_file": True,
            "log": None,  # The sweep writes all output of the run to its log.
            "dry_run": False,
            "torch_profile": False,
        }
        if run.seed > 1:
            values["random_seed"] = self.random_seed + run.seed - 1
            values["dataset_random_seed_offset"] = self.get_dataset_offset(run.seed)
            if shuffle := self.online_shuffle_batches:
                options = dict(shuffle) if isinstance(shuffle, Mapping) else {"buffer_size": shuffle}
                seed = (options.get("seed") or 0) + _OFFSET_PER_SEED * (run.seed - 1)
                values["online_shuffle_batches"] = options | {"seed": seed}
        if self.report.use_tensorboard:
            values["tensorboard_opts"] = {**(self.report.tensorboard_opts or {}), "log_dir": folder / "tensorboard"}
        if self.report.wandb_opts is not None:
            shared = {key: value for key, value in self.report.wandb_opts.items() if key != "id"}
            values["wandb_opts"] = shared | {"name": run.name}
        return {**run.setting, **{name: _format_value(value) for name, value in values.items()}}

    def for_scoring(self, run: Run, evaluation: Setting) -> dict[str, str]:
        """Return the overrides of the search or the evaluation, which must use the run's own weights."""
        output = run.folder.absolute() / f"{make_file_name(evaluation) or 'search'}.hypotheses"
        values: dict[str, Any] = {
            "load": None,  # In a config that trains, it names the initial weights.
            "load_epoch": -1,
            "search_input": None,
            "search_output_file": output,
            "search_replace_output": True,
        }
        # Each run is scored on the same data, also where a dataset is random.
        values["dataset_random_seed_offset"] = self.dataset_offset
        return {
            **self.for_training(run),
            **{name: _format_value(value) for name, value in values.items()},
            **evaluation,
        }


def _format_value(value: object) -> str:
    """Return the text of an override: a path as it is, and any other value as a Python literal."""
    return str(value) if isinstance(value, Path) else repr(json.loads(json.dumps(value, default=str)))
