"""Restarts, time limits and watchdogs, with real processes and real signals."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import resume_soak
from tests.support.project import INTERRUPTIBLE
from tests.support.ranks import no_launcher

COMMAND = [sys.executable, "-m", "ritorno", "config.py"]


@pytest.mark.slow
def test_the_manager_restarts_after_a_kill_and_forwards_a_signal(project, cli, ranks):
    project.configure(f"""{INTERRUPTIBLE}
from ritorno.system.signals import signal_requests
noise, use_train_proc_manager, save_interval_steps, watched_step = 0.3, True, 2, train_step
def train_step(**inputs):
    if rf.get_run_ctx().step == 5 and not os.path.exists("crashed"):
        open("crashed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if rf.get_run_ctx().step == 12 and use_train_proc_manager:
        os.kill(os.getppid(), signal.SIGTERM)
        while not signal_requests.stop:
            os.sched_yield()
    watched_step(**inputs)
""")
    output = ranks(count=1, launcher=no_launcher, code=143)
    assert "exit code 137" in output
    assert "restarted" in output
    assert project.checkpoint("model.resume")["step"] == 13
    cli("config.py", "++use_train_proc_manager", False)
    resumed = project.result()
    project.clear()
    cli("config.py", "++use_train_proc_manager", False)
    assert resumed == project.result()


@pytest.mark.slow
def test_for_sisyphus_a_job_that_is_out_of_time_interrupts_its_group(project):
    project.configure("stop_for_resubmission_when_low_time_left = True")
    enable_sigint = "signal.signal(signal.SIGINT, signal.SIG_DFL)"  # A shell's background jobs ignore SIGINT.
    worker = [sys.executable, "-c", f"import signal, subprocess; {enable_sigint}; subprocess.run({COMMAND})"]
    env = os.environ | {"SLURM_JOB_END_TIME": str(int(time.time()) + 30)}
    # In a session of its own, the group holds these two processes only.
    done = subprocess.run(worker, env=env, start_new_session=True, capture_output=True, check=False, timeout=200)
    assert done.returncode == -signal.SIGINT
    assert Path("run/model.resume").exists()


@pytest.mark.slow
def test_the_watchdog_shows_a_stalled_step_and_a_hung_gpu_query_ends_the_job(project):
    project.configure("""
import ctypes, ritorno.runtime.device
torch_watch_stall, ritorno.runtime.device._PROBE_SECONDS = {"timeout": 0.2, "repeat": 1}, 1
def stuck_in_the_driver():
    while True:
        ctypes.PyDLL(None).pause()
torch.cuda.is_available = stuck_in_the_driver
""")
    done = subprocess.run(COMMAND, capture_output=True, text=True, check=False, timeout=200)
    assert done.returncode == -signal.SIGKILL
    assert "No step has ended for 0.2 s" in done.stderr
    assert "Timeout: the first CUDA query has not ended after 1 s on " in done.stderr


@pytest.mark.slow
def test_a_killed_training_resumes_to_the_same_result(tmp_path, cli, monkeypatch):
    def run_in_this_process(folder, *options):
        folder.mkdir(exist_ok=True)
        with contextlib.chdir(folder):
            cli(resume_soak.CONFIG, *options)

    monkeypatch.setattr(resume_soak, "run_to_end", run_in_this_process)
    assert resume_soak.soak(tmp_path, kills=1, steps=24, workers=0).is_equal


@pytest.mark.slow
def test_a_managed_job_shows_the_whole_traceback_if_asked(project, ranks):
    project.configure("use_train_proc_manager, get_model = True, lambda: 1 / 0")
    assert "Traceback (most recent call last)" in ranks("--traceback", count=1, launcher=no_launcher, code=1)
