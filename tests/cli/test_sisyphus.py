"""The folder that `ritorno returnn-root` writes, used in the same ways as by Sisyphus's jobs."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from returnn.tensor import Dim

from tests.support.project import CONFIG, INTERRUPTIBLE
from tests.support.ranks import LOOPBACK, SECONDS

# A config that Sisyphus generates rebinds the name `config` to a dict, and then makes its entries globals.
INJECTED = """
config = {"target": "classes", "device": "cpu", "log": ["./returnn.log"], "log_verbosity": 3, **%r}
locals().update(**config)
"""

ON_HDF = """
train, dev = ({"class": "HDFDataset", "files": [name]} for name in ("train.hdf", "dev.hdf"))
train, dev = (
    {"class": "MetaDataset", "datasets": {"hdf": hdf}, "data_map": {"data": ("hdf", "classes")}} for hdf in (train, dev)
)
"""

SEARCH = """
class Hypotheses(Collect):
    def finish(self):
        with open("search_out.py", "w") as file:
            file.write(repr({tag: " ".join("abcde"[i] for i in seen["best"]) for tag, seen in self.seen.items()}))
        super().finish()

forward_callback = Hypotheses
"""


@pytest.fixture
def root(tmp_path_factory, cli):
    folder = tmp_path_factory.mktemp("returnn")
    cli("returnn-root", folder)
    return folder


@pytest.fixture
def script(root, monkeypatch, capsys):
    """A function that runs one of the folder's scripts as the main program, but in this process."""

    def run(name, *arguments, code=0):
        monkeypatch.setattr(sys, "argv", [str(root / name), *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            runpy.run_path(str(root / name), run_name="__main__")
        output = capsys.readouterr()
        assert exit.value.code == code, output.out + output.err
        return output.out + output.err

    return run


@pytest.mark.slow
def test_a_pipeline_from_data_to_a_word_error_rate(project, script):
    runtime = pytest.importorskip("onnxruntime")
    folder = project.folder

    def configure(settings, **injected):
        (folder / "returnn.config").write_text(f"#!rnn.py\n{CONFIG}{settings}{INJECTED % injected}")

    for name in "train", "dev":
        configure(f"train = {name}")
        (folder / f"{name}.hdf").touch()
        script("tools/hdf_dump.py", "returnn.config", f"{name}.hdf", "--epoch", 1)

    training = {"task": "train", "learning_rate_file": "learning_rates", "model": str(folder / "models/epoch")}
    training |= {"save_interval": 1, "cleanup_old_models": {"keep": [1]}, "use_horovod": False}
    stop = "job = config\n" + INTERRUPTIBLE.replace("config.", "job.")
    configure(ON_HDF + stop, num_epochs=2, **training)
    script("rnn.py", "returnn.config", "++at", 13, code=143)
    assert not (folder / "models/epoch.002.pt").exists()
    script("rnn.py", "returnn.config")
    configure(ON_HDF + stop, num_epochs=3, **training)
    script("rnn.py", "returnn.config")
    assert [event[2] for event in project.events() if event[:2] == ("step", True)] == list(range(30))
    assert "epoch.003.pt" in (folder / "returnn.log").read_text()

    epochs = eval((folder / "learning_rates").read_text(), {"EpochData": SimpleNamespace, "nan": np.nan, "inf": np.inf})
    best = sorted(epochs, key=lambda epoch: epochs[epoch].error["dev_loss_ce"])
    listing = script("tools/get-best-model-epoch.py", "--learning-rate-file", "learning_rates", "--key", "dev_loss_ce")
    assert [line.partition(":")[0] for line in listing.splitlines()] == [f"Epoch {epoch}" for epoch in best]

    paths = [f"models/epoch.{epoch:03}.pt" for epoch in best[:2]]
    script("tools/torch_avg_checkpoints.py", "--checkpoints", *paths, "--output_path", "model/average.pt")
    first, second, mean = (torch.load(path) for path in (*paths, "model/average.pt"))
    torch.testing.assert_close(
        mean["model"], {key: (x + second["model"][key]) / 2 for key, x in first["model"].items()}
    )
    assert (mean["merged_epochs"], mean["merged_steps"]) == (best[:2], [10 * epoch for epoch in best[:2]])

    configure(f"{ON_HDF}{SEARCH}del model", task="forward", load="model/average.pt", tf_log_dir="returnn-tf-log")
    script("rnn.py", "returnn.config")
    names = "--input_names", "data,data:size1", "--output_names", "scores,scores:size1,best,best:size1"
    arguments = "returnn.config", "model/average.pt", "model.onnx", "--device", "cpu", "--verbosity", 5, *names
    script("tools/torch_export_to_onnx.py", *arguments)
    references = {f"line-{i}": line for i, line in enumerate((folder / "dev.txt").read_text().splitlines())}
    labels = np.array([["abcde".index(word) for word in references["line-0"].split()]], np.int32)
    inputs = {"data": labels, "data:size1": np.array(labels.shape[1:], np.int32)}
    (scores,) = runtime.InferenceSession("model.onnx").run(["scores"], inputs)
    np.testing.assert_allclose(scores[0], project.outputs()["line-0"]["scores"], atol=1e-5)

    # The model has learnt each word's successor, so the best alignment has one deletion and one insertion.
    (folder / "refs.py").write_text(repr(references))
    script("tools/calculate-word-error-rate.py", "--expect_full", "--hyps=search_out.py", "--refs=refs.py", "--out=wer")
    assert (folder / "wer").read_text() == f"{200 * len(references) / len(' '.join(references.values()).split()):.2f}\n"


@pytest.mark.slow
def test_a_training_under_torchrun(project, root, tmp_path_factory):
    injected = {"learning_rate_file": "learning_rates", "model": "models/epoch", "num_epochs": 1, "use_horovod": True}
    project.configure("torch_distributed = {}" + INJECTED % injected)
    launcher = "-mtorch.distributed.run", "--standalone", "--nnodes=1", "--nproc-per-node=2", "--tee=3"
    here = {"PET_LOCAL_ADDR": "127.0.0.1", "PET_LOG_DIR": str(tmp_path_factory.mktemp("logs")), **LOOPBACK}
    command = [sys.executable, *launcher, root / "rnn.py", "config.py"]
    done = subprocess.run(command, env=os.environ | here, capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    logs = sorted(project.folder.glob("*.log"))
    assert [path.name for path in logs] == [f"returnn.torch-distrib-{rank}-2.log" for rank in (0, 1)]
    assert "Ranks: 2" in logs[0].read_text()
    bookkeeping = {"epoch", "step", "effective_learning_rate", "returnn_version"}
    assert torch.load("models/epoch.001.pt").keys() >= {"model", *bookkeeping}
    of_optimizer = {"optimizer", "optimizer_class_name", "optimizer_opts", "param_names"}
    assert torch.load("models/epoch.001.opt.pt").keys() >= of_optimizer | bookkeeping
    epochs = eval((project.folder / "learning_rates").read_text(), {"EpochData": SimpleNamespace})
    assert epochs[1].error.keys() >= {"train_loss_ce", "dev_loss_ce"}


def test_forwarding_without_a_checkpoint_and_as_the_older_job_does(project, script):
    injected = {"task": "forward", "allow_random_model_init": True, "log_verbosity": 5}
    injected |= {"output_file": "output.hdf", "forward_override_hdf_output": True}
    project.configure("del model" + INJECTED % injected)
    script("rnn.py", "config.py")
    assert len(project.outputs()) == 9
    assert "forward_override_hdf_output has no effect" in (project.folder / "returnn.log").read_text()


def test_a_dim_can_be_written_out_as_source():
    forms = {"add": "({} + {})", "mul": "({} * {})", "floordiv_right": "({} // {})"}
    forms |= {"ceildiv_right": "{}.ceildiv_right({})", "truediv_left": "{}.div_left({})"}

    def source(dim):
        if (formula := dim.get_same_base().derived_from_op) is None:
            return dim.name
        if formula.kind == "constant":
            return str(formula.attribs["value"])
        return forms[formula.kind].format(*map(source, formula.inputs))

    time, width = Dim(None, name="time"), Dim(6, name="width")
    for dim in time - 1, (time + width).ceildiv_right(3), time // 2, 2 * width + 1, width.div_left(2):
        assert eval(source(dim), {"time": time, "width": width}) == dim


def test_a_job_does_not_stop_before_the_time_limit_by_default(project, script):
    report = "def show():\n    print('stops:', stop_for_resubmission_when_low_time_left, config.float('ext_rate', 0))\n"
    project.configure(report)
    assert "stops: False -0.5" in script("rnn.py", "config.py", "++task", "config:show", "++ext_rate", "+-0.5")
    project.configure(report + "stop_for_resubmission_when_low_time_left = True")
    assert "stops: True" in script("rnn.py", "config.py", "++task", "config:show")


@pytest.mark.parametrize("as_package", [False, True])
def test_importing_returnn_from_the_folder_loads_ritorno(root, tmp_path, as_package):
    (tmp_path / "returnn").symlink_to(root)
    code = f"import sys; sys.path.insert(0, {str(tmp_path if as_package else root)!r})\n"
    code += "from returnn.datasets.hdf import SimpleHDFWriter\nfrom returnn.tensor import Tensor\n"
    code += "print(SimpleHDFWriter.__module__, Tensor.__module__, sys.modules['returnn'].__file__)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    file = str((tmp_path if as_package else root) / "returnn/__init__.py")
    assert result.stdout.split() == ["returnn.datasets.hdf", "returnn.tensor.tensor", file], result.stderr


READ_LENGTHS = """
from returnn.config import Config, set_global_config
from returnn.datasets import init_dataset
from returnn.log import log

config = Config()
config.load_file("config.py")
set_global_config(config)
log.init_by_config(config)
data, index = init_dataset(config.typed_value("dev")), 0
data.init_seq_order(epoch=1)
while data.is_less_than_num_seqs(index):
    data.load_seqs(index, index + 1)
    print(data.get_tag(index), data.get_seq_length(index)["data"])
    index += 1
"""


@pytest.mark.slow
def test_a_job_reads_a_dataset_in_its_own_process(project, root):
    code = f"import sys; sys.path.insert(0, {str(root)!r})\n{READ_LENGTHS}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    lines = (project.folder / "dev.txt").read_text().splitlines()
    expected = [f"line-{index} {len(line.split())}" for index, line in enumerate(lines)]
    assert (result.stdout.splitlines(), result.stderr) == (expected, "")


def test_a_python_without_ritorno_is_told_which_one_has_it(root):
    result = subprocess.run([sys.executable, "-IS", root / "rnn.py", "config"], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith(f"lacks ritorno. Install Ritorno for it, or use {sys.executable}")


def test_a_checkout_is_left_alone_and_edited_defaults_are_kept(root, tmp_path, cli):
    (tmp_path / "rnn.py").write_text("real")
    assert "holds other files" in cli("returnn-root", tmp_path, code=1)
    (root / "defaults.config").write_text("mine = 1")
    cli("returnn-root", root)
    assert [path.read_text() for path in (tmp_path / "rnn.py", root / "defaults.config")] == ["real", "mine = 1"]


def test_statistics_and_lengths_of_a_dataset(project, script):
    lines = [["abcde".index(word) for word in line.split()] for line in (project.folder / "dev.txt").open()]
    common = "tools/dump-dataset.py", "config.py", "--dataset", "dev", "--endseq", -1
    script(*common, "--type", "null", "--stats", "--dump_stats", "stats", "--key", "data")
    for name, function in ("mean", np.mean), ("std_dev", np.std):
        assert np.loadtxt(f"stats.{name}.txt") == pytest.approx(function(np.concatenate(lines)))
    script(*common, "--type", "dump_seq_len", "--dump_prefix", "my.")
    assert eval((project.folder / "my.seq-lens.txt").read_text()) == {f"line-{i}": len(x) for i, x in enumerate(lines)}
    assert len(script("tools/dump-dataset.py", "config.py", "--type", "print_tag").splitlines()) == 11
    assert "9 sequences" in script(*common, "--get_num_seqs")
    assert "are padding" in script("tools/analyze-dataset-batches.py", "config.py")
    assert "invalid choice: 'plot'" in script(*common, "--type", "plot", code=2)


def test_references_from_a_dataset_and_spare_hypotheses(project, script):
    project.configure("eval = dev")
    hypotheses = {f"line-{i}": line for i, line in enumerate((project.folder / "dev.txt").read_text().splitlines())}
    (project.folder / "hyps").write_text(repr({**hypotheses, "spare": "a"}))
    command = "tools/calculate-word-error-rate.py", "--config", "config.py", "--hyps", "hyps"
    assert "WER 0.00%" in script(*command)
    assert "spare" in script(*command, "--expect_full", code=1)


def test_the_old_names_of_the_checkpoint_tools(project, script):
    project.configure("num_epochs = 3")
    script("rnn.py", "config.py")
    assert "35 numbers in 2" in script(
        "tools/torch_count_params_via_checkpoint.py", "run/model.001.pt", "--ignore-prefix", "embed", "norm"
    )
    assert "tensor([" in script("tools/torch_inspect_checkpoint.py", "run/model.001.pt", "--key", "output.bias")
    script("tools/torch_avg_checkpoints.py", "--checkpoints=1,3", "--prefix=run/model.00", "--output_path=mean.pt")
    assert torch.load("mean.pt")["merged_epochs"] == [1, 3]
    project.configure("cleanup_old_models = {'keep_last_n': 1, 'keep_best_n': 0}; model = None")
    assert "To delete: 1, 2" in script(
        "tools/cleanup-old-models.py", "--config=config.py", "--model=run/model", "--dry_run"
    )
