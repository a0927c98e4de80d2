"""A table of the milliseconds that a step takes in the last epoch, when all is compiled."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.against_returnn import ROOT, run
from benchmarks.corpus import write_corpus


def milliseconds(module, *arguments):
    try:
        report = run(module, ROOT / "benchmarks/step_times_config.py", *arguments)
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return "failed"
    return f"{1000 * report['steps'] / report['count']:.1f}"


def print_table(description, workloads, columns):
    """Each column is a heading, a framework and that run's arguments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=workloads, action="append", help="one row; may be repeated")
    arguments, for_config = parser.parse_known_args()
    print(f"| Workload | {' | '.join(heading for heading, *_ in columns)} |\n|---|{'---|' * len(columns)}")
    with tempfile.TemporaryDirectory() as corpus:
        write_corpus(Path(corpus))
        for workload in arguments.only or workloads:
            options = "++workload", workload, "++corpus", corpus
            cells = [milliseconds(module, *options, *own, *for_config) for _, module, *own in columns]
            print(f"| `{workload}` | {' | '.join(cells)} |", flush=True)
