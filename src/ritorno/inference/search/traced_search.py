"""`TracedSearch`: one batch's search, which is repeated or rescored with other scales without its encoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ritorno.search import Hypotheses, ctc_beam_search
from ritorno.search.ctc import prepare_ctc_frames, score_ctc_labels
from ritorno.search.generation import score_hypotheses
from ritorno.search.interception import SearchCall
from ritorno.search.prior import Subtraction
from ritorno.search.scorer import WeightedSum, get_terms
from ritorno.search.traced_scale import Scales, evaluate_scale, get_scale_names
from ritorno.system.errors import ConfigError


class Weights(NamedTuple):
    """The traced weights of a search. They hold no tensors, so they may outlive their batch."""

    terms: list[float]
    """The weight of each score that depends on a scale: first those of the scorers, and last that of any prior."""
    length_exponent: float

    @property
    def names(self) -> frozenset[str]:
        """The scales that have an effect on the search."""
        return frozenset().union(*map(get_scale_names, [*self.terms, self.length_exponent]))


class TracedSearch:
    """The search `call` of a step that was given traced scales. `subtractions` are the priors that the step applied."""

    def __init__(self, call: SearchCall, subtractions: Sequence[Subtraction]) -> None:
        self._call, arguments = call, call.arguments
        self._terms = [] if arguments.get("scorer") is None else get_terms(arguments["scorer"])
        self._traced_terms = [(weight, scorer) for weight, scorer in self._terms if get_scale_names(weight)]
        self._subtraction = next((each for each in subtractions if each.result is arguments.get("log_probs")), None)
        prior_weights = [self._subtraction.weight] if self._subtraction else []
        term_weights = [weight for weight, _ in self._traced_terms]
        self.weights = Weights([*term_weights, *prior_weights], arguments.get("length_exponent", 0.0))

    def search(self, scales: Scales) -> Hypotheses:
        """Return the result that the step's search has with `scales`."""
        return self._bind(scales).run()

    def _bind(self, scales: Scales) -> SearchCall:
        changed: dict[str, Any] = {}
        if self._traced_terms:
            changed["scorer"] = WeightedSum([(evaluate_scale(weight, scales), each) for weight, each in self._terms])
        if self._subtraction:
            changed["log_probs"] = self._subtraction.repeat(evaluate_scale(self._subtraction.weight, scales))
        if "length_exponent" in self._call.arguments:
            changed["length_exponent"] = evaluate_scale(self.weights.length_exponent, scales)
        return self._call.replace(**changed)

    def search_whole_beam(self, scales: Scales) -> Hypotheses:
        """Return the result of `search` with an n-best list as long as the beam.

        Raise `ConfigError` if the hypotheses of this search cannot be rescored.
        """
        arguments = self._call.arguments
        if arguments.get("beam_size", 1) == 1:
            raise ConfigError("A greedy search has no n-best lists to rescore. Raise its beam_size, or use --search.")
        if arguments.get("prompt") is not None:
            raise ConfigError("The hypotheses after a prompt cannot be rescored. Use --search.")
        return self._bind(scales).replace(n_best=max(arguments["beam_size"], arguments["n_best"])).run()

    @torch.no_grad()
    def split_scores(self, found: Hypotheses, scales: Scales, extremes: Sequence[Scales]) -> torch.Tensor:
        """Return the parts [batch, n_best, 1 + terms] of the scores that a search with `scales` has `found`.

        The first part is all that no scale changes, and the others are those that `weights.terms` multiply. Their sum
        is the score before length normalization. A prior's part is not linear in its weight, since it shifts the
        alignments. So it is taken as the straight line between the lowest and the highest weight among `extremes`.
        """
        exponent = evaluate_scale(self.weights.length_exponent, scales)
        rest = found.scores.double() * (found.lengths + 1.0) ** exponent
        parts = []
        for weight, scorer in self._traced_terms:
            parts.append(score_hypotheses(scorer, found.labels, found.lengths).double())
            if factor := evaluate_scale(weight, scales):
                rest = rest - factor * parts[-1]
        if self._subtraction:
            weights = [evaluate_scale(self._subtraction.weight, each) for each in (scales, *extremes)]
            used, low, high = weights[0], min(weights), max(weights)
            acoustic = {
                weight: self._score_with_prior(self._subtraction, weight, found) for weight in {used, low, high}
            }
            parts.append((acoustic[high] - acoustic[low]) / (high - low or 1))
            rest = rest - acoustic[used] + acoustic[low] - low * parts[-1]
        return torch.stack([rest, *parts], 2).cpu()

    def _score_with_prior(self, subtraction: Subtraction, weight: float, found: Hypotheses) -> torch.Tensor:
        assert self._call.is_to(ctc_beam_search)
        lengths, blank = self._call.arguments["lengths"], self._call.arguments["blank"]
        frames, _, blank = prepare_ctc_frames(subtraction.repeat(weight), lengths, blank)
        return score_ctc_labels(frames, blank, found.labels, found.lengths).double()
