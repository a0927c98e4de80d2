"""The checkpoint that a search takes: the last, the best, a named one, or the mean of several."""

import math
import re
from collections.abc import Sequence

from ritorno.checkpoint import history
from ritorno.checkpoint.format import mean_of, model_path, saved_epochs
from ritorno.checkpoint.manager import CheckpointManager
from ritorno.inference.search.options import SearchOptions
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.options import ModelOptions
from ritorno.runtime.weights import load_weights, trained_model
from ritorno.system.errors import ConfigError, DataError, did_you_mean
from ritorno.system.log import log, warn_once


def chosen_model(
    options: ModelOptions, store: CheckpointManager, search: SearchOptions, *, allow_random: bool
) -> ModelRunner:
    """`load` and `load_epoch` name one checkpoint, and so come before `search_checkpoint`."""
    is_named = store.options.load or (store.options.load_epoch or 0) > 0
    if is_named and search.search_checkpoint is not None:
        warn_once("search_checkpoint has no effect, since `load` or `load_epoch` is set.")
    if is_named or search.search_checkpoint is None or not (store.prefix and saved_epochs(store.prefix)):
        return trained_model(options, store, allow_random=allow_random)
    epochs = _epochs(search, store)
    weights = mean_of([model_path(store.prefix, epoch) for epoch in epochs], store.read)
    model = ModelRunner(options, epoch=epochs[-1], step=weights.step)
    load_weights(model, weights, store.options, "inference")
    if len(epochs) > 1:
        log.info("The weights are the mean of the epochs %s", ", ".join(map(str, epochs)))
    return model


def _epochs(search: SearchOptions, store: CheckpointManager) -> list[int]:
    choice, saved = search.search_checkpoint, saved_epochs(store.prefix)
    if not isinstance(choice, str):
        epochs = [choice] if isinstance(choice, int) else sorted(set(choice or ()))
        if not epochs or set(epochs) - set(saved):
            raise ConfigError(f"search_checkpoint is {choice}, but the saved epochs are {', '.join(map(str, saved))}.")
        return epochs
    if not (match := re.fullmatch(r"(last|best)(?::([1-9]\d{0,5}))?", choice)):
        raise ConfigError(
            f'search_checkpoint is {choice!r}, but must be like "last", "best", "best:3", 8 or [8, 9, 10]. '
            "A file is named by `load`."
        )
    ranking, count = saved[::-1] if match[1] == "last" else _best_first(saved, store, search), int(match[2] or 1)
    if len(ranking) < count:
        warn_once(f"search_checkpoint is {choice!r}, but there are only {len(ranking)} such checkpoints.")
    return sorted(ranking[:count])


def _best_first(saved: Sequence[int], store: CheckpointManager, search: SearchOptions) -> list[int]:
    if store.history_path is None:
        raise ConfigError("To find the best checkpoint, the config needs the training's learning_rate_file.")
    entries = history.read(store.history_path)
    costs = {epoch: entry.costs for epoch, entry in entries.items() if epoch in saved}
    names = sorted({name for own in costs.values() for name in own})
    on_dev = [name for name in names if name.startswith("dev_")]
    on_dev.sort(key=lambda name: (name != f"dev_{search.search_metric}", "_loss" in name))
    if (name := search.search_checkpoint_score or next(iter(on_dev), "dev_loss")) not in names:
        raise ConfigError(
            f"{store.history_path} has no score {name!r} for a saved epoch. Set search_checkpoint_score. "
            + did_you_mean(name, names)
        )
    values = {epoch: own[name] for epoch, own in costs.items() if not math.isnan(own.get(name, math.nan))}
    if not (ranking := sorted(values, key=lambda epoch: (values[epoch], -epoch))):
        raise DataError(f"In {store.history_path}, {name} is NaN for all saved epochs. Set search_checkpoint_score.")
    log.info("The best %s is %.4g, in epoch %d", name, entries[ranking[0]].scores[name], ranking[0])
    return ranking
