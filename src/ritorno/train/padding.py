"""Whether a model's results stay the same if its padding is never computed."""

import torch

import ritorno.frontend as rf
from ritorno.dims import behavior
from ritorno.frontend.bridge import PTModuleAsRFModule


def may_skip_padding(model: rf.Module | torch.nn.Module) -> bool:
    """What reads padding must go on finding there what it finds under RETURNN. Nothing is known of torch modules."""
    if (wanted := behavior.switch("rf_skip_padding")) is not None:
        return wanted
    is_masked = behavior.get_version() >= behavior.CHANGES["mask_windows"].version
    if not (is_masked and isinstance(model, rf.Module)) or False in map(behavior.mask_switch, behavior.MASKING_OPS):
        return False
    return not any(
        isinstance(module, PTModuleAsRFModule) or getattr(module, "use_mask", None) is False
        for module in model.modules()
    )
