"""On a GPU: milliseconds a step under both frameworks, with and without CUDA graphs. `python -m benchmarks.graphs`

Further arguments, such as `++size 4 ++torch_amp bfloat16`, go to the config.
"""

from benchmarks.step_times import print_table

COLUMNS = [
    ("Ritorno", "ritorno", "++graphs", 0),
    ("with graphs", "ritorno", "++graphs", 1),
    ("RETURNN", "returnn", "++graphs", 0),
    ("with graphs", "returnn", "++graphs", 1),
]

if __name__ == "__main__":
    print_table(__doc__, ["speech", "translation", "small"], COLUMNS)
