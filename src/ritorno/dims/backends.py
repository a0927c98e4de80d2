"""Names for the two kinds of raw tensor. Ops do not go through them: they only let a program ask which it has."""

from typing import Any


class Backend:
    name: str
    is_tensorflow = False

    @staticmethod
    def executing_eagerly() -> bool:
        return True

    @staticmethod
    def get_dtype_name_raw(raw_tensor: Any) -> str:
        return dtype_name(raw_tensor.dtype)


class TorchBackend(Backend):
    name = "torch"


class NumpyBackend(Backend):
    name = "numpy"


global_backend = TorchBackend


def get_backend_by_raw_tensor_type(tensor_type: type) -> type[Backend]:
    return NumpyBackend if tensor_type.__module__ == "numpy" else TorchBackend


def dtype_name(dtype: Any) -> str:
    """The name that a torch or NumPy dtype has in Tensors and configs."""
    return "string" if getattr(dtype, "kind", "") in ("U", "S", "O") else str(dtype).removeprefix("torch.")
