"""On a GPU: milliseconds a step under both frameworks, with and without CUDA graphs. `python -m benchmarks.graphs`

Further arguments, such as `++size 4 ++torch_amp bfloat16`, go to the config.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.against_returnn import ROOT, run
from benchmarks.corpus import write_corpus

WORKLOADS = "speech", "translation", "small"


def milliseconds(module, *arguments):
    try:
        report = run(module, ROOT / "benchmarks/graphs_config.py", *arguments)
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return "failed"
    return f"{1000 * report['steps'] / report['count']:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, action="append", help="one row; may be repeated")
    arguments, for_config = parser.parse_known_args()
    print("| Workload | Ritorno | with graphs | RETURNN | with graphs |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as corpus:
        write_corpus(Path(corpus))
        for workload in arguments.only or WORKLOADS:
            options = "++workload", workload, "++corpus", corpus, *for_config
            cells = [milliseconds(each, *options, "++graphs", on) for each in ("ritorno", "returnn") for on in (0, 1)]
            print(f"| `{workload}` | {' | '.join(cells)} |", flush=True)
