"""Train the same configs under Ritorno and RETURNN in turn, and print the median speed-ups. `make benchmark` runs it.

"Start" runs from the launch to the end of the first forward pass, and "steps" from there to the end of the epoch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.corpus import write_corpus

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = "speech", "translation", "small", "loading"


def run(framework, workload, corpus):
    environment = os.environ | ({"PYTHONPATH": str(ROOT / ".returnn")} if framework == "returnn" else {})
    config = ROOT / "benchmarks/workloads.py"
    command = [sys.executable, "-m", framework, config, "++workload", workload, "++corpus", corpus]
    with tempfile.TemporaryDirectory() as folder:
        launch = time.time()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{(done.stdout + done.stderr)[-2000:]}\n{framework} failed on {workload}.")
        report = json.loads(Path(folder, "steps.json").read_text())
    return {"start": report["first"] - launch, "steps": report["end"] - report["first"], "batches": report["sizes"]}


def compare(workload, corpus, repeats):
    pairs = [(run("ritorno", workload, corpus), run("returnn", workload, corpus)) for _ in range(repeats)]
    if any(ours["batches"] != theirs["batches"] for ours, theirs in pairs):
        sys.exit(f"The frameworks made different batches on {workload}.")
    cells = []
    for phase in "steps", "start":
        ratio = statistics.median(theirs[phase] / ours[phase] for ours, theirs in pairs)
        mine, other = (statistics.median(side[phase] for side in runs) for runs in zip(*pairs, strict=True))
        cells.append(f"{phase} {ratio:.1f}x ({mine:.2f} s against {other:.2f} s)")
    return f"{workload}: {', '.join(cells)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, action="append", help="one workload; may be repeated")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each framework")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as corpus:
        write_corpus(Path(corpus))
        for workload in arguments.only or WORKLOADS:
            print(compare(workload, corpus, arguments.repeats), flush=True)
