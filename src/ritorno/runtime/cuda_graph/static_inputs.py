"""A graph reads its batch from fixed places, in a fixed shape.

Only the time axes are widened. The number of sequences stays as it is, so no model meets one that was made up.
"""

import math

import numpy as np
import torch

from ritorno.data.batching import Batch, BatchOptions, limits_by_key
from ritorno.dims import Dim, TensorDict
from ritorno.runtime.cuda_graph.options import GraphOptions
from ritorno.runtime.inputs import InputBuilder

Shape = tuple[tuple[str, tuple[int, ...]], ...]


class Inputs:
    def __init__(self, feed: InputBuilder, device: torch.device, batching: BatchOptions, options: GraphOptions) -> None:
        self._feed, self._device, self._widths_per_octave = feed, device, options.widths_per_octave
        frames = None if callable(batching.batch_size) or batching.batcher else batching.batch_size
        self._most_frames = limits_by_key("batch_size", frames, feed.spec)
        # A model may have no position beyond these.
        self._longest = limits_by_key("max_seq_length", batching.max_seq_length, feed.spec)
        self._longest |= limits_by_key("dim_capacity", options.dim_capacity, feed.spec)
        self._memory: dict[tuple[str, str], torch.Tensor] = {}
        self._places: dict[Shape, dict[tuple[str, str], torch.Tensor]] = {}

    def load(self, batch: Batch) -> Shape:
        """The shape depends on the batch alone, so a resumed training draws and rounds as an unbroken one does."""
        arrays = {key: array for key, array in self._feed.arrays(batch).items() if array.dtype.kind in "biufc"}
        widths: dict[Dim, int] = {}
        shapes = {key: array.shape for key, array in arrays.items()}
        timed = {key: dim for key, dim in self._feed.time_dims(batch).items() if key in arrays}
        for key, dim in timed.items():
            size, width, *_ = shapes[key]
            wide = widths.get(dim) or self._widened(width, self._most_frames.get(key, 0) // size)
            widths[dim] = int(min(wide, self._longest.get(key, wide)))
        for key, dim in timed.items():
            size, width, *rest = shapes[key]
            shapes[key] = size, max(widths[dim], width), *rest
        shape = tuple(shapes.items())
        places = self._places.setdefault(shape, {})
        contents = [(("values", key), array, shapes[key]) for key, array in arrays.items()]
        contents += [(("lengths", key), each, each.shape) for key, each in batch.lengths.items() if key in arrays]
        for name, array, sizes in contents:
            staged = self._staged(array, sizes)
            if name not in places:
                places[name] = self._place_for(name, staged)
            places[name].copy_(staged, non_blocking=True)
        return shape

    def extern_data(self, shape: Shape, batch: Batch) -> TensorDict:
        places = self._places[shape].items()
        values, lengths = ({key: x for (own, key), x in places if own == kind} for kind in ("values", "lengths"))
        extern_data = self._feed.bind(len(batch.tags), values, lengths)
        extern_data._why_absent = {**extern_data._why_absent, "seq_tag": "It is text, which stays on the host."}
        return extern_data

    def _widened(self, width: int, bound: float) -> int:
        """The most that `batch_size` allows, if that is near. Else the next of a few widths in each octave."""
        if width <= bound <= width * (1 + 1 / self._widths_per_octave):
            return int(bound)
        step = max((1 << max(width.bit_length() - 1, 0)) // self._widths_per_octave, 1)
        return -(-width // step) * step

    def _staged(self, array: np.ndarray, shape: tuple[int, ...]) -> torch.Tensor:
        source = torch.from_numpy(array)
        staged = torch.zeros(shape, dtype=source.dtype, device="cpu", pin_memory=self._device.type == "cuda")
        staged[tuple(map(slice, array.shape))] = source
        return staged

    def _place_for(self, name: tuple[str, str], like: torch.Tensor) -> torch.Tensor:
        """All shapes share a key's memory. If one outgrows it, the earlier ones keep the old."""
        memory, size = self._memory.get(name), like.numel()
        if memory is None or len(memory) < size:
            memory = self._memory[name] = torch.empty(math.ceil(1.5 * size), dtype=like.dtype, device=self._device)
        return memory[:size].view(like.shape)
