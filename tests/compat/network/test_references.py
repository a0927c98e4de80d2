"""From its checkpoints, networks give what RETURNN gave with TensorFlow. `make network-references` stores that."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ritorno.checkpoint import format as checkpoint
from ritorno.checkpoint import history
from ritorno.text.literals import parse_python_literal
from tests.support.network_dicts import CASES, MODELS, OPTIMIZERS

REFERENCES = Path(__file__).parent / "references"

# The task "forward" writes each hdf_dump layer, and `Collect` keeps them in `found` instead.
DUMP_LAYERS = """
from returnn.forward_iface import ForwardCallbackIface
for name in {names}:
    network[name] = {{**network[name], "is_output_layer": True}}
    network["dump " + name] = dict(layer("hdf_dump", name, filename=""), is_output_layer=True)
forward_data = "dev"

class Collect(ForwardCallbackIface):
    found = {{}}

    def process_seq(self, *, seq_tag, outputs):
        self.found[seq_tag] = {{name: tensor.raw_tensor.copy() for name, tensor in outputs.data.items()}}

forward_callback = Collect
"""


def read_results(name):
    return json.loads((REFERENCES / name / "results.json").read_text())


def select_case(name):
    return f"import copy\nglobals().update(copy.deepcopy(CASES[{name!r}]))\n"


def assert_same_weights(path, reference):
    ours, expected = checkpoint.read(Path(path)).weights, checkpoint.read(reference).weights
    assert ours.keys() == expected.keys()
    for name in ours:
        torch.testing.assert_close(ours[name], expected[name], atol=1e-4, rtol=1e-4, msg=lambda text: f"{name}: {text}")  # noqa: B023


def assert_same_beams(job, expected):
    job.search(output="beams")
    found = parse_python_literal(Path("beams").read_text(), Path("beams"))
    assert len(found) == len(expected)
    for ours, beam in zip(found.values(), expected, strict=True):
        beam = sorted((entry for entry in beam if entry[0] > -1e20), key=lambda entry: -entry[0])
        assert [text for _, text in ours] == [" ".join(map(str, labels)) for _, labels in beam]
        # RETURNN's scores have one more factor, which depends on the longest hypothesis of the batch.
        scores, expected_scores = np.array([entry[0] for entry in ours]), np.array([entry[0] for entry in beam])
        np.testing.assert_allclose(scores / scores[0], expected_scores / expected_scores[0], rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_outputs_are_returnns(make_job, name):
    expected = read_results(name)["outputs"]
    text = select_case(name) + DUMP_LAYERS.format(names=list(expected))
    found = make_job(text, load=REFERENCES / name / "weights").forward().found
    for layer, sequences in expected.items():
        for index, values in enumerate(sequences):
            np.testing.assert_allclose(
                found[f"seq-{index}"][f"dump {layer}"], values, atol=1e-4, err_msg=layer, strict=False
            )
            assert found[f"seq-{index}"][f"dump {layer}"].shape == np.shape(values), layer


@pytest.mark.parametrize("name", CASES)
def test_losses_and_errors_are_returnns(make_job, name):
    scores = make_job(select_case(name), load=REFERENCES / name / "weights").eval()
    expected = {f"dev_loss_{loss}": value for loss, value in read_results(name)["scores"].items()}
    # RETURNN also counts a frame error for regression, which has no meaning.
    expected = {key: value for key, value in expected.items() if not key.endswith(("_mse:error", "_l1:error"))}
    assert scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if "decision" in CASES[name]["network"]])
def test_the_whole_beam_is_returnns(make_job, name):
    job = make_job(select_case(name), load=REFERENCES / name / "weights", search_output_file_format="py")
    assert_same_beams(job, read_results(name)["beams"])


def test_a_network_from_get_network_gives_its_whole_beam_too(make_job):
    text = select_case("translation") + "layers, network = network, None\ndef get_network(epoch): return layers"
    job = make_job(text, load=REFERENCES / "translation/weights", search_output_file_format="py")
    assert_same_beams(job, read_results("translation")["beams"])


@pytest.mark.parametrize("name", ["blstm", "convolutional_ctc", "conformer", "lstm_lm", "transformer_lm"])
def test_a_network_without_a_choice_gives_its_best_labels(make_job, name):
    found = make_job(select_case(name), load=REFERENCES / name / "weights").search().hypotheses
    for text, probabilities in zip(found.values(), read_results(name)["outputs"]["output"], strict=True):
        labels = np.argmax(probabilities, -1)
        if CASES[name]["network"]["output"].get("loss") == "ctc":
            labels = labels[(labels != len(probabilities[0]) - 1) & (np.diff(labels, prepend=-1) != 0)]
        assert text.split() == list(map(str, labels))


@pytest.mark.parametrize("name", [*MODELS, "new_layers", "hybrid_layers"])
def test_an_update_is_returnns(make_job, name):
    start = REFERENCES / name / "weights"
    make_job(select_case(name), import_model_train_epoch1=start, model="net", learning_rate=0.1, num_epochs=1).train()
    assert_same_weights("net.001.pt", REFERENCES / name / "updated.index")


@pytest.mark.parametrize("name", [name for name in CASES if name != "fusion"])
def test_initial_weights_are_distributed_as_returnns(make_job, name):
    make_job(select_case(name), model="net", learning_rate=0.0, num_epochs=1).train()
    ours = checkpoint.read(Path("net.001.pt")).weights
    initial = checkpoint.read(REFERENCES / name / "initial.index").weights  # It may have layers that no loss needs.
    ratios = {}
    for key in ours:
        expected = initial[key]
        if len(expected.unique()) > 2:
            ratios[key] = float(ours[key].norm() / expected.norm()), expected.numel()
        elif not key.endswith(("mean", "variance")):  # The epoch has moved these.
            assert torch.equal(ours[key], expected), key
    assert not {key: ratio for key, (ratio, size) in ratios.items() if abs(np.log(ratio)) > 2.5 / size**0.5}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_three_updates_of_each_optimizer_are_tensorflows(make_job, name):
    text = f"network = OPTIMIZED_NETWORK\nglobals().update(OPTIMIZERS[{name!r}])\n"
    start = REFERENCES / "optimizers/weights"
    make_job(text, import_model_train_epoch1=start, model="net", learning_rate=0.1, num_epochs=3).train()
    assert_same_weights("net.003.pt", REFERENCES / "optimizers" / f"{name}.index")


PRETRAINING = "network = None\nglobals().update(make_pretraining_options())\n"


@pytest.fixture
def old_folder(make_job):
    """Copies the folder that RETURNN has trained for `PRETRAINING`, and returns the content of its checkpoints."""
    shutil.copytree(REFERENCES / "pretraining/run", "run")
    return {path: path.read_bytes() for path in Path("run").glob("network.*")}


def test_a_search_finds_the_last_epoch_of_an_old_folder(make_job, old_folder):
    job = make_job(PRETRAINING, search_output_file_format="py", max_seqs=4)
    assert_same_beams(job, read_results("pretraining")["beams"])


@pytest.mark.parametrize("epoch", [1, 3, 4, 6])
def test_each_epoch_of_an_old_folder_has_its_own_network_and_score(make_job, old_folder, epoch):
    expected = history.read(Path("run/newbob.data"))[epoch].scores
    scores = make_job(PRETRAINING, load_epoch=epoch).eval()
    assert scores["dev_loss_ctc"] == pytest.approx(expected["dev_score_ctc"], abs=1e-4)
    assert scores["dev_loss_output/output_prob"] == pytest.approx(expected["dev_score_output/output_prob"], abs=1e-4)


@pytest.mark.slow
def test_a_training_continues_an_old_folder_and_leaves_its_files(make_job, old_folder):
    before = history.read(Path("run/newbob.data"))
    for path in Path("run").glob("network.*00[456].*"):
        path.unlink()
        del old_folder[path]
    scores = make_job(PRETRAINING, num_epochs=5, cleanup_old_models={"keep_last_n": 1, "keep_best_n": 0}).train()
    assert scores[3]["dev_score_ctc"] == before[3].scores["dev_score_ctc"]
    assert scores[5]["dev_loss_ctc"] < before[1].scores["dev_score_ctc"]
    assert checkpoint.read(Path("run/network.005.pt")).step == 20
    assert all(path.read_bytes() == content for path, content in old_folder.items())
    assert len(make_job(PRETRAINING, num_epochs=6).train()) == 6


@pytest.mark.parametrize("measure", ["dev_score", "dev_score_ctc"])
def test_newbob_goes_on_from_the_scores_of_an_old_folder(make_job, old_folder, measure):
    options = {"learning_rate_control": "newbob_multi_epoch", "newbob_multi_num_epochs": 3}
    options |= {"newbob_multi_update_interval": 1, "newbob_relative_error_threshold": -1e9}
    make_job(PRETRAINING, num_epochs=8, learning_rate_control_error_measure=measure, **options).train()
    epochs = history.read(Path("run/newbob.data"))
    assert [epochs[number].learning_rate for number in (6, 7, 8)] == pytest.approx([0.03, 0.015, 0.0075])
