"""RETURNN's names for dims, tensors and models."""

_FRONTEND = "ritorno.frontend"

# These are Ritorno's modules themselves, under a second name.
SAME_MODULES = {
    f"returnn.frontend{suffix}": f"{_FRONTEND}{suffix}"
    for suffix in (
        "",
        ".audio",
        ".decoder",
        ".decoder.transformer",
        ".encoder",
        ".encoder.base",
        ".encoder.conformer",
        ".encoder.transformer",
        ".init",
    )
}


_BEHAVIOR = {"ritorno.compat.behavior_version": "BehaviorVersion"}

MODULES: dict[str, dict[str, str]] = {
    "returnn.frontend.attention": {
        _FRONTEND: """CausalSelfAttention CrossAttention LearnedRelativePositionalEncoding RelPosSelfAttention
            SelfAttention SelfAttentionBase dot_attention relative_positional_encoding sinusoidal_positional_encoding"""
    },
    "returnn.frontend.state": {_FRONTEND: "State"},
    "returnn.tensor": {"ritorno.dims": "Dim Tensor TensorDict batch_dim single_step_dim"},
    "returnn.tensor.dim": {"ritorno.dims": "Dim batch_dim single_step_dim"},
    "returnn.tensor.tensor": {"ritorno.dims": "Tensor"},
    "returnn.tensor.tensor_dict": {"ritorno.dims": "TensorDict"},
    "returnn.torch.frontend.bridge": {"ritorno.frontend.bridge": "rf_module_to_pt_module"},
    "returnn.util": _BEHAVIOR,
    "returnn.util.basic": {**_BEHAVIOR, "ritorno.frontend.nn.build": "NotSpecified"},
}
