"""From a config's values to the typed options and datasets of a job."""

import dataclasses
from typing import TypeVar

from ritorno.config.loaders import DataOptions, evaluation_loaders, forward_loader, training_loader
from ritorno.config.switches import Switches
from ritorno.config.table import OPTIONS, JobOptions
from ritorno.config.values import Config
from ritorno.dims.behavior import set_version
from ritorno.system.arguments import check_options, parameters
from ritorno.system.errors import ConfigError
from ritorno.system.log import warn_once
from ritorno.train.forward import Forwarding
from ritorno.train.options import CheckpointOptions, ForwardOptions, ModelOptions, TrainOptions, UpdateOptions
from ritorno.train.trainer import Training

Group = TypeVar("Group")


def read_options(config: Config, group: type[Group]) -> Group:
    """One group of the table, checked. None stands for the default."""
    declared = parameters(group)
    given = {name: value for name in declared if (value := config.typed_value(name)) is not None}
    missing = [name for name in declared if name not in given and OPTIONS[name].default is dataclasses.MISSING]
    if missing:
        raise ConfigError(
            "\n".join(f"The config needs `{name}`. {OPTIONS[name].metadata['meaning']}" for name in missing)
        )
    check_options(declared, given, "The config")
    for name, value in given.items():
        lowest = OPTIONS[name].metadata["at_least"]
        if lowest is not None and not callable(value) and value < lowest:
            raise ConfigError(f"{name} is {value}, but must be {lowest} or more.")
    return group(**given)


def apply_behavior(config: Config) -> None:
    """The switches are in force already, through the global config. The version may have been set by a call."""
    read_options(config, Switches)
    if config.typed_value("behavior_version") is not None:
        set_version(read_options(config, JobOptions).behavior_version)


def build_training(config: Config) -> Training:
    model, options, update = (
        read_options(config, ModelOptions),
        read_options(config, TrainOptions),
        read_options(config, UpdateOptions),
    )
    checkpoints, data = read_options(config, CheckpointOptions), read_options(config, DataOptions)
    if not any(
        config.typed_value(name) is not None for name in ("learning_rate", "learning_rates", "dynamic_learning_rate")
    ):
        warn_once("The config sets no learning_rate, so it is 1.0, as in RETURNN.")
    return Training(
        model=model,
        checkpoints=checkpoints,
        update=update,
        options=options,
        data=training_loader(data),
        evaluation=evaluation_loaders(data),
    )


def build_forwarding(config: Config) -> Forwarding:
    model, options = read_options(config, ModelOptions), read_options(config, ForwardOptions)
    checkpoints, data = read_options(config, CheckpointOptions), read_options(config, DataOptions)
    return Forwarding(model=model, checkpoints=checkpoints, options=options, data=forward_loader(data))
