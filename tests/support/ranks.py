"""Ranks as real processes on the loopback address. They are forked from one that has imported torch, to save time."""

import contextlib
import multiprocessing.forkserver
import os
import socket
import sys
import time
from pathlib import Path

import pytest

from ritorno.cli.main import main

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
SECONDS = 240


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(index, count, port):
    numbers = {"RANK": index, "LOCAL_RANK": index, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **numbers}


def no_launcher(index, count, port):
    return {}


def be_rank(folder, environment, arguments):
    import torch

    torch.set_num_threads(1)
    os.chdir(folder)
    os.environ.update(LOOPBACK | {name: str(value) for name, value in environment.items()})
    output = os.open("output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    sys.exit(main(arguments))


def start_fork_server():
    """Start the fork server unless it runs, and return its multiprocessing context."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.fork_server"])
    with contextlib.chdir(Path(__file__).parents[2]):  # The server finds `tests` only in its working directory.
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture
def ranks(project):
    """Return a function that runs the command line as several ranks in the project, and checks their exit codes."""
    context = start_fork_server()

    def run(*arguments, count=2, code=0, launcher=torchrun):
        Path("output").write_text("")
        port, words = free_port(), ["config.py", *map(str, arguments)]
        environments = [launcher(index, count, port) for index in range(count)]
        processes = [context.Process(target=be_rank, args=(project.folder, each, words)) for each in environments]
        deadline = time.monotonic() + SECONDS
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(deadline - time.monotonic())
            codes, output = [process.exitcode for process in processes], Path("output").read_text()
        finally:
            for process in processes:
                process.kill()
        assert codes == (code if isinstance(code, list) else [code] * count), output
        return output

    return run
