"""`ritorno train`"""

from ritorno.config.build import build_training
from ritorno.config.values import Config
from ritorno.report.progress import watch
from ritorno.train.trainer import train


def run(config: Config) -> None:
    train(build_training(config), watch)
