"""A score such as WER on dev sets, from the config's search, after each epoch."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

from ritorno.data.loader import Loader
from ritorno.system.errors import ConfigError
from ritorno.system.log import log
from ritorno.text.scoring import Score
from ritorno.train.decoding.options import SearchOptions
from ritorno.train.decoding.run import decode, given_references, score_of
from ritorno.train.model import Model
from ritorno.train.progress import Watch


class DevSearch:
    """`loaders` holds the sets by name. What can be checked without a model is checked now, and not after an epoch."""

    def __init__(self, options: SearchOptions, loaders: Mapping[str, Loader]) -> None:
        self.loaders, self.metric = loaders, options.search_metric
        self.latest: dict[str, tuple[int, Score]] = {}
        self._options = replace(options, search_references=given_references(options))
        for name, loader in loaders.items():
            if options.search_references is None and options.search_target not in loader.dataset.spec:
                raise ConfigError(
                    f"search_each_epoch needs references, but the dataset {name!r} has no {options.search_target!r}. "
                    f"Set search_target to one of {', '.join(loader.dataset.spec)}, or set search_references."
                )

    def score(
        self,
        model: Model,
        name: str,
        watch: Watch,
        *,
        label: str | None = None,
        pause: Callable[[], None] = lambda: None,
    ) -> float:
        """Search the set `name`, which the log calls `label`. `pause` is called after each sequence."""
        model.reseed("search", name, model.epoch)
        results = []
        with closing(decode(model, self.loaders[name], self._options, watch)) as decoded:
            for result in decoded:
                results.append(result)
                pause()
        if (score := score_of(results, self._options)) is None:
            raise ConfigError(f"search_each_epoch needs references, but all in the dataset {name!r} are empty.")
        log.info("Epoch %d %s: %s", model.epoch, label or name, score)
        self.latest[label or name] = model.epoch, score
        return score.score
