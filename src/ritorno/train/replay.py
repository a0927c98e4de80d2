"""Why a step's loss or gradient is not finite, in a few lines."""

from collections.abc import Callable

import numpy as np
import torch

from ritorno.data.batching import Batch
from ritorno.train.model import Model
from ritorno.train.nonfinite import find_nonfinite


def replay(objective: Callable[[], torch.Tensor], batch: Batch, model: Model) -> str | None:
    """`objective` runs the step on `batch` again. None means that all its values are finite."""
    try:
        findings = find_nonfinite(objective, with_grad=True)
    except Exception as error:  # which must not hide the failure itself
        return f"Running the step again failed: {error}"
    if not findings:
        return None
    # The first inf may be meant, as in the logarithm of a mask, so the first NaN is shown too.
    first_nan = [finding for finding in findings if finding.kind == "nan"][:1]
    shown = "\nThen ".join(dict.fromkeys(map(str, [findings[0], *first_nan])))
    # Not among the buffers, since the failed step has spoilt running statistics itself.
    weight = next((name for name, value in model.torch_module.named_parameters() if value.isnan().any()), None)
    origin = _broken_input(batch) or (f"The parameter {weight} has NaN.\n" if weight else "")
    return f"{origin}Run again, the step first has {shown}"


def _broken_input(batch: Batch) -> str | None:
    for key, array in batch.arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            row = np.argwhere(~np.isfinite(array))[0, 0]
            return f"The sequence {str(batch.tags[row])!r} has a value in {key!r} that is not finite.\n"
    return None
