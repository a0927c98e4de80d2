"""RETURNN's names for configs, training and forwarding."""

MODULES: dict[str, dict[str, str]] = {
    "returnn.config": {"ritorno.config.values": "Config get_global_config global_config_ctx"},
    "returnn.forward_iface": {"ritorno.train.callback": "ForwardCallbackIface"},
}
