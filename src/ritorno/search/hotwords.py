"""`Hotwords`: contextual biasing, which makes a search favour the user's words and phrases."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import Any

import torch

from ritorno.search.beam import beam_search
from ritorno.search.ctc import ctc_beam_search, ctc_greedy
from ritorno.search.ctc_prefix import CtcPrefix
from ritorno.search.hotword_file import HotwordList, read_hotwords
from ritorno.search.interception import SearchCall, rewrite_searches
from ritorno.search.lexicon import Lexicon
from ritorno.search.ngram import require_vocabulary
from ritorno.search.phrase_matcher import Matches, PhraseMatcher
from ritorno.search.scorer import Scorer, Scores, get_terms, require_scorer
from ritorno.search.word_ngram import WordNGram
from ritorno.system.errors import ConfigError, DataError, format_list, short_repr
from ritorno.system.log import warn_once
from ritorno.text import Vocabulary
from ritorno.text.files import FilePath
from ritorno.text.phrase_spelling import PhraseSpeller

DEFAULT_BONUS = 2.0  # chosen on the dev set of benchmarks/hotwords.py
BEAM_SIZE = 8  # for a search that would otherwise be greedy

_MAX_NAMED = 20


class _PhraseScorer(Scorer):
    can_rise, knows_end, is_capturable = True, False, True

    def __init__(self, matcher: PhraseMatcher, *, once: bool = False) -> None:
        self._matcher, self._once = matcher, once

    def start(self, num_seqs: int, device: torch.device) -> Matches:
        return self._matcher.start(num_seqs, device, once=self._once)

    def extend(self, state: Matches, parents: torch.Tensor, labels: torch.Tensor) -> Matches:
        return self._matcher.advance(state, parents, labels)

    def scores(self, state: Matches) -> Scores:
        return self._matcher.score_labels(state), self._matcher.score_ends(state)


class Hotwords(_PhraseScorer):
    """A scorer that gives each occurrence of a phrase `bonus` for each of its labels, times the phrase's weight.

    `phrases` is a file, a list, or a dict from phrase to weight. A phrase matches whole words, however the labels of
    `vocab` split them, and always earns what its shortest spelling does. It earns that as it is spelled, and gives it
    back if the match fails. With `once`, repeats earn nothing, which keeps an attention decoder from looping.

    Phrases that the labels cannot spell are named in a warning. Raise `UserError` if the list is invalid, or if none of
    it can be spelled.
    """

    is_capturable = True

    def __init__(
        self, phrases: HotwordList, vocab: Vocabulary | dict | str, *, bonus: float | None = None, once: bool = False
    ) -> None:
        bonus = DEFAULT_BONUS if bonus is None else bonus
        if not (isinstance(bonus, int | float) and 0 <= bonus < math.inf):
            raise ConfigError(f"The hotwords' bonus is {short_repr(bonus)}, but must be a number of 0 or more.")
        self._speller = _make_speller(require_vocabulary(vocab))
        self._words: set[str] = set()
        self._refunds: dict[Scorer, Scorer | None] = {}
        bonuses, unspellable = {}, []
        for phrase, weight in read_hotwords(phrases).items():
            forms = self._speller.find_forms(phrase)
            bonuses.update({form.pattern: bonus * weight * forms[0].num_labels for form in forms})
            if not forms:
                unspellable.append(phrase)
            elif bonus * weight > 0:
                self._words.update(forms[0].text.split())
        if unspellable:
            problem = f"The model's labels cannot spell {_name_phrases(unspellable)}"
            if not bonuses:
                raise DataError(f"{problem}. Write the hotwords as the model's transcripts would have them.")
            warn_once(f"{problem}, so these hotwords have no effect.")
        super().__init__(PhraseMatcher(bonuses, self._speller.label_texts), once=once)

    def add_to(self, scorer: Scorer | None, beam_size: int, *, once: bool = False) -> tuple[Scorer, int]:
        """Return a search's scorer with the hotwords added, and its beam size, which is raised from 1 to 8.

        Unlike a plain sum, this waives a `WordNGram`'s cost for hotwords that it lacks, and warns of hotwords that a
        `Lexicon` rules out. `once` is as for the constructor.
        """
        total: Scorer = _PhraseScorer(self._matcher, once=once or self._once)
        if scorer is not None:
            require_scorer(scorer)
            total = scorer + total
            for weight, term in get_terms(scorer):
                if isinstance(term, WordNGram | Lexicon) and (refund := self._get_refund(term)):
                    total += weight * refund
        return total, BEAM_SIZE if beam_size == 1 else beam_size

    def _get_refund(self, model: WordNGram | Lexicon) -> Scorer | None:
        """Return the scorer that gives back what `model` charges for spelling the hotwords that it lacks."""
        if model not in self._refunds:
            costs = {word: model.get_spelling_cost(word) for word in sorted(self._words)}
            if impossible := [word for word, cost in costs.items() if cost == math.inf]:
                warn_once(f"The search allows only its own words, so it cannot write {_name_phrases(impossible)}.")
            forms = ((self._speller.spell(word), cost) for word, cost in costs.items() if 0 < cost < math.inf)
            refunds = {form.pattern: cost for form, cost in forms if form}
            self._refunds[model] = _PhraseScorer(PhraseMatcher(refunds, self._speller.label_texts)) if refunds else None
        return self._refunds[model]


def make_hotwords(
    given: HotwordList | Hotwords | None, bonus: float | None, vocab: Vocabulary | None
) -> Hotwords | None:
    """Return the scorer for a user's options, or None without any hotword. Raise `UserError` if they are invalid."""
    if bonus is not None and (given is None or isinstance(given, Hotwords)):
        raise ConfigError(f"The hotword bonus is {bonus}, but there is no list of hotwords that it could apply to.")
    if given is None or isinstance(given, Hotwords):
        return given
    weights = read_hotwords(given)
    if not weights:
        if isinstance(given, FilePath):
            warn_once(f"{given} has no hotwords.")
        return None
    if vocab is None:
        raise ConfigError("Hotwords need the vocabulary of the model's output. Set search_target or search_vocab.")
    return Hotwords(weights, vocab, bonus=bonus)


def bias_search_step(step: Callable[..., Any], hotwords: Hotwords) -> Callable[..., Any]:
    """Return a `search_step` that adds `hotwords` to each search that `step` calls.

    That function raises `ConfigError` if `step` calls no search that can take them.
    """

    @wraps(step)
    def biased_step(**arguments: Any) -> Any:
        calls = []

        def add_hotwords(call: SearchCall) -> SearchCall:
            calls.append(call.function)
            return _add_to_call(call, hotwords)

        with rewrite_searches(add_hotwords):
            found = step(**arguments)
        if not calls:
            raise ConfigError(
                "Hotwords need search_step to call beam_search, or a CTC or transducer search of ritorno.search."
            )
        return found

    return biased_step


def _add_to_call(call: SearchCall, hotwords: Hotwords) -> SearchCall:
    if call.is_to(ctc_greedy):
        call = SearchCall.bind(ctc_beam_search, **call.arguments, beam_size=1)
    scorer = call.arguments["scorer"]
    # Only frames limit how often a phrase can be repeated for its bonus.
    is_unbounded = call.is_to(beam_search) and not any(isinstance(term, CtcPrefix) for _, term in get_terms(scorer))
    scorer, beam_size = hotwords.add_to(scorer, call.arguments["beam_size"], once=is_unbounded)
    return call.replace(scorer=scorer, beam_size=beam_size)


@lru_cache(maxsize=2)  # A server has other hotwords in each call, and a large vocabulary takes a moment.
def _make_speller(vocab: Vocabulary) -> PhraseSpeller:
    return PhraseSpeller(vocab)


def _name_phrases(phrases: Iterable[str]) -> str:
    return format_list(list(map(repr, phrases)), _MAX_NAMED)
