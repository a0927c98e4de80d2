"""What a long training costs besides its steps: memory and open files over many epochs, and the saves for a resume.

python -m benchmarks.long_run --epochs 200
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIG = Path(__file__).with_name("small_training.py")

# A second config, which runs in the job and notes what it measures.
PROBES = """
import psutil, time as clock
from ritorno.train.pacer import Pacer
from contextlib import contextmanager

def note(name, *figures):
    with open(name, "a") as file:
        print(*figures, file=file)

def epoch_end(*, dataset_name):
    if dataset_name == "train":
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        note("epochs", sum(each.memory_full_info().uss for each in tree) / 2**20, sum(each.num_fds() for each in tree))

@contextmanager
def timed(self, step, saving=Pacer.saving):
    began = clock.monotonic()
    with saving(self, step):
        yield
    note("saves", clock.monotonic() - began)

Pacer.saving = timed
"""


def run(folder, table, *options):
    """The rows of figures that the job notes in the file `table`."""
    (folder / "probes.py").write_text(PROBES)
    command = [sys.executable, "-m", "ritorno", CONFIG, "probes.py", *options]
    subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return [list(map(float, line.split())) for line in (folder / table).read_text().splitlines()]


def growth(folder, epochs, workers):
    """The process tree's MiB and open files in the second quarter of the epochs, and in the last."""
    options = "++num_epochs", epochs, "++steps_per_epoch", 4, "++torch_dataloader_opts", {"num_workers": workers}
    rows, quarter = run(folder, "epochs", *options, "++save_interval_steps", 2), epochs // 4
    parts = rows[quarter : 2 * quarter], rows[-quarter:]
    return [[statistics.median(column) for column in zip(*part, strict=True)] for part in parts]


def save_seconds(folder, width):
    options = "++num_epochs", 1, "++steps_per_epoch", 10, "++width", width, "++save_interval_steps", 2
    seconds = statistics.median(row[0] for row in run(folder, "saves", *options)[:-1])
    return seconds, (folder / "run/model.001.opt.pt").stat().st_size + (folder / "run/model.001.pt").stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--width", type=int, default=768, help="of the model whose saves are timed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        early, late = growth(Path(folder), arguments.epochs, arguments.workers)
    print(f"From the second quarter of {arguments.epochs} epochs to the last, with {arguments.workers} workers:")
    print(f"  memory {early[0]:.0f} to {late[0]:.0f} MiB, open files {early[1]:.0f} to {late[1]:.0f}")
    with tempfile.TemporaryDirectory() as folder:
        seconds, size = save_seconds(Path(folder), arguments.width)
    print(f"A save of {size / 2**20:.0f} MiB takes {seconds:.2f} s, {seconds / 600:.2%} of the default 10 minutes.")


if __name__ == "__main__":
    main()
