"""`ritorno eval`"""

from contextlib import closing

from ritorno.config.build import build_dev_search, build_store, read_options
from ritorno.config.loaders import DataOptions, evaluation_loaders
from ritorno.config.values import Config
from ritorno.system.errors import ConfigError
from ritorno.train.evaluation import Evaluator
from ritorno.train.history import Epoch
from ritorno.train.options import ModelOptions, TrainOptions
from ritorno.train.progress import Watch
from ritorno.train.start import trained_model


def run(config: Config, watch: Watch) -> dict[str, float]:
    """Returns the scores of all sets."""
    if config.typed_value("load_epoch") is None and isinstance(config.typed_value("epoch"), int):
        config.set("load_epoch", config.typed_value("epoch"))  # RETURNN's name for it in this task
    model_options, options = read_options(config, ModelOptions), read_options(config, TrainOptions)
    data = read_options(config, DataOptions)
    loaders, store = evaluation_loaders(data), build_store(config)
    search = build_dev_search(config, data, loaders)
    if not loaders:
        raise ConfigError("There is nothing to score: the config has no `dev`, `eval` or `eval_datasets`.")
    model = trained_model(model_options, store, allow_random=config.bool("allow_random_model_init", False))
    evaluator = Evaluator(model, loaders, options)
    found: dict[str, float] = {}
    for name, loader in loaders.items():
        scores = Epoch(0)
        with closing(loader):
            scores.record(name, evaluator.score(name, watch).read())
        if search and name in search.loaders:
            scores.record_metric(name, search.metric, search.score(model, name, watch))
        if not store.options.load:
            store.add_scores(model.epoch, scores)
        found |= scores.scores
    return found
