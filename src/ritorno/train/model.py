"""The user's model, on its device, and the scope that its steps run in."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

import ritorno.frontend as rf
from ritorno.data.dataset import Dataset
from ritorno.dims import TensorDict
from ritorno.frontend.bridge import rf_module_to_pt_module
from ritorno.frontend.run_ctx import reset_run_ctx
from ritorno.system.callbacks import with_keywords
from ritorno.system.errors import ConfigError, DataError, brief
from ritorno.system.log import log, warn_once
from ritorno.train.device import autocast_dtype, choose_device
from ritorno.train.feed import Feed, declare
from ritorno.train.options import ModelOptions


class Model:
    """`module` is what `get_model` returned, and `torch_module` is that or its mirror."""

    def __init__(self, options: ModelOptions, *, epoch: int, step: int) -> None:
        self.device = choose_device(options.device)
        self.autocast_dtype = autocast_dtype(options.torch_amp, self.device)
        self._templates = declare("extern_data", options.extern_data)
        self._random_seed = options.random_seed

        reset_run_ctx()
        self.reseed("weights", epoch, step)
        get_model = with_keywords(options.get_model, "get_model", "epoch", "step", "device")
        self.module = get_model(epoch=epoch, step=step, device=str(self.device))
        if not isinstance(self.module, (rf.Module, torch.nn.Module)):
            raise ConfigError(f"get_model returned {brief(self.module)}, but must return an rf.Module or a torch one.")
        mirror = rf_module_to_pt_module(self.module) if isinstance(self.module, rf.Module) else self.module
        self.torch_module = mirror.to(self.device)
        size = sum(parameter.numel() for parameter in mirror.parameters())
        log.info("Model: %s, %s parameters", type(self.module).__name__, f"{size:,}")
        log.debug("%s", mirror)

    def reseed(self, *moment: object) -> None:
        """Randomness depends on `random_seed` and the moment alone, so a continued run draws what a whole one does."""
        digest = hashlib.sha256(repr((self._random_seed, *moment)).encode()).digest()
        rf.set_random_seed(int.from_bytes(digest[:7]))

    def feed(self, dataset: Dataset, *, with_targets: bool) -> Feed:
        return Feed(self._templates, dataset, self.device, with_targets=with_targets)

    @contextmanager
    def mode(self, *, training: bool) -> Iterator[None]:
        """The scope of a pass over a dataset."""
        self.torch_module.train(training)
        try:
            with torch.set_grad_enabled(training), rf.set_default_device_ctx(str(self.device)):
                yield
        finally:
            reset_run_ctx()

    def run(self, step_function: Callable[..., Any], extern_data: TensorDict) -> rf.RunCtx:
        """Call the user's step function in the current run context, which then holds what it marked."""
        with torch.autocast(self.device.type, self.autocast_dtype) if self.autocast_dtype else nullcontext():
            step_function(model=self.module, extern_data=extern_data)
        return rf.get_run_ctx()

    def load_weights(self, weights: Mapping[str, Any], path: Path) -> None:
        advice = "Is it from another model, or has the config changed?"
        try:
            missing, unused = self.torch_module.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            causes = [line.strip() for line in str(error).splitlines()[1:]] or [str(error)]
            more = f" {len(causes) - 1} more do not fit." if len(causes) > 1 else ""
            raise DataError(f"{path} does not fit the model: {causes[0]}{more} {advice}") from None
        if isinstance(self.module, rf.Module):
            optional = {name for name, value in self.module.named_parameters() if value.non_critical_for_restore}
            missing = [name for name in missing if name not in optional]
        if missing:
            raise DataError(f"{path} lacks {len(missing)} of the model's parameters: {brief(missing)}. {advice}")
        if unused:
            warn_once(f"The model has no use for {len(unused)} parameters in {path}: {brief(unused)}.")
        log.info("Loaded %s", path)
