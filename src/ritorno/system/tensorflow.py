"""What Ritorno says to code for RETURNN's TensorFlow backend."""


def is_for_tensorflow(module: str) -> bool:
    """TensorFlow, `returnn.tf`, or an old name of a module in that, such as `TFUtil` or `returnn.TFNetwork`."""
    name = module.removeprefix("returnn.")
    return name == "tensorflow" or module == "returnn.tf" or name.startswith(("TFUtil", "TFNetwork", "TFEngine"))


def needs_tensorflow(sign: str) -> str:
    return (
        f"This is written for TensorFlow: it {sign}. Ritorno runs PyTorch only. "
        "Run it with RETURNN, or port the model to `get_model` and `train_step`."
    )
