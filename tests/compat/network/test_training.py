"""Networks learn from nothing, and resume exactly, also across the stages of pretraining."""

import shutil
from pathlib import Path

import pytest
import torch

from ritorno.checkpoint import format as checkpoint
from ritorno.checkpoint import history
from tests.support.network_dicts import MODELS

# With `++stop_at N`, the job gets a signal in that step of its training.
INTERRUPTIBLE = """
import os, signal
import returnn.frontend as rf

def interrupt(x):
    context = rf.get_run_ctx()
    if context.train_flag and context.step == config.int("stop_at", None):
        os.kill(os.getpid(), signal.SIGTERM)
    return x

def add_interruption(network):
    key = "delayed" if "_lm" in config.value("name", "") else "classes"
    return network | {"interrupt": layer("rf", f"data:{key}", function=interrupt, loss="as_is", loss_scale=0)}

model, learning_rate_file, max_seqs, adam = "run/network", "run/newbob.data", 2, True
"""


def read_result():
    last = checkpoint.read(max(Path("run").glob("network.???.pt")))
    epochs = history.read(Path("run/newbob.data"))
    return {name: value.tolist() for name, value in last.weights.items()}, {
        number: (epoch.learning_rate, epoch.scores) for number, epoch in epochs.items()
    }


def assert_resumes_exactly(cli, stops):
    cli("train", "config.py")
    expected = read_result()
    shutil.rmtree("run")
    for step in stops:
        cli("train", "config.py", "++stop_at", step, code=143)
    cli("train", "config.py")
    assert read_result() == expected
    return expected[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_model_learns_and_resumes_exactly(make_job, cli, name):
    model = f"name = {name!r}\nnetwork = add_interruption(MODELS[name](WIDTH, dropout=0.1))\n"
    make_job(INTERRUPTIBLE + model + "learning_rate, num_epochs = 0.01, 2")
    epochs = assert_resumes_exactly(cli, [2])
    loss = next(key for key in sorted(epochs[1][1]) if key.startswith("dev_loss_output"))
    assert epochs[2][1][loss] < epochs[1][1][loss]


PRETRAINING = """
network = add_interruption(attention(WIDTH, 0.1))
widen = make_pretraining(WIDTH, 0.1)

def construct(idx, net_dict):
    stage = widen["construction_algo"](idx, net_dict)
    return stage and add_interruption(stage) | {"#config": {"max_seqs": 4 // (idx + 1), "learning_rate": 0.002}}

pretrain = widen | {"construction_algo": construct, "repetitions": [1, 2, 1]}
learning_rate, learning_rate_control, num_epochs, save_interval = 0.01, "newbob", 5, 2
"""


@pytest.mark.slow
def test_pretraining_resumes_exactly_within_and_between_its_stages(make_job, cli):
    make_job(INTERRUPTIBLE + PRETRAINING + "use_learning_rate_control_always = True")
    epochs = assert_resumes_exactly(cli, [0, 1, 4, 5])
    assert [epochs[number][0] for number in (1, 2, 3)] == [0.002] * 3
    assert checkpoint.read(Path("run/network.005.pt")).step == 1 + 4 * 2


def test_a_wider_stage_keeps_each_gate_and_each_input_of_its_layers(make_job):
    text = """
def get_network(epoch, **_):
    return blstm(2 * epoch) | {"#copy_param_mode": "subset", "#config": {"learning_rate": 0.1 * (epoch == 1)}}
"""
    make_job(text, model="net", num_epochs=2).train()
    old, new = (checkpoint.read(Path(f"net.00{epoch}.pt")).weights for epoch in (1, 2))
    name = "lstm1_fw/rec/ff_weight"  # [4 gates, 2 directions]
    assert torch.equal(new[name].view(4, 4, 2, 4)[:, :2, :, :2], old[name].view(4, 2, 2, 2))
    assert torch.equal(new["output/b"], old["output/b"])


def test_pretraining_has_its_own_rate_and_needs_no_files(make_job):
    text = "network, pretrain, learning_rate, pretrain_learning_rate = blstm(4), 'default', 0.01, 0.02"
    make_job(text, num_epochs=3, learning_rate_file="rates").train()
    assert [epoch.learning_rate for epoch in history.read(Path("rates")).values()] == [0.02, 0.02, 0.01]


def test_chunking_cuts_the_training_data_alone(make_job):
    text = "network, chunking, max_seqs = blstm(4), '6:6', 1"
    scores = make_job(text, num_epochs=1, model="net", learning_rate=0.01).train()[1]
    assert checkpoint.read(Path("net.001.pt")).step == 3 + 3 + 2 + 2
    assert make_job(text, model="net", chunking=None).eval()["dev_loss_output"] == scores["dev_loss_output"]


def test_a_sampled_softmax_lowers_the_full_loss(make_job):
    text = """
network = lstm_lm(WIDTH)
network["output"] |= {"loss": "sampling_loss", "loss_opts": {"num_sampled": 3}, "use_transposed_weights": True}
"""
    scores = make_job(text, num_epochs=15, adam=True, learning_rate=0.03).train()
    assert scores[15]["dev_loss_output"] < 0.9 * scores[1]["dev_loss_output"]


def test_a_ctc_loss_without_any_fitting_target_stops_the_training_only_if_it_is_alone(make_job, cli):
    pooled = """
model, learning_rate, num_epochs = "run/network", 0.01, 1
network = {
    "pool": layer("pool", "data", mode="max", padding="same", pool_size=(100,)),
    "output": layer("softmax", "pool", loss="ctc", target="classes", L2=0.1),
}
"""
    make_job(pooled)
    assert "nothing is learned" in cli("train", "config.py", code=1)
    make_job(pooled + "network['frames'] = layer('softmax', 'data', loss='ce', target='alignment')")
    assert "learns only from 'frames'." in cli("train", "config.py")
