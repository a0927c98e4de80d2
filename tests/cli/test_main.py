"""The command line, run as a separate process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ritorno.report import progress
from tests.support.ranks import no_launcher


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_help_answers_without_torch():
    done = run(sys.executable, "-X", "importtime", "-m", "ritorno", "--help")
    assert done.returncode == 0
    assert "forward" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: CONFIG"),
        (["train"], "needs a config file"),
        (["trian", "config.py"], "Did you mean 'train'?"),
        (["config.py", "--device", "cpu"], "++device cpu"),
        (["config.py", "++num_epochs"], "++num_epochs needs the form ++key value"),
    ],
)
def test_wrong_arguments(arguments, message):
    done = run(sys.executable, "-m", "ritorno", *arguments)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.slow
def test_the_script_runs_a_config_of_any_name_over_a_returnn_on_its_path(project):
    Path("checkout/returnn").mkdir(parents=True)
    Path("checkout/returnn/__init__.py").write_text("raise SystemExit('the checkout was imported')")
    Path("own_module.py").write_text("epochs = 1")
    source = f"import sys; sys.path.insert(0, 'checkout')\n{Path('config.py').read_text()}"
    source += "import tree, own_module\nnum_epochs = own_module.epochs"
    Path("returnn.config").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    done = run(Path(sys.executable).with_name("ritorno"), "returnn.config")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1].startswith("Epoch 1 dev: ce ")


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(project):
    pty = pytest.importorskip("pty")
    project.configure("""
import time as clock
learn = train_step
def train_step(**inputs):
    clock.sleep(0.05)
    learn(**inputs)
    print("word " * 30 + "end")
    rf.ones([]).mark_as_loss("[bold]", as_error=True)
""")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ritorno", "config.py", "++num_epochs", "1"]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "70"}) as job:
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises((OSError, EOFError)):
            while chunk := terminal.read(4096):
                screen += chunk
            raise EOFError
    assert job.returncode == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", screen.decode())
    assert re.search(r"Epoch 1 train [━╸╺]+ \d+%, step \d+, \d+ seqs/s, 0:00:\d\d left\s+ce .*\[bold\] 1", text)
    assert "word " * 30 + "end" in text


@pytest.mark.slow
def test_sigusr1_prints_the_stacks_and_sigterm_ends_the_job(project, ranks):
    project.configure("""
import os, signal
def epoch_start(*, epoch, **_):
    os.kill(os.getpid(), signal.SIGUSR1 if epoch == 1 else signal.SIGTERM)
""")
    output = ranks(count=1, launcher=no_launcher, code=143)
    assert "in epoch_start" in output
    assert "Interrupted by SIGTERM" in output
    assert Path("run/model.001.pt").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_log_on_a_full_disk_is_one_warning(project, cli):
    output = cli("config.py", "++log", "/dev/full")
    assert output.count("No space left on device") == 1
    assert "Epoch 2 dev" in output


def test_a_file_gets_plain_progress_lines(project, cli, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_PER_LINE", 0)
    assert re.search(r"^Epoch 1 train: 100%, step \d+, \d+ seqs/s, 0:00:00 left, ce ", cli("config.py"), re.MULTILINE)
    assert cli("config.py", "++num_epochs", 3, "++log_verbosity", 1) == ""
