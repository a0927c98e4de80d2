"""The device and the precision that a job runs in."""

from collections.abc import Mapping
from typing import Any

import torch

from ritorno.system.errors import ConfigError, did_you_mean
from ritorno.system.log import log


def choose_device(wanted: str | None) -> torch.device:
    name = {None: "cuda" if wanted is None and torch.cuda.is_available() else "cpu", "gpu": "cuda"}.get(wanted, wanted)
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index.isdigit() or not index):
        raise ConfigError(f'device is {wanted!r}, but must be "cpu", "gpu", "cuda" or such as "cuda:1".')
    if kind == "cpu":
        log.info("Device: cpu, %d threads", torch.get_num_threads())
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        cause = f"sees {torch.cuda.device_count()} GPUs" if torch.version.cuda else "was built without CUDA"
        raise ConfigError(f"device is {wanted!r}, but torch {torch.__version__} {cause}. Try ++device cpu.")
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)
    log.info("Device: %s, %s", device, torch.cuda.get_device_name(device))
    return device


def autocast_dtype(amp: str | Mapping[str, Any] | None, device: torch.device) -> torch.dtype | None:
    """The precision that `torch_amp` asks for, if any."""
    if amp is None:
        return None
    settings = {"dtype": amp} if isinstance(amp, str) else amp
    for key in settings.keys() - {"dtype", "grad_scaler"}:
        raise ConfigError(f"torch_amp has no option {key!r}. {did_you_mean(key, ['dtype', 'grad_scaler'])}")
    name = str(settings.get("dtype") or torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    if name not in ("bfloat16", "float16"):
        raise ConfigError(f'torch_amp asks for {name!r}, but must be "bfloat16" or "float16".')
    return getattr(torch, name)
