"""torch's optimizers without their overhead. Updates and saved state are those of the classes themselves."""

import functools
import inspect
from typing import Any

import torch

_GUARDED = "add_param_group", "load_state_dict", "state_dict", "zero_grad"


@functools.cache
def lean(cls: type[torch.optim.Optimizer]) -> type[torch.optim.Optimizer]:
    """A subclass without the decorators that shield its methods from `torch.compile`.

    On first use they import the compiler, which takes as long as importing torch.
    """
    members = {name: inspect.unwrap(getattr(cls, name)) for name in _GUARDED}
    step = torch.no_grad()(inspect.unwrap(cls.step))
    members["step"] = _direct_adam(step) if cls in (torch.optim.Adam, torch.optim.AdamW) else step
    return type(cls.__name__, (cls,), members)


def _direct_adam(general_step: Any) -> Any:
    """For a small model, sorting and checking the tensors anew in each step takes longer than the update."""

    @torch.no_grad()
    def step(self: torch.optim.Adam, closure: Any = None) -> Any:
        by_id = {id(weight): state for weight, state in self.state.items()}  # A tensor's hash is Python code.
        calls = [_kernel_arguments(group, by_id) for group in self.param_groups]
        if closure or hasattr(self, "found_inf") or None in calls:  # the gradient scaler sets that attribute
            return general_step(self, closure)
        for group, tensors in zip(self.param_groups, calls, strict=True):
            if tensors:
                weights, gradients, means, squares, counts = tensors
                kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
                settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
                torch._foreach_add_(counts, counts[0].new_ones(()), alpha=1.0)  # adding a Python 1 is slower
                beta1, beta2 = group["betas"]
                kernel(weights, gradients, means, squares, [], counts, beta1=beta1, beta2=beta2, **settings)
        return None

    return step


def _kernel_arguments(group: dict[str, Any], by_id: dict[int, Any]) -> Any:
    """The tensors of a group's update. None if it needs the general way, as the first does, which makes the state."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    if not weights:
        return ()
    states: list[Any] = [by_id.get(id(weight)) for weight in weights]
    is_uniform = len({(weight.dtype, weight.get_device()) for weight in weights}) == 1
    if not (group["fused"] and is_uniform and all(states)) or group["amsgrad"]:
        return None
    columns = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    return weights, [weight.grad for weight in weights], *columns
