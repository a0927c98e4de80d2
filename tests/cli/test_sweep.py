import contextlib
import io
import json
import shutil
import statistics
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from ritorno.checkpoint import history
from ritorno.cli.sweep_worker import work_on_run
from ritorno.jobs.sweep import processes
from ritorno.jobs.sweep.grid import make_file_name, parse_grid
from ritorno.system.errors import ConfigError
from ritorno.system.locks import lock_for_writing
from tests.support.project import CONVOLUTION

SHORT = "num_epochs = 1\n"
SCHEDULE = "import ritorno\ndynamic_learning_rate = ritorno.warmup_linear(warmup=0.1, end=2)\n"
BY_SPLIT = """
split = config.value("split", "dev")
search_data = {**dev, "corpus_file": f"{split}.txt"}
search_output_file, log, metrics_file = "run/hypotheses", "run/log", "run/metrics.jsonl"
"""
SIGNALS_THE_SWEEP = """
import os, signal
from time import sleep
plain_step = train_step

def train_step(*, model, extern_data):
    if rf.get_run_ctx().step == 3 and os.path.exists("interrupt"):
        os.kill(os.getppid(), signal.SIGTERM)
        sleep(1)
    plain_step(model=model, extern_data=extern_data)
"""


@pytest.fixture
def started(monkeypatch):
    """Makes a sweep do its runs in this process, and lists their folders."""
    folders = []

    def start(command, *, stdout, **_):
        keywords = json.loads(command[-1])
        folders.append(str(Path(keywords["folder"]).relative_to(Path.cwd())))
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            code = work_on_run(**keywords)
        stdout.write(text.getvalue().encode())
        return Mock(returncode=code)

    monkeypatch.setattr(processes, "subprocess", Mock(Popen=start, DEVNULL=subprocess.DEVNULL))
    monkeypatch.setattr(processes, "_POLL_SECONDS", 0)
    return folders


def read_scores(folder, evaluation=""):
    return json.loads(Path(folder, "run.json").read_text())["results"][evaluation]["scores"]


def read_weights(folder):
    weights = torch.load(max(Path(folder).glob("model.???.pt")), weights_only=True)["model"]
    return {name: tensor.tolist() for name, tensor in weights.items()}


@pytest.mark.slow
def test_a_sweep_tabulates_its_runs_and_is_extended_without_repeating_one(project, cli, started):
    project.configure(SHORT + SCHEDULE)
    output = cli("sweep", "config.py", "--grid", "learning_rate=1e-1,0.001", "--seeds", 2)
    folders = [f"sweep/learning_rate={rate}/seed-{seed}" for seed in (1, 2) for rate in ("1e-1", "0.001")]
    assert started == folders
    assert not Path("run").exists()
    epochs = [history.read(Path(folder, "learning_rates"))[1] for folder in folders]
    assert [epoch.learning_rate for epoch in epochs] == [0.1, 0.001, 0.1, 0.001]
    losses = [epoch.scores["dev_loss_ce"] for epoch in epochs[::2]]
    cell = f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
    (best,) = (line for line in output.splitlines() if "best" in line)
    assert best.startswith("1e-1")
    assert cell in best
    assert cell in Path("sweep/report.html").read_text()

    output = cli("sweep", "config.py", "--grid", "learning_rate=0.1", "--seeds", 3, "++device", "cpu")
    assert started[4:] == ["sweep/learning_rate=1e-1/seed-3"]
    assert "\n0.001 " in output
    cli("report", "sweep", "--output", "again.html")
    assert "learning_rate=1e-1 seed 3" in Path("again.html").read_text()

    assert "--ranks 1, not 2" in cli("sweep", "config.py", "--ranks", 2, code=1)
    assert "++noise 0.1" in cli("sweep", "config.py", "++noise", 0.1, code=1)
    project.configure(SHORT + SCHEDULE + "batch_size = 40")
    assert "batch_size from 30 to 40" in cli("sweep", "config.py", "--grid", "learning_rate=0.5", code=1)
    assert len(started) == 5


@pytest.mark.slow
def test_seeds_change_the_weights_the_dropout_and_the_order(project, cli, started):
    project.configure(
        """
first_step = train_step
def train_step(*, model, extern_data):
    if rf.get_run_ctx().train_flag:
        note("step", model.output.weight.raw_tensor.sum().item(), torch.rand(1).item(), time.dyn_size.tolist())
    first_step(model=model, extern_data=extern_data)
epoch_start = epoch_end = None
batch_size, max_seqs, online_shuffle_batches = None, 40, 2
"""
    )
    cli("sweep", "config.py", "--seeds", 3)
    _, weights, random_numbers, orders = zip(*project.events(), strict=True)
    assert len(set(weights[::2])) == 3
    assert len(set(random_numbers)) == 6
    assert len(set(map(tuple, orders))) == 6  # No seed has the order of another seed's next epoch.
    cli("train", "config.py")
    assert read_weights("sweep/seed-1") == read_weights("run")


@pytest.mark.slow
def test_the_test_set_is_scored_once_without_training(project, cli, started):
    project.configure(CONVOLUTION + SHORT + BY_SPLIT)
    Path("test.txt").write_text("a b\ne e e d\n")
    assert "trains nothing" in cli("sweep", "config.py", "--score", "split=test", code=1)
    cli("train", "config.py")
    shutil.move("run/model.001.pt", "initial.pt")
    shutil.rmtree("run")
    command = "sweep", "config.py", "++load", "initial.pt", "++num_epochs", 3, "--seeds", 2
    cli(*command)
    num_events = len(project.events())
    assert "spilt" in cli(*command, "--score", "spilt=test", code=1)
    for _ in range(2):
        output = cli(*command, "--score", "split=test")
    assert started == ["sweep/seed-1", "sweep/seed-2"] * 2
    assert len(project.events()) == num_events
    assert "WER % (split=test)" in output
    assert "from <bdi>ritorno search with the checkpoint last, ++split test<" in Path("sweep/report.html").read_text()
    assert not Path("run").exists()
    for split, evaluation in ("dev", ""), ("test", "split=test"):
        alone = cli("search", "config.py", "++load", "sweep/seed-2/model.003.pt", "++split", split, "--output", "-")
        assert f"WER {read_scores('sweep/seed-2', evaluation)['wer']:.2f}%" in alone

    Path("test.txt").write_text("a b\n")
    assert "outdated" in cli(*command)
    assert "outdated" not in cli(*command, "--score", "split=test")
    assert started == ["sweep/seed-1", "sweep/seed-2"] * 3

    project.configure(CONVOLUTION + SHORT + BY_SPLIT + "search_metric = 'ser'")
    output = cli(*command)
    assert "SER %" in output
    assert "outdated" in output
    assert len(project.events()) == num_events


@pytest.mark.slow
def test_a_failed_run_is_shown_and_tried_again(project, cli, started):
    project.configure(
        SHORT
        + """
def get_model():
    if config.int("random_seed", 0) == 43 and not os.path.exists("mended"):
        raise ValueError("no <luck>")
    return Net()
import os
"""
    )
    output = cli("sweep", "config.py", "--seeds", 2, code=1)
    assert "no <luck>" in output
    page = Path("sweep/report.html").read_text()
    assert f"{read_scores('sweep/seed-1')['dev_loss_ce']:.4f} (only 1 of 2 seeds)" in page
    assert "no &lt;luck&gt;" in page
    Path("mended").touch()
    assert "failed" not in cli("sweep", "config.py", "--seeds", 2)
    assert started == ["sweep/seed-1", "sweep/seed-2", "sweep/seed-2"]


def test_no_run_trains_with_a_config_that_was_edited_during_the_sweep(project, cli, started):
    project.configure(SHORT + "def epoch_end(): open('config.py', 'a').write('noise = 0.5\\n')\n")
    assert cli("sweep", "config.py", "--seeds", 2, code=1).count("config.py has changed") == 2
    assert not list(Path("sweep/seed-2").glob("model*"))


def test_slurms_time_limit_stops_the_sweep(project, cli, started, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1")
    assert "time limit" in cli("sweep", "config.py", "--seeds", 2, code=75)
    assert started == ["sweep/seed-1"]
    assert "unfinished" in Path("sweep/report.html").read_text()


@pytest.mark.slow
def test_a_signal_stops_the_processes_and_the_sweep_resumes(project, cli, request):
    project.configure(SHORT + SIGNALS_THE_SWEEP)
    Path("interrupt").touch()
    assert "SIGTERM" in cli("sweep", "config.py", "--seeds", 2, code=143)
    assert Path("sweep/seed-1/model.resume").exists()
    assert not Path("sweep/seed-2").exists()
    Path("interrupt").unlink()
    request.getfixturevalue("started")
    cli("sweep", "config.py", "--seeds", 2)
    assert "Resum" in Path("sweep/seed-1/log").read_text()
    cli("train", "config.py")
    assert read_weights("sweep/seed-1") == read_weights("run")


@pytest.mark.parametrize(
    ("settings", "arguments", "expected"),
    [
        ("", "--grid learning_rte=1,2", "'learning_rate'"),
        ("only_set = 3", "--grid only_set=1,2", "never reads"),
        ("optimizer = {'class': 'adamw', 'keyed': 0.1}\nx = optimizer['keyed']", "--grid keyed=1,2", "never reads"),
        ("def build(own_rate=0.1):\n    return lambda: own_rate", "--grid own_rate=0,1", "never reads"),
        ("", "--score noise=1,2", "several values for noise"),
        ("", "--score noise=1 --score noise=2", "several values for noise"),
        ("", "--grid cache_size=1,2", "cache_size"),
        ("decay = 0.1\noptimizer = {'class': 'adamw', 'decay': decay}", "--grid decay=0,1", "line"),
        ("def build():\n    return [noise]\nrates = build()", "--grid noise=0,1", "line"),
        ("def build(rate=noise): ...", "--grid noise=0,1", "line"),
        ("half = num_epochs / 2", "--grid num_epochs=2,4", "line"),
        ("learning_rates = [0.1]", "--grid learning_rate=1,2", "learning_rates"),
        ("dynamic_learning_rate = lambda epoch, **_: 1 / epoch", "--grid learning_rate=1,2", "dynamic_learning_rate"),
        ("", "--grid learning_rate=0.1,fast", "fast"),
        ("", "--grid model=a,b", "--output"),
        ("", "--grid random_seed=1,2", "--seeds"),
        ("", "++log my.log", "++log"),
        ("", "--grid noise=0,1 ++noise 2", "both"),
        ("train['random_seed_offset'] = 5", "--seeds 2", "random_seed_offset"),
        ("", "--grid load_epoch=1,2", "--score"),
        ("dev = None", "", "search_step"),
        ("", "--output .", "--output"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(project, cli, settings, arguments, expected):
    project.configure(settings)
    assert expected in cli("sweep", "config.py", *arguments.split(), code=1)
    assert not Path("sweep").exists()


def test_a_dry_run_writes_nothing_and_accepts_a_name_that_a_module_reads(project, cli, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    Path("lab_of_sweep.py").write_text(
        "from returnn.config import get_global_config\ndef get_scale(): return get_global_config().int('scale', 1)"
    )
    project.configure("import lab_of_sweep\nuse_tensorboard, tensorboard_opts = True, {'log_dir': 'shared'}")
    output = cli("sweep", "config.py", "--grid", "scale=1,2", "--grid", "noise=0.1", "--dry-run")
    assert output.count("ritorno train config.py") == 2
    assert "sweep/scale=2,noise=0.1/seed-1/tensorboard" in output
    assert not Path("sweep").exists()


def test_a_command_never_overwrites_the_sweep_of_another(project, cli):
    project.configure("import os\nos.makedirs('sweep', exist_ok=True)\nopen('sweep/sweep.json', 'w').write('other')")
    assert "Another command has just started" in cli("sweep", "config.py", code=1)
    with lock_for_writing(Path("sweep/sweep")):
        assert "Another job is writing" in cli("sweep", "config.py", code=1)
    assert Path("sweep/sweep.json").read_text() == "other"


def test_a_stored_sweep_of_format_1_is_reported(project, cli):
    shutil.copytree(Path(__file__).with_name("sweep_1"), "sweep")
    cli("report", "sweep")
    page = Path("report.html").read_text()
    assert all(cell in page for cell in ("22.59 ± 0.31", "31.50 ± 4.30", "17.60 ± 0.50"))
    Path("sweep/sweep.json").write_text('{"ritorno_sweep": 2}')
    assert "newer" in cli("report", "sweep", code=1)
    Path("sweep/sweep.json").write_text('{"ritorno_sweep": 1')
    assert "sweep.json is damaged" in cli("report", "sweep", code=1)


def test_the_values_of_a_grid_may_hold_commas_and_get_distinct_file_names():
    settings = parse_grid(["a=[1,2],{'b': (3,4)},'x,y',../z,.._z", "n=1"], 1)
    assert [setting["a"] for setting in settings] == ["[1,2]", "{'b': (3,4)}", "'x,y'", "../z", ".._z"]
    names = set(map(make_file_name, settings))
    assert len(names) == 5
    assert not any("/" in name for name in names)


@pytest.mark.parametrize("axes", [["a"], ["a=1,"], ["a=1e-3,0.001"], ["a=1", "a=2"], ["a.b=1"], ["a=[1,2"]])
def test_a_malformed_grid_is_refused(axes):
    with pytest.raises(ConfigError, match="--grid"):
        parse_grid(axes, 1)


@pytest.mark.parametrize(("num_jobs", "expected"), [(2, ["4,5", "6,7"]), (3, ["4", "5", "6"]), (5, [*"45674"])])
def test_parallel_runs_share_the_gpus(monkeypatch, num_jobs, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(processes, "count_gpus", lambda: 4)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in processes.share_devices(num_jobs)] == expected
