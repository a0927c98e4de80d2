"""CTC over [sequences, frames, classes], where torch's kernel does not reach: best paths, and labels without loops.

A target of n labels has 2n + 1 states: a blank before each label, the label, and a last blank.
"""

import torch
import torch.nn.functional as F

from ritorno.kernels.lengths import length_mask

_IMPOSSIBLE = -1e30  # not -inf, whose gradient through logsumexp is NaN


def frames_needed(labels: torch.Tensor, lengths: torch.Tensor, label_loop: bool = True) -> torch.Tensor:
    """With loops, two equal neighbours need a blank between them."""
    if not label_loop:
        return lengths
    repeats = (labels[:, 1:] == labels[:, :-1]) & length_mask(lengths, labels.shape[1])[:, 1:]
    return lengths + repeats.sum(1)


def full_sum(
    log_probs: torch.Tensor,
    frames: torch.Tensor,
    labels: torch.Tensor,
    lengths: torch.Tensor,
    blank: int,
    label_loop: bool,
) -> torch.Tensor:
    """The log of the summed probability of all paths. It is meaningless for a target that does not fit."""
    classes, moves = _topology(labels, lengths, blank, label_loop)
    scores = _start(log_probs, classes)
    for time, frame in enumerate(_emissions(log_probs, frames, classes)):
        scores = torch.where((time < frames)[:, None], (_arrivals(scores) + moves).logsumexp(-1) + frame, scores)
    return _ends(scores, lengths)[0].logsumexp(-1)


@torch.no_grad()
def best_path(
    log_probs: torch.Tensor,
    frames: torch.Tensor,
    labels: torch.Tensor,
    lengths: torch.Tensor,
    blank: int,
    label_loop: bool,
) -> torch.Tensor:
    """The class at each frame of the most likely path. Padding, and a target that does not fit, get blanks."""
    classes, moves = _topology(labels, lengths, blank, label_loop)
    scores, steps_back = _start(log_probs, classes), []
    for time, frame in enumerate(_emissions(log_probs, frames, classes)):
        running = (time < frames)[:, None]
        best, step = (_arrivals(scores) + moves).max(-1)
        scores = torch.where(running, best + frame, scores)
        steps_back.append(step * running)
    end_scores, end_states = _ends(scores, lengths)
    state = end_states.gather(1, end_scores.argmax(1, keepdim=True))
    path = classes.new_empty(log_probs.shape[:2])
    for time in reversed(range(len(steps_back))):
        path[:, time] = classes.gather(1, state)[:, 0]
        state = (state - steps_back[time].gather(1, state)).clamp(min=0)
    fits = frames_needed(labels, lengths, label_loop) <= frames
    return torch.where(length_mask(frames * fits, path.shape[1]), path, blank)


def _topology(labels: torch.Tensor, lengths: torch.Tensor, blank: int, loop: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each state's class, and the cost of reaching it from 0, 1 and 2 states before."""
    classes = labels.new_full((len(labels), 2 * labels.shape[1] + 1), blank)
    classes[:, 1::2] = torch.where(length_mask(lengths, labels.shape[1]), labels, blank)
    is_label = (torch.arange(classes.shape[1], device=labels.device) % 2 == 1).expand_as(classes)
    may_stay = ~is_label | loop
    may_skip = is_label & ((classes != classes.roll(2, 1)) | (not loop))
    return classes, ~torch.stack([may_stay, torch.ones_like(may_stay), may_skip], -1) * _IMPOSSIBLE


def _start(log_probs: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    return F.pad(log_probs.new_zeros(len(classes), 1), [0, classes.shape[1] - 1], value=_IMPOSSIBLE)


def _emissions(log_probs: torch.Tensor, frames: torch.Tensor, classes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    by_state = log_probs.gather(2, classes[:, None].expand(-1, log_probs.shape[1], -1)).clamp(min=_IMPOSSIBLE)
    return torch.where(length_mask(frames, log_probs.shape[1])[..., None], by_state, 0).unbind(1)


def _arrivals(scores: torch.Tensor) -> torch.Tensor:
    return F.pad(scores, [2, 0], value=_IMPOSSIBLE).unfold(1, 3, 1).flip(-1)


def _ends(scores: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scores of the last label and the last blank, and their states."""
    states = torch.stack([2 * lengths - 1, 2 * lengths], 1).long()
    return F.pad(scores, [1, 0], value=_IMPOSSIBLE).gather(1, states + 1), states
