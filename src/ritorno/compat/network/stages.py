"""The stages of a training: the runs of epochs that `pretrain` or `get_network` gives the same network."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from ritorno.compat.network.namespace import list_sources
from ritorno.config.config import Config
from ritorno.system.errors import ConfigError, short_repr
from ritorno.system.provenance import get_provenance, set_provenance
from ritorno.system.signatures import Function, adapt_callback, call_with_options

NetworkDict = dict[str, Any]
_MAX_PRETRAIN_STEPS = 1000
_PRETRAIN_OPTIONS = "construction_algo", "repetitions", "copy_output_layer"


class WrapEpochValue:
    """An option of a layer that depends on the epoch of pretraining. `func` gets the keyword `epoch`."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func


class Stage(NamedTuple):
    """The network from `first_epoch` on, and what its entries that start with "#" set.

    `copy_mode` says what a parameter gets from the stage before if its shape has changed: with "subset" the part that
    both have. With "reset", no parameter gets anything.
    """

    first_epoch: int
    network: NetworkDict
    overrides: Mapping[str, Any]
    copy_mode: str | None
    resets_outputs: bool


class Schedule(NamedTuple):
    """The stages in order, and the number of epochs of pretraining."""

    stages: list[Stage]
    num_pretrain_epochs: int


class StagedConfig(Config):
    """A copy of a config, which trains in `stages`."""

    def __init__(self, config: Config) -> None:
        vars(self).update(vars(config), typed_dict=dict(config.typed_dict), command_line=dict(config.command_line))
        self.stages: list[Stage] = []

    def for_stage(self, index: int) -> Config:
        """Return the config that trains one stage, with that stage's "#config". Its rate is in `learning_rates`."""
        stage, result, get_model = self.stages[index], StagedConfig(self), self.typed_value("get_model")
        result.update({name: value for name, value in stage.overrides.items() if name != "learning_rate"})
        result.set(
            "get_model", set_provenance(lambda: get_model(epoch=stage.first_epoch), *get_provenance(get_model) or ())
        )
        return result


def find_stage_index(first_epochs: Sequence[int], epoch: int) -> int:
    """Return the index of the stage that trains `epoch`."""
    return max(sum(first <= epoch for first in first_epochs) - 1, 0)


def read_schedule(config: Config, num_epochs: int) -> Schedule:
    """Return the stages of a config. Raise `ConfigError` if `network`, `pretrain` or `get_network` is invalid."""
    final, get_network = config.typed_value("network"), config.typed_value("get_network")
    networks: list[NetworkDict] = []
    if config.is_true("pretrain"):
        given = config.typed_value("pretrain")
        if not (isinstance(given, Mapping) or given in ("default", True)):
            raise ConfigError(f'pretrain is {short_repr(given)}, but must be a dict or "default".')
        options = {name: config.typed_value(f"pretrain_{name}") for name in _PRETRAIN_OPTIONS}
        options = {name: value for name, value in options.items() if value is not None}
        options |= given if isinstance(given, Mapping) else {}
        networks = call_with_options(_list_pretrain_networks, {**options, "network": _require_dict(final)}, "pretrain")
    num_pretrain_epochs = len(networks)
    if get_network:
        get_network = adapt_callback(get_network, "get_network", "epoch")
        epochs = range(len(networks) + 1, num_epochs + 1)
        networks += [_require_dict(copy.deepcopy(get_network(epoch=epoch))) for epoch in epochs]
    elif not networks:
        networks = [_require_dict(final)]
    stages: list[Stage] = []
    for epoch, network in enumerate(networks, 1):
        layers = _replace_transpositions(
            {name: each for name, each in network.items() if not str(name).startswith("#")}
        )
        overrides = network.get("#config") or {}
        if not (stages and _are_equal([stages[-1].network, stages[-1].overrides], [layers, overrides])):
            stages.append(Stage(epoch, layers, overrides, network.get("#copy_param_mode"), "#reset_outputs" in network))
    return Schedule(stages, num_pretrain_epochs)


def _replace_transpositions(value: Any) -> Any:
    """Return a nest of dicts in which each layer that transposes a shared `W` by a `custom` function says so itself.

    That is how configs tie embeddings. Any other `custom` function stays, and is refused.
    """
    match value:
        case {"reuse_params": {"map": {"W": {"reuse_layer": source, "custom": function}} as entries} as reuse}:
            if not _transposes(function):
                return value
            return value | {
                "reuse_params": {**reuse, "map": {**entries, "W": source}},
                "use_transposed_weights": not value.get("use_transposed_weights"),
            }
        case dict():
            return {key: _replace_transpositions(item) for key, item in value.items()}
    return value


def _transposes(function: Any) -> bool:
    """Return whether a `custom` function of `reuse_params` does nothing but transpose the other layer's `W`."""
    matrix = np.array([[2.0, -3.0, 5.0], [-7.0, 11.0, 13.0]])
    try:
        result = function(reuse_layer=SimpleNamespace(params={"W": matrix}), name="W")
    except Exception:  # It needs more of TensorFlow or of RETURNN.
        return False
    return np.array_equal(result, matrix.T)


def _require_dict(network: Any) -> NetworkDict:
    if not isinstance(network, Mapping) or not network:
        raise ConfigError(f"The config's network is {short_repr(network)}, but must be a dict of layers.")
    return dict(network)


def _list_pretrain_networks(
    *,
    network: Mapping[str, Any],
    construction_algo: Function | Literal["from_output", "no_network_modifications"] = "from_output",
    repetitions: int | Sequence[int] | Mapping[Any, int] | None = None,
    copy_param_mode: Literal["ifpossible", "subset", "reset"] | None = None,
    copy_output_layer: bool | Literal["ifpossible", "subset", "reset"] | None = None,
    output_layers: Sequence[str] = ("output",),
) -> list[NetworkDict]:
    """Return the network of each epoch of pretraining. Its last step is the whole network."""
    if callable(construction_algo):
        steps = _call_construction_algo(construction_algo, network)
    else:
        steps = _remove_layers_from_output(network, output_layers) if construction_algo == "from_output" else []
    steps.append(dict(network))
    if isinstance(repetitions, Mapping):
        by_index = {len(steps) - 1 if key == "final" else key: count for key, count in repetitions.items()}
        counts = [by_index.get(index, by_index.get("default", 1)) for index in range(len(steps))]
    elif not repetitions:
        counts = [1]
    else:
        counts = [repetitions] if isinstance(repetitions, int) else list(repetitions)
    marks: dict[str, Any] = {"#copy_param_mode": copy_param_mode}
    if copy_output_layer in (False, "reset"):
        marks["#reset_outputs"] = True
    networks: list[NetworkDict] = []
    for step, count in zip(steps, itertools.chain(counts, itertools.repeat(counts[-1])), strict=False):
        for _ in range(step.get("#repetition", count)):
            networks.append(marks | _resolve_epoch_values(step, len(networks) + 1))
    return networks


def _call_construction_algo(function: Function, network: Mapping[str, Any]) -> list[NetworkDict]:
    construct = adapt_callback(function, "construction_algo", "idx", "net_dict")
    steps: list[NetworkDict] = []
    for index in range(_MAX_PRETRAIN_STEPS):
        step = construct(idx=index, net_dict=copy.deepcopy(network))
        if not step:
            return steps
        steps.append(_require_dict(step))
    raise ConfigError(f"pretrain's construction_algo has made {len(steps)} networks. It must return None at the end.")


def _remove_layers_from_output(network: Mapping[str, Any], outputs: Sequence[str]) -> list[NetworkDict]:
    """Return ever deeper networks, in which the outputs read the layers that their sources would read."""
    steps: list[NetworkDict] = []
    current = dict(network)
    while removed := {name for output in outputs for name in list_sources(current[output]) if name in current}:
        kept = {name for output in outputs for name in list_sources(current[output])} - removed
        sources = sorted(kept.union(*(list_sources(current[name]) for name in removed)))
        is_trained = any(current[name].get("trainable", True) for name in removed)
        current = {name: options for name, options in current.items() if name not in removed}
        current |= {output: {**current[output], "from": sources} for output in outputs}
        if is_trained and all(name in current for name in sources):
            steps.insert(0, current)
    return steps


def _resolve_epoch_values(value: Any, epoch: int) -> Any:
    if isinstance(value, WrapEpochValue):
        return value.func(epoch=epoch)
    if type(value) is dict:
        return {key: _resolve_epoch_values(item, epoch) for key, item in value.items()}
    return type(value)(_resolve_epoch_values(item, epoch) for item in value) if type(value) in (list, tuple) else value


def _are_equal(a: Any, b: Any) -> bool:
    """Compare two nests, which may hold arrays."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else bool(a == b)
