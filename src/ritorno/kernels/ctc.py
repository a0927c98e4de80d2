"""The CTC log-likelihood of a packed or padded batch, with all lengths on the device."""

import torch

from ritorno.kernels import forward_backward, topologies


def ctc_log_likelihood(
    logits: torch.Tensor,
    starts: torch.Tensor,
    frames: torch.Tensor,
    labels: torch.Tensor,
    lengths: torch.Tensor,
    *,
    width: int,
    blank: int,
    normalized: bool = False,
    label_loop: bool = True,
) -> torch.Tensor:
    """Return the log-probability of each sequence of `labels` [sequences, positions], or -inf if it cannot be aligned.

    `logits`, `starts`, `frames` and `width` are as in `forward_backward`. `lengths` counts the real labels.
    """
    automaton = topologies.ctc(labels.long(), lengths, blank, label_loop)
    return forward_backward.log_likelihood(logits, starts, frames, automaton, width=width, normalized=normalized)
