"""`ritorno train`"""

from ritorno.config.build import build_training
from ritorno.config.values import Config
from ritorno.system.ranks import own_rank
from ritorno.system.signals import Stopped, forgo_restarts, interrupt_process_group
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
        if stop.code == OUT_OF_TIME and not own_rank().local_index:
            (interrupt_process_group if training.resume.stop_for_resubmission_when_low_time_left else forgo_restarts)()
        raise
    return {number: epoch.scores for number, epoch in training.store.history.items() if epoch.scores}
