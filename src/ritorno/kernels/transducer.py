"""The transducer's sum over alignments (Graves 2012), and its monotonic form (Tripathi et al. 2019).

A cell is a frame together with a number of labels so far. A path needs only two of a cell's scores: the blank's and
the next label's. So the joint network runs on a block of cells at a time, and again in the backward pass.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F

from ritorno.kernels import full_sum as automaton
from ritorno.kernels.masks import length_mask
from ritorno.kernels.recompute import recomputed


def full_sum(
    joint: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    encoded: torch.Tensor,
    predicted: torch.Tensor,
    labels: torch.Tensor,
    frames: torch.Tensor,
    lengths: torch.Tensor,
    *,
    blank: int,
    monotonic: bool,
    block_size: int,
) -> torch.Tensor:
    """The log-probability of each sequence of `labels`, or -inf if it has no alignment.

    `joint` takes rows of `encoded` [sequences, frames, ...] and of `predicted` [sequences, labels + 1, ...], and gives
    log-probabilities [rows, classes]. The counts `frames` and `lengths` are on the host.
    """
    size, width, positions = len(labels), encoded.shape[1], labels.shape[1] + 1
    cells = _cells(frames, lengths, width, positions, monotonic)
    cells, frames, lengths = (x.to(encoded.device, non_blocking=True) for x in (cells, frames, lengths))
    following = torch.where(length_mask(lengths, positions), F.pad(labels, [0, 1]), blank)
    wanted = torch.stack([torch.full_like(following, blank), following], -1)

    at_frame, at_position = _looking_up(encoded), _looking_up(predicted)
    blocks, picked = cells.split(block_size), []
    for block in blocks:
        row, time, position = block.unbind(1)
        with recomputed() if len(blocks) > 1 else nullcontext():
            log_probs = joint(at_frame(row, time), at_position(row, position))
            picked.append(log_probs.gather(1, wanted[row, position]))

    # Each step of the automaton takes one symbol. In the standard form, a label is a step without a frame.
    row, time, position = cells.unbind(1)
    step, steps, most_steps = (
        (time, frames, width) if monotonic else (time + position, frames + lengths, width + positions - 1)
    )
    scores = picked[0].new_full((size, most_steps, positions, 2), -math.inf)
    scores[row, step, position] = torch.cat(picked)
    return automaton.full_sum(scores.flatten(2), steps, _counter(lengths, positions))


def _cells(frames: torch.Tensor, lengths: torch.Tensor, width: int, positions: int, monotonic: bool) -> torch.Tensor:
    """[cells, 3]: the sequence, frame and position of each cell that an alignment can pass."""
    passable = length_mask(frames, width)[:, :, None] & length_mask(lengths + 1, positions)[:, None]
    if monotonic:
        blanks_so_far = torch.arange(width)[:, None] - torch.arange(positions)
        passable &= (blanks_so_far >= 0) & (blanks_so_far <= (frames - lengths)[:, None, None])
    return passable.nonzero()


def _looking_up(x: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """`x[row, column]`, with a faster backward pass. That adds up hundreds of terms, so not in half precision."""
    flat = x.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32))
    return lambda row, column: flat.index_select(0, row * x.shape[1] + column).to(x.dtype)


def _counter(lengths: torch.Tensor, positions: int) -> automaton.Automaton:
    """A state is the number n of labels so far. It stays by score 2n, the blank's, and moves on by score 2n + 1."""
    states = torch.arange(positions, device=lengths.device)
    free = torch.zeros((), device=lengths.device)
    moves = {0: (2 * states, free), 1: ((2 * states - 1).clamp(min=0), free)}
    return automaton.chain(moves, automaton.allowed(states == lengths[:, None]))
