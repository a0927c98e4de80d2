"""`ritorno eval`"""

from contextlib import closing

from ritorno.config.build import build_store, read_options
from ritorno.config.loaders import DataOptions, evaluation_loaders
from ritorno.config.values import Config
from ritorno.system.errors import ConfigError
from ritorno.train.evaluation import Evaluator
from ritorno.train.options import ModelOptions, TrainOptions
from ritorno.train.progress import Watch
from ritorno.train.start import trained_model


def run(config: Config, watch: Watch) -> None:
    if config.typed_value("load_epoch") is None and isinstance(config.typed_value("epoch"), int):
        config.set("load_epoch", config.typed_value("epoch"))  # RETURNN's name for it in this task
    model_options, options = read_options(config, ModelOptions), read_options(config, TrainOptions)
    loaders, store = evaluation_loaders(read_options(config, DataOptions)), build_store(config)
    if not loaders:
        raise ConfigError("There is nothing to score: the config has no `dev`, `eval` or `eval_datasets`.")
    model = trained_model(model_options, store, allow_random=config.bool("allow_random_model_init", False))
    evaluator = Evaluator(model, loaders, options)
    for name, loader in loaders.items():
        with closing(loader):
            scores = evaluator.score(name, watch)
        if not store.options.load:
            store.add_scores(model.epoch, name, scores.read())
