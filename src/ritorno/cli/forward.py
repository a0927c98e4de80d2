"""`ritorno forward`"""

from ritorno.config.build import build_forwarding
from ritorno.config.values import Config
from ritorno.report.progress import watch
from ritorno.train.forward import forward


def run(config: Config) -> None:
    forward(build_forwarding(config), watch)
