"""Label-by-label generation: the loop that beam search and sampling share, and forced scoring."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import ritorno.frontend as rf
from ritorno.kernels.few_rows import FewRowProducts
from ritorno.search.beam_ops import gather_beams, gather_last
from ritorno.search.hypotheses import Hypotheses, finalize_hypotheses
from ritorno.search.inputs import Lengths, Values, as_labels, as_lengths
from ritorno.search.scorer import Scorer, Scores, get_common_num_seqs, require_scorer
from ritorno.search.step_capture import Step, get_step_capturer
from ritorno.system.errors import DimError

Prompt = Values | Sequence[Sequence[int]]

STEPS_PER_WAIT = 4
"""On a GPU, the host asks only after this many steps whether the search is over. Further steps change no result."""
EAGER_RESERVE = 8
"""The number of steps for which buffers grow at a time. Attention also reads the slots that are still free."""
CAPTURED_RESERVE = 64
"""The least such number under CUDA graphs, where each growth needs a new graph."""
MIN_CAPTURED_STEPS = 16


class Choice(NamedTuple):
    """A search's decision in one step."""

    parents: torch.Tensor
    """[batch, new beam]: the hypotheses to extend."""
    labels: torch.Tensor
    """[batch, new beam]: the labels to extend them by."""
    is_over: torch.Tensor
    """A scalar: true if the results are final."""
    results: Any
    """All that the search carries from step to step, as a nest of tensors."""


Chooser = Callable[[Any, torch.Tensor, torch.Tensor, Scores], Choice]
"""Makes a step's `Choice` from the last `results`, the hypotheses' labels, their length and the scorer's scores.

The labels are [batch, beam, width], with the prompt. The length is [batch, 1], and is negative within the prompt.
"""


class _Beam(NamedTuple):
    labels: torch.Tensor
    """[batch, beam, width]: the prompt, the labels so far, and room for more."""
    position: torch.Tensor
    """A scalar: the number of labels so far, with the prompt."""
    scorer_state: Any
    choice: Choice


class Generation:
    """The loop of a search with up to `beam_size` hypotheses, with its prompts and length limits.

    All sequences read one label in each step, so no state is ever padded. A sequence with a longer prompt still reads
    that prompt while the others already generate. A step reads no value on the host.
    """

    def __init__(
        self,
        scorer: Scorer,
        beam_size: int,
        prompt: Prompt | None,
        min_length: Lengths,
        max_length: Lengths,
        num_seqs: int | None,
    ) -> None:
        require_scorer(scorer)
        shortest, longest = as_lengths(min_length), as_lengths(max_length)
        if prompt is None:
            prompt_labels, prompt_lengths = torch.zeros(1, 0, dtype=torch.long), torch.tensor(0)
        else:
            prompt_labels, prompt_lengths = as_labels(prompt)
        limits = {"prompt": prompt_lengths, "min_length": shortest, "max_length": longest}
        sizes = {name: len(limit) for name, limit in limits.items() if limit.ndim}
        batch_size = get_common_num_seqs({"scorer": scorer.num_seqs, "num_seqs": num_seqs, **sizes}) or 1
        device = _get_device(scorer)
        self.num_seqs, self.device = batch_size, device
        self._prompt_lengths, self.min_length, self.max_length = (
            x.expand(batch_size).to(device)[:, None] for x in limits.values()
        )
        if not scorer.knows_end:
            self.min_length = self.max_length
        self._prompt = F.pad(prompt_labels, (0, 1)).expand(batch_size, -1).to(device)
        self._shared_prompt_length = int(prompt_lengths.min())
        self.max_steps = int((prompt_lengths + longest).max()) - self._shared_prompt_length
        self._scorer = scorer.for_generation(beam_size)

    def get_prompts(self) -> list[list[int]]:
        lengths = self._prompt_lengths[:, 0].tolist()
        return [row[:length] for row, length in zip(self._prompt.tolist(), lengths, strict=True)]

    def run(self, choose: Chooser, results: Any) -> tuple[torch.Tensor, Any]:
        """Generate until a choice is the last. Return the labels of the last beam, and that choice's `results`."""
        labels = self._prompt[:, None, : self._shared_prompt_length]
        position = labels.new_full((), self._shared_prompt_length)
        state = self._scorer.prompted(labels[:, 0])
        choice = choose(results, labels, position - self._prompt_lengths, self._scorer.scores(state))
        beam = _Beam(labels, position, state, choice)
        del state  # The KV cache of the prompt is replaced by a larger one.

        # Without an end to score, the last label need not be read.
        num_scored_steps = self.max_steps if self._scorer.knows_end else self.max_steps - 1
        steps_per_wait = 1 if self.device.type == "cpu" else STEPS_PER_WAIT
        is_worth_capturing = self._scorer.is_capturable and num_scored_steps >= MIN_CAPTURED_STEPS
        capturer = get_step_capturer() if is_worth_capturing else None
        products, num_reserved = FewRowProducts(self.device), 0
        with ExitStack() as stack:
            step: Step = partial(self._step, choose=choose, products=products)
            if capturer:
                step = stack.enter_context(capturer(step))
            for index in range(num_scored_steps):
                if index % steps_per_wait == 0 and beam.choice.is_over:
                    return beam.labels, beam.choice.results
                if index == num_reserved:
                    wanted = max(CAPTURED_RESERVE, index) if capturer else EAGER_RESERVE
                    num_reserved = min(index + wanted, num_scored_steps)
                    beam = self._reserve(beam, num_reserved - index)
                beam = step(beam)
        if self.max_steps > 0 and not self._scorer.knows_end:
            beam = self._finish_without_scores(beam, choose)
        return beam.labels, beam.choice.results

    def _reserve(self, beam: _Beam, num_steps: int) -> _Beam:
        state = self._scorer.reserve(beam.scorer_state, num_steps)
        return beam._replace(labels=F.pad(beam.labels, (0, num_steps)), scorer_state=state)

    def _step(self, beam: _Beam, choose: Chooser, products: FewRowProducts) -> _Beam:
        """Carry out the last choice, and make the next."""
        new_labels, labels = self._append_chosen_labels(beam)
        with products.step():
            state = self._scorer.extend(beam.scorer_state, beam.choice.parents, new_labels)
        position = beam.position + 1
        choice = choose(beam.choice.results, labels, position - self._prompt_lengths, self._scorer.scores(state))
        return _Beam(labels, position, state, choice)

    def _finish_without_scores(self, beam: _Beam, choose: Chooser) -> _Beam:
        _, labels = self._append_chosen_labels(beam._replace(labels=F.pad(beam.labels, (0, 1))))
        position, zeros = beam.position + 1, labels.new_zeros(labels.shape[:2], dtype=torch.float32)
        choice = choose(beam.choice.results, labels, position - self._prompt_lengths, (zeros[..., None], zeros))
        return _Beam(labels, position, None, choice)

    def _append_chosen_labels(self, beam: _Beam) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the new labels [batch, beam], and all labels. A sequence within its prompt gets the prompt's label."""
        prompt_labels = self._prompt.index_select(1, beam.position.clamp(max=self._prompt.shape[1] - 1)[None])
        new_labels = torch.where(beam.position < self._prompt_lengths, prompt_labels, beam.choice.labels)
        labels = gather_beams(beam.labels, beam.choice.parents)
        return new_labels, labels.index_copy_(2, beam.position[None], new_labels[..., None])

    def finalize(self, found: Hypotheses) -> Hypotheses:
        """Return `found` without the prompts, in the form that users get."""
        width = found.labels.shape[2]
        positions = (self._prompt_lengths[..., None] + torch.arange(width, device=self.device)).clamp(max=width - 1)
        labels = found.labels.gather(2, positions.expand_as(found.labels))
        found = finalize_hypotheses(Hypotheses(labels, found.lengths, found.scores, found.cut_off))
        return self._scorer.attach_words(found, self.get_prompts())


@torch.no_grad()
def forced_scores(
    scorer: Scorer, labels: Prompt, *, lengths: Lengths | None = None, length_exponent: float = 0.0
) -> torch.Tensor:
    """Return the score [batch] that `beam_search` would give each sequence's `labels`, including the end.

    If a reference scores higher than the best hypothesis, the search has made an error, and not the model. Raise
    `DimError` for a label that the scorer does not have.
    """
    require_scorer(scorer)
    device = _get_device(scorer)
    targets, sizes = (x.to(device) for x in as_labels(labels, lengths))
    get_common_num_seqs({"scorer": scorer.num_seqs, "labels": len(targets)})
    return score_hypotheses(scorer, targets[:, None], sizes[:, None])[:, 0] / (sizes + 1) ** length_exponent


def score_hypotheses(scorer: Scorer, labels: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return the score [batch, n] that `scorer` gives each of `labels` [batch, n, longest], including its end.

    Raise `DimError` for a label that the scorer does not have.
    """
    num_seqs, num_hypotheses, longest = labels.shape
    state = scorer.start(num_seqs, labels.device)
    parents, total = torch.zeros_like(lengths), torch.zeros_like(lengths, dtype=torch.float32)
    padded = F.pad(labels, (0, 1))  # The end is scored in one more step.
    max_label = int(padded.max())
    for position, step_labels in enumerate(padded.unbind(2)):
        label_scores, end_scores = scorer.scores(state)
        num_labels = label_scores.shape[2]
        if 1 < num_labels <= max_label:
            raise DimError(f"The labels go up to {max_label}, but the scorer has only {num_labels}.")
        # One score may stand for all labels.
        chosen = gather_last(label_scores.expand(-1, num_hypotheses, -1), step_labels.clamp(max=num_labels - 1))
        total += torch.where(lengths > position, chosen, end_scores.expand_as(total).masked_fill(lengths < position, 0))
        if position < longest:
            state = scorer.extend(state, parents, step_labels)
            parents = torch.arange(num_hypotheses, device=labels.device).expand_as(step_labels)
    return total


def _get_device(scorer: Scorer) -> torch.device:
    return scorer.device or torch.device(rf.get_default_device() or "cpu")
