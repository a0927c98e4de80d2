"""The translation of a config with a `network` into an ordinary config."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ritorno.checkpoint.options import CheckpointOptions
from ritorno.compat.network import steps
from ritorno.compat.network.extern_data import read_extern_data, select_extern_data, translate_batching
from ritorno.compat.network.forward import HdfOutputs
from ritorno.compat.network.graph import NOISE_OPTIONS, NetworkSettings
from ritorno.compat.network.model import Plan
from ritorno.compat.network.optimizers import FLAGS, translate_optimizer
from ritorno.compat.network.stages import Schedule, Stage, StagedConfig, find_stage_index, read_schedule
from ritorno.compat.network.weights import find_tensorflow_start, translate_preloads
from ritorno.config.config import Config
from ritorno.config.loaders import DataOptions
from ritorno.system.errors import ConfigError, did_you_mean, short_repr
from ritorno.system.log import warn_once
from ritorno.system.provenance import set_provenance
from ritorno.system.signatures import adapt_callback, get_keyword_parameters

_TRANSLATED = [
    "network",
    "get_network",
    "use_tensorflow",
    "backend",
    "behavior_version",
    "num_inputs",
    "num_outputs",
    "pretrain",
    "pretrain_learning_rate",
    "use_learning_rate_control_always",
    "optimizer_epsilon",
    "momentum",
    "search_output_layer",
    "forward_output_layer",
    "forward_batch_size",
    "output_file",
]
_UNSUPPORTED = [
    "chunking_variance",
    "ctc_prior_file",
    "dataset_pipeline",
    "decouple_constraints",
    "distributed_tf",
    "enforce_min_len1",
    "eval_output_file",
    "eval_output_file_per_seq",
    "eval_use_train_flag",
    "extra_updates",
    "forward_override_hdf_output",
    "forward_use_search",
    "gradient_nan_inf_filter",
    "horovod_scale_lr",
    "inc_seq_length",
    "init_new_network_callback",
    "init_train_epoch_posthook",
    "load_ignore_missing_vars",
    "max_pad_size",
    "pretrain_greedy",
    "reinit_network_each_epoch",
    "reset_updater_vars_mod_step",
    "search_train_network_layers",
    "seq_drop",
    "shuffle_batches",
    "train_in_eval",
    "use_horovod",
    "use_last_best_model",
]
_NO_EFFECT = [
    "check_unsupported_device",
    "debug_add_check_numerics_ops",
    "debug_save_updater_vars",
    "debug_shell_in_runner",
    "deterministic_train",
    "multiprocessing",
    "optimize_move_layers_out",
    "optimizer_use_locking",
    "save_epoch1_initial_model",
    "store_metadata_mod_step",
    "store_tf_profile",
    "tf_run_options",
    "update_on_device",
]
# What "#config" may set: the data, and the options that a new `Trainer` reads again.
_STAGE_OPTIONS = {
    *get_keyword_parameters(DataOptions),
    *("learning_rate", "accum_grad_multiple_step", "gradient_clip", "gradient_clip_global_norm", "gradient_noise"),
}


def translate_config(config: Config) -> StagedConfig:
    """Return a new, ordinary config. `config` is not changed, since it holds the globals of the user's functions.

    What is wrong or unsupported is raised when a job starts, so that `ritorno check` lists it with all other problems.
    """
    result = StagedConfig(config)
    for name in (*_TRANSLATED, *FLAGS, *_UNSUPPORTED):
        result.typed_dict.pop(name, None)
        result.command_line.pop(name, None)
    translator = _Translator(config)
    result.update(translator.translate())
    result.stages = translator.stages
    if translator.problems:
        result.set("startup_callback", functools.partial(_refuse, "\n".join(dict.fromkeys(translator.problems))))
        result.set("get_model", functools.partial(_refuse, "The network is not built until those problems are fixed."))
    return result


def _refuse(message: str) -> None:
    raise ConfigError(message)


class _Translator:
    """Computes the ordinary options, and collects the `problems` of all parts."""

    def __init__(self, config: Config) -> None:
        self._config, self._task = config, config.value("task", "train")
        self._target = config.value("target", "classes")
        self._searches = self._task == "search" or config.is_true("search_each_epoch")
        self._num_epochs = config.int("num_epochs", None) or CheckpointOptions.num_epochs
        self.problems: list[str] = []
        self.stages: list[Stage] = []
        self._schedule = Schedule([], 0)

    @contextmanager
    def _collect_errors(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.problems += str(error).splitlines()

    def translate(self) -> dict[str, Any]:
        config = self._config
        for name in filter(config.is_true, _UNSUPPORTED):
            self.problems.append(f"{name} = {short_repr(config.typed_value(name))}: Ritorno does not support it.")
        if names := list(filter(config.is_true, _NO_EFFECT)):
            warn_once(f"{', '.join(names)}: no effect, since Ritorno runs no TensorFlow.")
        options: dict[str, Any] = {"train_step": steps.train_step, "extern_data": {}, "optimizer": {"class": "sgd"}}
        if self._task == "train":
            with self._collect_errors():
                options["optimizer"] = translate_optimizer(config)
        with self._collect_errors():
            options |= find_tensorflow_start(config, self._num_epochs)
        if self._searches:
            options |= self._translate_search()
        with self._collect_errors():
            self._schedule = read_schedule(config, max(self._num_epochs, config.int("load_epoch", None) or 0))
            options |= self._translate_networks()
        with self._collect_errors():
            options |= translate_batching(config.typed_dict, options["extern_data"])
            for stage in self._schedule.stages:
                overrides = {**stage.overrides, **translate_batching(stage.overrides, options["extern_data"])}
                self.stages.append(stage._replace(overrides=overrides))
        if self._task == "train":
            with self._collect_errors():
                options |= self._translate_rates()
        elif not config.is_true("chunk_eval"):
            options["chunking"] = None
        return options

    def _translate_networks(self) -> dict[str, Any]:
        """Check the network of each stage, and return the options that depend on them."""
        config, stages = self._config, self._schedule.stages
        search_layer = config.value("search_output_layer", "output") if self._searches else None
        output = config.value("forward_output_layer", "output") if self._task == "forward" else search_layer
        noise = {name: config.typed_value(name) for name in NOISE_OPTIONS}
        settings = NetworkSettings(
            extern_data=read_extern_data(config),
            default_input=config.value("default_input", "data"),
            target=self._target,
            behavior_version=config.int("behavior_version", None) or 0,
            outputs=[output] if output else [],
            **noise,
        )
        current = stages[find_stage_index([stage.first_epoch for stage in stages], self._num_epochs)]
        needed_stages = stages if self._task == "train" else [current]
        plans = {}
        for stage in needed_stages:
            with self._collect_errors():
                _check_overrides(stage)
                if self._task == "train":
                    _check_gradient_noise(config, stage)
            with self._collect_errors():
                plans[stage.first_epoch] = Plan(stage.network, settings, search_layer)
        if len(plans) < len(needed_stages):
            return {}
        plan, networks = plans[current.first_epoch], {stage.first_epoch: stage.network for stage in stages}
        get_model = functools.partial(steps.build_model, networks, vars(settings), search_layer)
        options = {
            "get_model": set_provenance(get_model, "network", list(networks.items()), settings.behavior_version, noise),
            "extern_data": select_extern_data(settings, list(plans.values()), self._task),
            "preload_from_files": translate_preloads(config, plan),
        }
        if self._task == "forward":
            options |= self._translate_forward(plan, str(output))
        elif plan.dumps:
            warn_once(f'The layer {plan.dumps[0].name!r} has no effect: hdf_dump only writes in the task "forward".')
        if self._task == "train":
            options |= _translate_error_measure(config, plan)
        is_loop = current.network.get(search_layer or "", {}).get("class") == "rec"
        if is_loop and config.typed_value("search_output_file_format") == "py":
            options["search_output_file_format"] = "n_best"  # RETURNN writes the whole beam, unless a layer decides.
        return options

    def _translate_search(self) -> dict[str, Any]:
        config = self._config
        return {
            "search_step": steps.search_step,
            "search_target": config.typed_value("search_target", self._target),
            "search_data": config.typed_value("search_data", "eval" if config.is_true("eval") else "dev"),
        }

    def _translate_forward(self, plan: Plan, layer: str) -> dict[str, Any]:
        config = self._config
        file = config.typed_value("output_file")
        if not (file or plan.dumps or config.is_true("forward_callback")):
            raise ConfigError('The task "forward" needs output_file, the HDF file to write.')
        callback = config.typed_value("forward_callback") or functools.partial(
            HdfOutputs, {layer: file} if file else {}
        )
        size = config.typed_value("forward_batch_size") or config.typed_value("batch_size_dev")
        return {"forward_step": steps.forward_step, "forward_callback": callback, "batch_size_dev": size}

    def _translate_rates(self) -> dict[str, Any]:
        """Return `learning_rates` with the rates of pretraining and those in "#config"."""
        config, (stages, num_pretrain_epochs) = self._config, self._schedule
        schedule = config.typed_value("dynamic_learning_rate")
        used_names = schedule.__code__.co_names if inspect.isfunction(schedule) else ()
        if schedule and (not callable(schedule) or {"tf", "tensorflow"} & set(used_names)):
            raise ConfigError(
                "dynamic_learning_rate is written for TensorFlow. Write it as a function of the numbers "
                "global_train_step and learning_rate."
            )
        given = config.typed_value("learning_rates") or {}
        rates = dict(given if isinstance(given, Mapping) else enumerate(given, 1))
        ends = [*(stage.first_epoch for stage in stages[1:]), self._num_epochs + 1]
        for stage, end in zip(stages, ends, strict=False):
            if "learning_rate" in stage.overrides:
                rates |= dict.fromkeys(range(stage.first_epoch, end), stage.overrides["learning_rate"])
        if num_pretrain_epochs and not config.is_true("use_learning_rate_control_always"):
            rate = config.float("learning_rate", 1.0)
            rates |= dict.fromkeys(range(1, num_pretrain_epochs + 1), config.float("pretrain_learning_rate", rate))
            rates[num_pretrain_epochs + 1] = rate
        options: dict[str, Any] = {"learning_rates": rates or None}
        if schedule:  # RETURNN also passes its network, which a plain function of numbers does not need.
            call = adapt_callback(schedule, "dynamic_learning_rate", "network", "global_train_step", "learning_rate")
            options["dynamic_learning_rate"] = set_provenance(
                lambda global_train_step, learning_rate: call(
                    network=None, global_train_step=global_train_step, learning_rate=learning_rate
                ),
                schedule,
            )
        return options


def _check_overrides(stage: Stage) -> None:
    if unknown := [name for name in stage.overrides if name not in _STAGE_OPTIONS]:
        raise ConfigError(f'"#config" cannot set {unknown[0]!r} in Ritorno. {did_you_mean(unknown[0], _STAGE_OPTIONS)}')
    if stage.copy_mode not in (None, "ifpossible", "subset", "reset"):
        raise ConfigError(f'"#copy_param_mode" is {stage.copy_mode!r}, but must be "ifpossible", "subset" or "reset".')


def _check_gradient_noise(config: Config, stage: Stage) -> None:
    """Refuse noise together with clipping by norm. The noise's norm is large, so the updates would be far smaller."""
    names = "gradient_noise", "gradient_clip_global_norm"
    if all(stage.overrides.get(name, config.is_true(name)) for name in names):
        raise ConfigError(
            "gradient_clip_global_norm counts gradient_noise in Ritorno, but not under TensorFlow. Set one to 0."
        )


def _translate_error_measure(config: Config, plan: Plan) -> dict[str, Any]:
    """Return the names of the scores that Newbob follows, where RETURNN has "dev_score_ctc" or "dev_error".

    RETURNN's names follow ours, so that the epochs that it has trained still count.
    """
    names = sorted(node.name for node in plan.loss_nodes)
    if config.value("learning_rate_control", "constant") == "constant" or not names:
        return {}
    main = min(names, key=lambda name: (name != "output", not name.startswith("output/output"), "output" not in name))
    measures = []
    for measure in config.list("learning_rate_control_error_measure", ["dev_score"]):
        match = re.fullmatch(r"(.+?)_(score|error)(?:_(.+?))?(:exp)?", measure)
        if not match:
            measures.append(measure)
            continue
        dataset, kind, layer, exp = match.groups("")
        if not layer or (layer == "output" and layer not in names):
            layer = main
        loss = f"{layer}:error" if kind == "error" else layer
        measures += [f"{dataset}_loss_{loss}{exp}", f"{dataset}_{kind}_{layer}{exp}"]
        if layer == main:  # RETURNN does not name the layer of its only score.
            measures.append(f"{dataset}_{kind}{exp}")
    return {"learning_rate_control_error_measure": measures}
