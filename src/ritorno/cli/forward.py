"""`ritorno forward`"""

from ritorno.config.build import build_store, read_options
from ritorno.config.loaders import DataOptions, forward_loader
from ritorno.config.values import Config
from ritorno.train.forward import forward
from ritorno.train.options import ForwardOptions, ModelOptions
from ritorno.train.progress import Watch
from ritorno.train.start import trained_model


def run(config: Config, watch: Watch) -> None:
    model_options, options = read_options(config, ModelOptions), read_options(config, ForwardOptions)
    data = forward_loader(read_options(config, DataOptions))
    model = trained_model(model_options, build_store(config), allow_random=options.allow_random_model_init)
    forward(model, data, options, watch)
