"""What training and forwarding can be told. Each field is the config option of the same name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ritorno.dims import TensorDict
from ritorno.system.options import option

Function = Callable[..., Any]
File = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model and its inputs"""

    get_model: Function = option("Returns the `rf.Module` or `torch.nn.Module`. Keywords: `epoch`, `step`, `device`.")
    extern_data: Mapping[str, Any] | TensorDict = option(
        'The inputs of a step by data key, each as the arguments of a `Tensor`: `{"data": {"dim": 80}}`.'
    )
    device: str | None = option('`"cpu"`, `"cuda"` (or `"gpu"`) or `"cuda:1"`. By default a GPU if there is one.', None)
    random_seed: int = option("Seeds the first weights, dropout and SpecAugment.", 42)
    torch_amp: str | Mapping[str, Any] | None = option(
        'Mixed precision: `"bfloat16"`, `"float16"`, or a dict with `dtype` and `grad_scaler`.', None
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """Checkpoints"""

    model: File | None = option("Checkpoints are `<model>.001.pt` and so on. Without it, nothing is saved.", None)
    num_epochs: int = option("The last epoch. With `partition_epoch`, an epoch is one part of the data.", 5, at_least=1)
    save_interval: int = option("Save every so many epochs, and the last.", 1, at_least=1)
    load: File | None = option("The checkpoint to forward with, or to train on from while `model` has none.", None)
    load_epoch: int | None = option("The epoch of `model` to forward with. By default the last.", None)
    import_model_train_epoch1: File | None = option("A checkpoint whose weights start epoch 1.", None)


@dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """The optimizer and its learning rate"""

    optimizer: Mapping[str, Any] | Function = option(
        'A class of `torch.optim` or your own, with its arguments: `{"class": "adamw", "weight_decay": 0.01}`.'
    )
    learning_rate: float = option(
        "The rate of all epochs, or of those before the first in `learning_rates`.", 1.0, at_least=0
    )
    learning_rates: Sequence[float] | Mapping[int, float] | None = option(
        "Rates from epoch 1 on, or by epoch. An epoch without one keeps the rate before it.", None
    )
    learning_rate_file: File | None = option("Where each epoch's rate and scores are kept.", None)
    dynamic_learning_rate: Function | None = option(
        "Returns each step's rate. Keywords: `global_train_step`, `epoch`, `epoch_continuous`, `learning_rate`.", None
    )
    accum_grad_multiple_step: int | Function = option(
        "Sum the gradients of so many batches for each update. "
        "A function gets `global_train_step`, `epoch` and `epoch_continuous`.",
        1,
        at_least=0,
    )
    gradient_clip: float = option("Clip each element of the gradient to this size. 0 is off.", 0.0, at_least=0)
    gradient_clip_global_norm: float = option("Scale the whole gradient down to this norm. 0 is off.", 0.0, at_least=0)
    grad_scaler: Mapping[str, Any] | None = option(
        "Arguments of `torch.amp.GradScaler`, which is on for float16.", None
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Training"""

    train_step: Function = option("Marks the losses of a batch, also of dev data. Keywords: `model`, `extern_data`.")
    epoch_start: Function | None = option(
        "Called before each pass over a dataset. Keywords: `epoch`, `step`, `model`, `dataset_name`.", None
    )
    epoch_end: Function | None = option("Called after each pass, with the same keywords, and before saving.", None)
    stop_on_nonfinite_train_score: bool = option("Stop when a loss or a weight is infinite or NaN.", True)


@dataclass(frozen=True, kw_only=True)
class ForwardOptions:
    """Forwarding"""

    forward_step: Function = option("Marks the outputs of a batch. Keywords: `model`, `extern_data`.")
    forward_callback: Any = option(
        "Gets each sequence's outputs: a `ForwardCallbackIface`, or a function that makes one."
    )
    model_outputs: Mapping[str, Any] | TensorDict | None = option("Declares the outputs, like `extern_data`.", None)
    allow_random_model_init: bool = option("Forward even though there is no checkpoint to load.", False)
