"""Ritorno trains and runs sequence models on PyTorch. docs/api.md lists what is public."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["Dim", "ForwardCallbackIface", "Tensor", "TensorDict", "Vocabulary", "batch_dim", "single_step_dim"]

if TYPE_CHECKING:
    from ritorno.dims import Dim, Tensor, TensorDict, batch_dim, single_step_dim
    from ritorno.text import Vocabulary
    from ritorno.train.callback import ForwardCallbackIface
else:

    def __getattr__(name: str) -> object:
        """Names are imported on first use, so that `ritorno --help` answers at once."""
        if name in ("compat", "frontend"):
            return importlib.import_module(f"ritorno.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'ritorno' has no attribute {name!r}")
        home = {"ForwardCallbackIface": "train.callback", "Vocabulary": "text"}.get(name, "dims")
        return getattr(importlib.import_module(f"ritorno.{home}"), name)
