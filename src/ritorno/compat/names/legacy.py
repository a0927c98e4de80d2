"""RETURNN's names for its small helpers."""

_AT = "ritorno.compat.legacy"
_NUMBERS = {f"{_AT}.numbers_dict": "NumbersDict"}

MODULES: dict[str, dict[str, str]] = {
    "returnn.__main__": {
        f"{_AT}.crashes": "init_better_exchook init_faulthandler",
        f"{_AT}.log": "log",
        f"{_AT}.startup": "config finalize init_config init_log init_thread_join_hack returnn_greeting",
        "ritorno.compat.datasets.built_in": "init_dataset",
    },
    "returnn.datasets.basic": {"ritorno.compat.datasets.batch": "Batch"},
    "returnn.datasets.lm": {"ritorno.text.english": "convert_to_ascii english_cleaners"},
    "returnn.log": {f"{_AT}.log": "log"},
    "returnn.torch.updater": {f"{_AT}.updater": "Updater"},
    "returnn.util": _NUMBERS,
    "returnn.util.basic": {
        **_NUMBERS,
        f"{_AT}.arithmetic": "prod",
        f"{_AT}.containers": "DictRefKeys FrozenDict",
        f"{_AT}.environment": """describe_returnn_version get_fwd_compat_kwargs get_login_username
            model_epoch_from_filename slurm_time_left_sec""",
        f"{_AT}.literals": "load_json",
        f"{_AT}.quantities": "hms hms_fraction human_bytes_size human_size",
        f"{_AT}.stats": "Stats",
    },
    "returnn.util.better_exchook": {f"{_AT}.crashes": "better_exchook debug_shell install setup_all"},
    "returnn.util.collect_outputs_dict": {f"{_AT}.containers": "CollectOutputsDict"},
    "returnn.util.debug": {
        f"{_AT}.crashes": """debug_shell init_better_exchook init_faulthandler install_lib_sig_segfault
            install_native_signal_handler"""
    },
    "returnn.util.literal_py_to_pickle": {f"{_AT}.literals": "literal_eval"},
    "returnn.util.math": {f"{_AT}.arithmetic": "PiecewiseLinear ceil_div next_power_of_two"},
    "returnn.util.pprint": {f"{_AT}.literals": "pformat"},
}
