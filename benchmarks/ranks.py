"""What a second rank gains in speed, and what sharding saves in memory: `python -m benchmarks.ranks`.

Each rank has one thread. The speed is that of an epoch of the speech workload, whose batches the ranks split.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.against_returnn import run
from benchmarks.corpus import write_corpus

LARGE = "++workload", "translation", "++size", 1000 / 256, "++batch_size", 100  # 100 million parameters


def on_ranks(count, corpus, options, *arguments):
    arguments += "++corpus", corpus, "++threads", 1, "++dry_run", True
    return run("ritorno", *arguments, "--ranks", count, "++torch_distributed", {"shard_data": True, **options})


def seconds_per_epoch(count, corpus):
    """The clock starts within the first step, whose backward pass is about two thirds of it."""
    report = on_ranks(count, corpus, {}, "++workload", "speech")
    return report["steps"] / (len(report["sizes"]) - 1 / 3) * len(report["sizes"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder))
        gains = [seconds_per_epoch(1, folder) / seconds_per_epoch(2, folder) for _ in range(repeats)]
        print(f"Two ranks against one: {median(gains):.2f}x ({', '.join(f'{gain:.2f}' for gain in gains)})", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), scale=0.04)
        for count, is_sharded in (1, False), (2, False), (2, True), (4, True):
            peak = on_ranks(count, folder, {"fsdp": is_sharded}, *LARGE)["memory"]
            print(f"Peak memory of rank 0 of {count}{', sharded' * is_sharded}: {peak / 2**20:,.0f} MiB", flush=True)
