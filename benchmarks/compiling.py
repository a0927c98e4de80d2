"""Milliseconds a step in the third epoch, with and without `torch_compile`. `python -m benchmarks.compiling`

Further arguments, such as `++size 4`, go to the config.
"""

from benchmarks.step_times import print_table

COLUMNS = [
    ("As it is", "ritorno", "++epochs", 3, "++torch_compile", False),
    ("Compiled", "ritorno", "++epochs", 3, "++torch_compile", True),
]

if __name__ == "__main__":
    print_table(__doc__, ["small", "lstm", "own", "translation"], COLUMNS)
