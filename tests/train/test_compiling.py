"""`torch_compile`, with torch's quick backend that generates no code."""

import pytest
import torch

import ritorno.frontend as rf
from ritorno import Dim, batch_dim
from ritorno.runtime.compile import compiled
from tests.frontend.models import POSITIONS, SAMPLES, WIDTH, WORDS, Recogniser, speech_batch

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers split the step into many parts")
SMALL = """
optimizer, num_epochs, max_seqs = {"class": "sgd"}, 1, 4
Net.__call__ = lambda self, labels: self.output(self.embed(labels))
"""
BROKEN = """
def broken(graph, inputs):
    raise OSError("no g++")

torch_compile = {"backend": broken}
"""


@pytest.fixture(autouse=True)
def fresh_compiler():
    with torch._dynamo.config.patch(suppress_errors=False, nested_graph_breaks=False):
        yield
    torch.compiler.reset()


def test_all_shapes_take_few_compilations_and_give_the_same_weights(project, cli):
    project.configure(SMALL)
    cli("config.py")
    plain = project.checkpoint("model.001.pt")["model"]
    project.clear()
    output = cli("config.py", "++torch_compile", {"backend": "eager"})
    torch.testing.assert_close(project.checkpoint("model.001.pt")["model"], plain)
    assert 1 <= output.count("Compiled ") <= 3, output
    assert "Warning" not in output


def test_a_conformer_and_a_decoder_make_one_graph_for_all_shapes_and_steps():
    model, graphs = Recogniser(), []

    def step(signal, labels):  # with no subsampling, since torch takes minutes to reason about such widths
        features = rf.audio.specaugment(signal * rf.ones([WIDTH]), spatial_dim=SAMPLES, feature_dim=WIDTH)
        encoded = model.encoder.layers(features, spatial_dim=SAMPLES)
        memory = model.decoder.transform_encoder(encoded, axis=SAMPLES)
        start = model.decoder.default_initial_state(batch_dims=[batch_dim])
        return model.decoder(labels, spatial_dim=POSITIONS, state=start, encoder=memory)[0].raw_tensor

    fast = compiled(step, {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward, "fullgraph": True})
    for index, positions in enumerate([[5, 3, 4], [6, 9, 2, 2], [10, 1, 3, 4, 4]]):
        rf.init_train_step_run_ctx(step=10 + index)
        logits = fast(*speech_batch([11 * count for count in positions], positions))
        assert logits.shape == (len(positions), max(positions), 7)
    assert len(graphs) == 1


def test_a_function_with_ops_that_end_a_graph_keeps_its_layers_in_one_and_gives_the_same_gradients():
    layers, graphs = [rf.Linear(WIDTH, WIDTH) for _ in range(3)] + [rf.Linear(WIDTH, WORDS + 1)], []
    weights = [layer.weight.raw_tensor for layer in layers]
    no_grad = torch.no_grad  # A function that names torch would be traced in any case.

    def loss_of(signal, labels):
        x = signal * rf.ones([WIDTH])
        for layer in layers:
            x = layer(rf.tanh(x))
        axes = {"input_spatial_dim": SAMPLES, "targets_spatial_dim": POSITIONS}
        ctc = rf.ctc_loss(logits=x, targets=labels, blank_index=7, **axes)
        with no_grad():
            scale = rf.pack_padded(x, dims=[batch_dim, SAMPLES])[0].raw_tensor.abs().sum()
        return scale * ctc.raw_tensor.sum()

    fast = compiled(lambda *batch: loss_of(*batch), {"backend": lambda graph, _: graphs.append(graph) or graph.forward})
    for index, positions in enumerate([[5, 3, 4], [6, 9, 2, 2]]):
        rf.init_train_step_run_ctx(step=10 + index)
        losses = [each(*speech_batch([11 * count for count in positions], positions)) for each in (fast, loss_of)]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in losses), rtol=1e-4, atol=1e-2)
    layers_by_graph = [sum("tanh" in str(node.target) for node in graph.graph.nodes) for graph in graphs]
    assert [count for count in layers_by_graph if count] == [4]


@pytest.mark.parametrize("name", ["other", "inner"])
@pytest.mark.parametrize("derive", [lambda dim: dim, lambda dim: 2 * dim], ids=["made", "derived"])
def test_code_compiled_for_separate_dims_is_not_used_for_equal_ones(name, derive):
    inner, other = derive(Dim(3, name="inner")), derive(Dim(3, name=name))
    x, raw = rf.random_normal([inner]), torch.randn(inner.dimension, inner.dimension)
    fast = compiled(lambda x, weight: rf.matmul(x, weight, reduce=x.dims[0]).raw_tensor, {"backend": "eager"})
    for dims, expected in ([other, inner], raw), ([inner.copy(match_priority=1), inner], raw.T):
        torch.testing.assert_close(fast(x, rf.convert_to_tensor(raw, dims=dims)), expected @ x.raw_tensor)


def test_an_lstm_gives_the_same_on_a_padded_batch():
    lstm = rf.LSTM(WIDTH, WIDTH)
    signal, _ = speech_batch([5, 3, 4], [1, 1, 1])

    def step(x):
        return lstm(x, spatial_dim=SAMPLES, state=lstm.default_initial_state(batch_dims=[batch_dim]))[0].raw_tensor

    features = signal * rf.ones([WIDTH])
    torch.testing.assert_close(compiled(step, {"backend": "eager"})(features), step(features))


def test_a_failing_compiler_is_reported_once_and_the_training_goes_on(project, cli):
    project.configure(SMALL + BROKEN)
    assert cli("config.py").count("which runs as it is: OSError: no g++") == 1
    assert project.history()[1].has_scores("dev")


def test_an_unknown_argument_is_refused(project, cli):
    assert "torch_compile: TypeError" in cli("config.py", "++torch_compile", {"mod": "x"}, code=1)
