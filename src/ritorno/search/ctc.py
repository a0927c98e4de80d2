"""Greedy and prefix beam search for CTC (Graves et al., 2006; Hannun et al., 2014)."""

from functools import partial

import torch
import torch.nn.functional as F

from ritorno.search.frames import Lengths, Values, as_frames, within
from ritorno.search.hypotheses import Hypotheses, require_counts
from ritorno.search.prefixes import Prefixes, blank_id, compacted
from ritorno.search.rows import STAY, possible
from ritorno.search.scorer import Scorer


@torch.no_grad()
def ctc_greedy(log_probs: Values, *, blank: int, lengths: Lengths | None = None) -> Hypotheses:
    """The labels of the best path. Their score is that of all their alignments."""
    frames, sizes, blank = ctc_frames(log_probs, lengths, blank)
    path = frames.argmax(-1)
    labels, counts = compacted(path, (path != blank) & (path != path.roll(1, 1)))  # The last frame is a blank.
    scores = possible(_forced(frames, sizes, blank, labels, counts))[:, None]
    return Hypotheses(labels[:, None], counts[:, None], scores, torch.zeros_like(scores, dtype=torch.bool))


@torch.no_grad()
def ctc_beam_search(
    log_probs: Values,
    *,
    blank: int,
    lengths: Lengths | None = None,
    beam_size: int = 16,
    n_best: int = 1,
    scorer: Scorer | None = None,
) -> Hypotheses:
    """A score is the log probability of the labels over all their alignments, plus the scorer's."""
    require_counts(beam_size=beam_size, n_best=n_best)
    frames, sizes, blank = ctc_frames(log_probs, lengths, blank)
    beam = Prefixes(len(frames), frames.device, blank, scorer)
    total = in_blank = frames.new_zeros(len(frames), 1)
    in_label = total - torch.inf
    for frame in frames[:, : int(sizes.max())].unbind(1):
        emits, last = beam.fused(frame[:, None]), beam.last[..., None]
        grown = total[..., None] + emits
        grown.scatter_(2, last, in_blank[..., None] + emits.expand_as(grown).gather(2, last))  # A repeat needs a blank.
        in_label = (in_label + frame.gather(1, beam.last)).logaddexp(beam.merge(total, grown))
        in_blank = total + frame[:, blank, None]
        total, parents, labels = beam.prune(in_blank.logaddexp(in_label), grown, beam_size)
        stays = (labels == STAY) & (total > -torch.inf)
        in_blank = torch.where(stays, in_blank.gather(1, parents), -torch.inf)
        in_label = torch.where(stays, in_label.gather(1, parents), total)
    return beam.result(total, n_best, partial(_forced, frames, sizes, blank))


def ctc_frames(log_probs: Values, lengths: Lengths | None, blank: int) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The frames with certain blanks as padding, which change no score. Each sequence has at least one of those."""
    raw, sizes = as_frames(log_probs, lengths)
    blank = blank_id(blank, raw.shape[2])
    frames = possible(F.pad(raw.float(), (0, 0, 0, 1)))
    silence = frames.new_full(frames.shape[2:], -torch.inf)
    silence[blank] = 0
    frames[~within(sizes, frames)] = silence
    return frames, sizes, blank


def _forced(
    frames: torch.Tensor, sizes: torch.Tensor, blank: int, labels: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    return -F.ctc_loss(frames.transpose(0, 1), F.pad(labels, (0, 1)), sizes + 1, counts, blank, reduction="none")
