"""A simulated GPU. Its tensors report torch's meta device, but hold values, and do not mix with CPU tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ritorno.frontend.audio import mel
from tests.support.op_arguments import list_tensors, map_tensors

aten = torch.ops.aten
# As on a GPU, these also take tensors from the CPU.
MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._pack_padded_sequence}
MAY_MIX |= {aten._ctc_loss, aten._ctc_loss_backward}


class Remote(torch.Tensor):
    """A tensor on the simulated GPU. `values_` holds its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        remote = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="meta", **layout)
        remote.values_ = values
        return remote

    def tolist(self):
        return self.values_.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class SecondDevice(TorchDispatchMode):
    """The dispatch mode in which the meta device is the simulated GPU.

    It clears the cache of mel filters, since filters for the real meta device have no values.
    """

    def __enter__(self):
        mel._make_mel_filters.cache_clear()
        return super().__enter__()

    def __exit__(self, *failure):
        mel._make_mel_filters.cache_clear()
        return super().__exit__(*failure)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    """Run an op on the CPU values, and wrap the results that belong on the simulated GPU."""
    tensors = list_tensors((args, kwargs))
    is_remote = any(isinstance(x, Remote) for x in tensors)
    if is_remote and func.overloadpacket not in MAY_MIX and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"{func} got tensors from two devices")
    plain_args, plain_kwargs = map_tensors(lambda x: x.values_, (args, kwargs), Remote)
    if kwargs.get("device") is not None:
        is_remote, plain_kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
    result = func(*plain_args, **plain_kwargs)
    if func._schema.is_mutable:
        return args[0] if func._schema.returns else None
    if func is aten._pack_padded_sequence.default and is_remote:
        return Remote(result[0]), result[1]
    return map_tensors(Remote, result) if is_remote else result
