"""`ritorno train`"""

from ritorno.config.build import build_training
from ritorno.config.values import Config
from ritorno.system.ranks import own_rank
from ritorno.system.signals import Stopped, interrupt_process_group
from ritorno.train.pacer import OUT_OF_TIME
from ritorno.train.progress import Watch
from ritorno.train.trainer import Trainer


def run(config: Config, watch: Watch) -> dict[int, dict[str, float]]:
    """Returns each epoch's scores."""
    training = build_training(config)
    try:
        with training.store.locked():
            Trainer(training).run(watch)
    except Stopped as stop:
        # Sisyphus takes an exit code for a failure, and submits a job again only if its own worker is interrupted.
        asks_for_it = training.resume.stop_for_resubmission_when_low_time_left and not own_rank().local_index
        if stop.code == OUT_OF_TIME and asks_for_it:
            interrupt_process_group()
        raise
    return {number: epoch.scores for number, epoch in training.store.history.items() if epoch.scores}
