"""The table of config options. Reading, checking, suggestions after a typo and the manual all come from it."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal

from ritorno.config.loaders import DataOptions
from ritorno.config.switches import Switches
from ritorno.dims import behavior
from ritorno.system.options import option
from ritorno.train.options import CheckpointOptions, ForwardOptions, ModelOptions, TrainOptions, UpdateOptions


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The job"""

    task: str = option('`"train"` or `"forward"`. The commands of the same names set it.', "train")
    backend: Literal["torch"] = option("PyTorch is the only one.", "torch")
    behavior_version: int = option(
        f"Which fixes to the numerics apply, from {behavior.OLDEST} to {behavior.NEWEST}. "
        "Keep it for an old model, and take the newest for a new one.",
        behavior.OLDEST,
    )
    log: str | PathLike[str] | Sequence[str | PathLike[str]] | None = option(
        "Files that the log is also added to.", None
    )
    log_verbosity: int | Sequence[int] = option("0 logs errors, 1 also warnings, 2 or 3 progress, 4 or 5 details.", 3)


GROUPS = JobOptions, ModelOptions, DataOptions, TrainOptions, UpdateOptions, CheckpointOptions, ForwardOptions, Switches
OPTIONS = {field.name: field for group in GROUPS for field in dataclasses.fields(group)}


def takes(name: str, kind: type) -> bool:
    """Whether an option's declared type includes `kind`."""
    return name in OPTIONS and kind in (OPTIONS[name].type, *typing.get_args(OPTIONS[name].type))


def _each(reasons: Mapping[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in reasons.items() for name in names.split() if name not in OPTIONS}


# RETURNN's other options. Those that would change the result are refused, and the others are reported once.

REFUSED = _each(
    {
        "Ritorno runs PyTorch configs only, not TensorFlow's": "network use_tensorflow pretrain",
        "RETURNN refuses it under PyTorch too; use gradient_clip_global_norm": """
            gradient_clip_norm gradient_clip_avg_norm grad_clip grad_norm_to_clip_to_zero maximize_grad_norm
            gradient_nan_inf_filter""",
        "Ritorno does not support it yet": """
            chunking context_window dataset_random_seed_offset default_float_dtype dry_run gradient_noise inf_value
            learning_rate_control load_model_post_hooks num_allowed_consec_invalid_gradient_steps
            online_shuffle_batches packed_batch_cost packed_batch_cost_dev packed_batch_cost_train packed_batch_size
            packed_batch_size_dev packed_batch_size_train packed_tensors preload_from_files rf_batch_norm_distributed
            rf_use_mask_BatchNorm rf_use_mask_conv rf_use_mask_pool rf_use_mask_stft shuffle_frames_of_nseqs start_batch
            start_epoch startup_callback torch_batching torch_distributed use_dummy_datasets window""",
    }
)

NO_EFFECT = _each(
    {
        "all checkpoints are kept": "cleanup_old_models apply_cleanup_old_models_to_optim_states",
        "the learning rate does not react to scores": """
            learning_rate_control_error_measure learning_rate_control_min_num_epochs_per_new_lr
            learning_rate_control_relative_error_relative_lr learning_rate_decay learning_rate_growth min_learning_rate
            newbob_error_threshold newbob_learning_rate_decay newbob_learning_rate_growth newbob_multi_num_epochs
            newbob_multi_update_interval newbob_relative_error_div_by_old newbob_relative_error_grow_threshold
            newbob_relative_error_threshold""",
        "Ritorno does not have that yet": """
            PYTORCH_CUDA_ALLOC_CONF calculate_exp_loss debug_shell_before_train_loop file_cache_opts
            forward_auto_split_batch_on_oom gpu_local_cpu_affinity log_batch_size log_format log_grad_norm
            reset_dev_memory_caches stop_for_resubmission_safety_factor stop_for_resubmission_when_low_time_left
            tensorboard_opts torch_cuda_graph torch_log_memory_usage torch_optimizer_step torch_profile
            torch_watch_stall use_hot_reloading use_horovod use_lovely_tensors use_tensorboard use_train_proc_manager
            wandb_opts watch_memory""",
        "Ritorno has no need of it": """
            cache_size min_chunk_size patch_atfork propagate_behavior_version_to_subprocs rf_native_opt
            rf_scatter_use_fixed_masking torch_dataloader_shard_workers""",
        "it is for RETURNN's TensorFlow backend": """
            debug_print_layer_output_template default_input forward_batch_size forward_output_layer
            forward_override_hdf_output forward_use_search load_ignore_missing_vars num_inputs num_outputs output_file
            search_data search_do_eval search_output_file search_output_file_format search_output_layer target
            tf_log_dir tf_log_memory_usage tf_session_opts use_last_best_model use_learning_rate_control_always""",
    }
)

# Besides None, False, 0 and empty values, these ask for nothing.
IDLE_VALUES = {
    "cache_size": "0",
    "chunking": "0",
    "default_float_dtype": "float32",
    "inf_value": float("inf"),
    "learning_rate_control": "constant",
    "start_batch": "auto",
    "start_epoch": "auto",
    "window": 1,
}

# For these, even False or an empty dict asks for something.
ON_UNLESS_NONE = {
    "num_allowed_consec_invalid_gradient_steps",
    "torch_cuda_graph",
    "torch_distributed",
    "wandb_opts",
    *(name for name in REFUSED if name.startswith("rf_use_mask")),
}
