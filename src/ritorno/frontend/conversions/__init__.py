"""Copying weights from other libraries' layers into the matching rf modules."""

from ritorno.frontend.conversions import hf_llama, torch_nn

__all__ = ["hf_llama", "torch_nn"]
