"""Milliseconds a step in the third epoch, with and without `torch_compile`. `python -m benchmarks.compiling`

Further arguments, such as `++size 4`, go to the config.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.corpus import write_corpus
from benchmarks.graphs import milliseconds

WORKLOADS = "small", "lstm", "own", "translation"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, action="append", help="one row; may be repeated")
    arguments, for_config = parser.parse_known_args()
    print("| Workload | As it is | Compiled |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as corpus:
        write_corpus(Path(corpus))
        for workload in arguments.only or WORKLOADS:
            options = "++workload", workload, "++corpus", corpus, "++epochs", 3, *for_config
            cells = [milliseconds("ritorno", *options, "++torch_compile", on) for on in (False, True)]
            print(f"| `{workload}` | {' | '.join(cells)} |", flush=True)
