"""Run a user's program as `python` would, with the `returnn` names in place."""

import runpy
import sys
from pathlib import Path

from ritorno.compat.finder import activate


def main() -> None:
    """The command line is `SCRIPT ...` or `-m MODULE ...`."""
    activate()
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
