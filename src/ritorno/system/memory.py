"""Recognises the errors that mean that memory has run out."""

_SIGNS = "can't allocate memory", "out of memory", "_ALLOC_FAILED", "std::bad_alloc"  # of the CPU, CUDA, cuBLAS, C++


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = type(error).__name__ == "OutOfMemoryError"  # by name, since this layer does not import torch
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_torchs or has_sign or isinstance(error, MemoryError)
