"""Kill a training again and again, at random moments and within saves, and compare it with an unbroken one.

python -m benchmarks.resume_soak --kills 50
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from ritorno.checkpoint import history

CONFIG = Path(__file__).with_name("small_training.py")
EPOCHS = 6


@dataclass
class Outcome:
    is_equal: bool
    kills: Counter


def soak(folder, *, kills, steps, workers, seed=0):
    """`steps` is the length of the whole training. The kills are spread over it."""
    chance, landed = random.Random(seed), Counter()
    options = ["++num_epochs", EPOCHS, "++steps_per_epoch", steps // EPOCHS]
    finish(folder / "whole", *options, "++torch_dataloader_opts", {"num_workers": 0})
    broken = folder / "broken"
    options += ["++save_interval_steps", 4]
    for target in sorted(chance.sample(range(steps * 9 // 10), kills)):
        readers = "++torch_dataloader_opts", {"num_workers": chance.randint(0, workers)}
        landed[interrupt(broken, [*options, *readers], target, chance)] += 1
    finish(broken, *options)
    return Outcome(result(broken) == result(folder / "whole"), landed)


def start(folder, *options):
    folder.mkdir(exist_ok=True)
    (folder / "step").write_text("")
    command = [sys.executable, "-m", "ritorno", CONFIG, *options]
    with (folder / "log").open("a") as log:
        return subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log)


def finish(folder, *options):
    if start(folder, *options).wait():
        sys.exit((folder / "log").read_text()[-2000:])


def interrupt(folder, options, target, chance):
    """Let the job get to the step `target`, strike a moment later, and return where that landed."""
    drafts = lambda: list(folder.glob("run/.*.part"))  # noqa: E731
    how = chance.choice(["in a save", "in a save", "anywhere", "anywhere", "SIGTERM"])
    began, job = time.time(), start(folder, *options)
    while job.poll() is None and int((folder / "step").read_text() or -1) < target:
        time.sleep(0.002)
    if how == "in a save":
        while job.poll() is None and not any(modified(draft) > began for draft in drafts()):
            time.sleep(0.0002)
    time.sleep(chance.uniform(0, 0.002 if how == "in a save" else 0.05))
    job.send_signal(signal.SIGTERM if how == "SIGTERM" else signal.SIGKILL)
    if job.wait() not in (0, 143, -signal.SIGKILL, -signal.SIGTERM):
        sys.exit((folder / "log").read_text()[-2000:])
    if job.returncode != -signal.SIGKILL:
        return "by SIGTERM" if job.returncode else "after the end"
    return "by SIGKILL in a save" if any(modified(draft) > began for draft in drafts()) else "by SIGKILL elsewhere"


def modified(path):
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


def result(folder):
    """The last weights, plain and averaged, as bytes; all rates and scores; and which checkpoints were kept."""
    states = [torch.load(folder / f"run/model.{EPOCHS:03d}{kind}.pt")["model"] for kind in ("", ".avg")]
    epochs = history.read(folder / "run/learning_rates")
    return (
        [{name: tensor.numpy().tobytes() for name, tensor in state.items()} for state in states],
        {number: (epoch.learning_rate, epoch.scores) for number, epoch in epochs.items()},
        sorted(path.name for path in folder.glob("run/model*")),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--workers", type=int, default=2, help="each job has up to so many")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        outcome = soak(Path(folder), **vars(parser.parse_args()))
    print("Interrupted:", ", ".join(f"{count} {where}" for where, count in sorted(outcome.kills.items())))
    print(f"Weights, scores and kept files {'equal' if outcome.is_equal else 'DIFFER from'} an unbroken run's.")
    sys.exit(not outcome.is_equal)


if __name__ == "__main__":
    main()
