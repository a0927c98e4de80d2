"""Train the same configs under Ritorno and RETURNN in turn, beside plain torch, and print a table of median ratios.

"Start" runs from the launch to the end of the first forward pass, and "steps" from the fourth to the end of the epoch.
Two steps in between are profiled, for the share of matrix products. Further arguments, such as `++size 2` or
`++torch_amp bfloat16`, go to the config.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.corpus import write_corpus

ROOT = Path(__file__).resolve().parents[1]
BY_HAND = "speech", "translation", "small"
# Each row's workload, the factors on its corpus, and the options of its config.
ROWS = {
    **{name: (name, {}, ()) for name in (*BY_HAND, "loading", "lstm", "language", "own")},
    "speech, length x10": ("speech", {"length": 10, "scale": 0.06}, ()),
    "small, batch x10": ("small", {"scale": 4}, ("++max_seqs", 80, "++batch_size", 10_000)),
    "loading, corpus x10": ("loading", {"scale": 10}, ()),
}
HEADER = """| Workload | Steps | Seconds | Plain torch | In products | Start | Memory |
|---|---|---|---|---|---|---|"""


def environment_for(module):
    """Return the environment in which `python -m module` finds this checkout, and RETURNN if it is the module."""
    paths = [ROOT / ".returnn"] * (module == "returnn") + [ROOT, ROOT / "src", os.environ.get("PYTHONPATH", ROOT)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def run(module, *arguments):
    environment = environment_for(module)
    command = [sys.executable, "-m", module, ROOT / "benchmarks/workloads.py", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        launch = time.time()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{(done.stdout + done.stderr)[-2000:]}\n{module} failed.")
        report = json.loads(Path(folder, "steps.json").read_text())
    return report | {"start": report["first"] - launch, "steps": report["end"] - report["began"]}


def compare(name, repeats, extra):
    """A row of the table. Ratios are RETURNN's time over the other's, and pairs have Ritorno first."""
    workload, factors, options = ROWS[name]
    modules = ["ritorno", "returnn", *["benchmarks.by_hand"] * (workload in BY_HAND)]
    with tempfile.TemporaryDirectory() as corpus:
        write_corpus(Path(corpus), **factors)
        arguments = "++workload", workload, "++corpus", corpus, "++profile", int(workload != "loading")
        rounds = [[run(module, *arguments, *options, *extra) for module in modules] for _ in range(repeats)]
    if any(report["sizes"] != reports[0]["sizes"] for reports in rounds for report in reports):
        sys.exit(f"The frameworks made different batches on {name}.")

    def gain(phase, side=0):
        return f"{median(reports[1][phase] / reports[side][phase] for reports in rounds):.1f}x"

    def each(key, form, unit=1, sides=2):
        values = ([report[key] / unit for report in runs if key in report] for runs in zip(*rounds, strict=True))
        return " / ".join([format(median(side), form) for side in values if side][:sides])

    cells = gain("steps"), each("steps", ".3g"), gain("steps", 2) if len(modules) > 2 else ""
    cells += each("products", ".0%", sides=3), gain("start"), each("memory", ".1f", 2**30) + " GiB"
    return f"| `{name}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ROWS, action="append", help="one row; may be repeated")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each framework")
    arguments, for_config = parser.parse_known_args()
    print(HEADER)
    for row in arguments.only or ROWS:
        print(compare(row, arguments.repeats, for_config), flush=True)
