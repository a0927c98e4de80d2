"""Walking the arguments and results of torch's ops. In a dispatch mode, pytree would take longer than the ops."""

import torch


def list_tensors(nest):
    """Return the tensors in nested lists, tuples and dicts."""
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [tensor for item in nest for tensor in list_tensors(item)]
    return [nest] if isinstance(nest, torch.Tensor) else []


def map_tensors(function, nest, kind=torch.Tensor):
    """Return a copy of nested lists, tuples and dicts, with `function` applied to each tensor of the class `kind`."""
    if isinstance(nest, dict):
        return {key: map_tensors(function, value, kind) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest)([map_tensors(function, item, kind) for item in nest])
    return function(nest) if isinstance(nest, kind) else nest
