"""`torch_compile` and `torch_recompute_blocks`. One test generates code, and the others only trace, which is quick."""

import copy

import pytest
import torch

import ritorno.frontend as rf
from ritorno import Dim, batch_dim
from ritorno.dims.context import execution_mode
from ritorno.frontend.bridge import rf_module_to_pt_module
from ritorno.runtime.compile import compile_blocks
from ritorno.runtime.recompute import recompute_blocks
from ritorno.train.strategies import fsdp_gather
from tests.support.curves import COMMON, TRAININGS, scores_of, stored
from tests.support.models import POSITIONS, SAMPLES, WIDTH, WORDS, Recogniser, make_speech_batch
from tests.support.project import TORCH_MODEL
from tests.support.tape import ON_GPU

BATCHES = [([4000, 2500, 900], [3, 2, 1]), ([3000, 3000], [4, 4]), ([5100, 700, 2000, 4400], [5, 0, 2, 6])]


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


class Graphs(list):
    """A backend that counts its graphs."""

    def __call__(self, graph, _):
        self.append(graph)
        return graph.forward

    __hash__, __eq__ = object.__hash__, object.__eq__


class Block(rf.Module):
    def __init__(self, work=lambda self, x: x):
        self.linear, self.norm, self.work = rf.Linear(WIDTH, WIDTH), rf.BatchNorm(WIDTH), work

    def __call__(self, x):
        return self.work(self, rf.dropout(self.norm(self.linear(x)), 0.2, axis=WIDTH))


def outcome(model, step):
    """The loss, the gradients and the running statistics of a step. The model stays as it was."""
    mirror, before = rf_module_to_pt_module(model), copy.deepcopy(rf_module_to_pt_module(model).state_dict())
    torch.manual_seed(0)
    rf.init_train_step_run_ctx(step=5000)
    loss = step()
    loss.backward()
    found = [loss.detach(), *(each.grad for each in mirror.parameters()), *(each.clone() for each in mirror.buffers())]
    mirror.zero_grad()
    mirror.load_state_dict(before)
    return found


def through(stack):
    signal, _ = make_speech_batch([5, 3, 4], [1, 1, 1])
    rf.square(stack(signal * rf.range_over_dim(WIDTH, dtype="float32"))).mark_as_loss("main")
    return rf.get_run_ctx().total_loss().raw_tensor


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_generated_code_at_static_shapes_gives_the_stored_scores(project, cli, device):
    capture = {} if device == "cuda" else {"capture": False}
    project.configure(
        COMMON + TRAININGS["llama"] + f"device, torch_compile, torch_cuda_graph = {device, True, capture}"
    )
    output = cli("config.py")
    torch.testing.assert_close(scores_of(project), stored("llama"), rtol=1e-3, atol=0)
    assert (output.count("Compiled "), output.count("Warning")) == (1, 0), output


@pytest.mark.slow
def test_generated_code_with_a_convolution_serves_all_shapes(caplog):
    block = rf.Functional(lambda x: block.conv(x, in_spatial_dim=SAMPLES)[0])
    block.conv = rf.Conv1d(WIDTH, WIDTH, 3, padding="same", groups=WIDTH.dimension)
    compile_blocks(rf_module_to_pt_module(block), True)
    with caplog.at_level("INFO", "ritorno"), execution_mode(compiled=True):
        for samples in [9, 4], [7, 11, 3]:
            block(make_speech_batch(samples, samples)[0] * rf.ones([WIDTH]))
    assert (caplog.text.count("Compiled Functional"), "has failed" in caplog.text) == (1, False)


@pytest.mark.slow
def test_each_class_of_block_makes_one_graph_for_all_shapes_and_gives_the_eager_gradients(caplog):
    model, graphs = Recogniser(), Graphs()
    model.encoder.layers.append(copy.deepcopy(model.encoder.layers[0]))
    for module in model.modules():  # The other dropout masks depend on the layout.
        module.att_dropout = module.input_dropout = 0.0
    compile_blocks(rf_module_to_pt_module(model), {"backend": graphs})
    for batch in BATCHES:
        expected = outcome(model, lambda batch=batch: model.mark_losses(*make_speech_batch(*batch)))
        with execution_mode(packed=True, compiled=True):
            found = outcome(model, lambda batch=batch: model.mark_losses(*make_speech_batch(*batch)))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert (len(graphs), "has failed" in caplog.text) == (2, False)


def noting(self, x):
    x = rf.Tensor("rebuilt", x.dims, raw_tensor=x.raw_tensor)
    x.raw_tensor = x.raw_tensor * 2
    self.seen.append(1)
    rf.reduce_mean(x, axis=WIDTH).mark_as_loss(f"inner {self.name}")
    return x


@pytest.mark.slow
@pytest.mark.parametrize(("compiled", "recomputed"), [(True, False), (False, True), (True, True)])
def test_a_blocks_side_effects_happen_once(compiled, recomputed, caplog):
    stack, hooked = rf.Sequential(Block(noting)), []
    stack[0].name, stack[0].seen = "first", []
    with execution_mode(packed=True, compiled=True):
        expected = outcome(stack, lambda: through(stack))
        if compiled:
            compile_blocks(rf_module_to_pt_module(stack), {"backend": "aot_eager"})
        if recomputed:
            recompute_blocks(rf_module_to_pt_module(stack))
        stack[0].register_forward_hook(lambda *_: hooked.append(1))
        torch.testing.assert_close(outcome(stack, lambda: through(stack)), expected, rtol=1e-3, atol=1e-3)
    assert (stack[0].seen, hooked, "has failed" in caplog.text) == ([1, 1], [1], False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["translation", "conformer"])
def test_recomputed_blocks_give_the_stored_scores(project, cli, name):
    project.configure(COMMON + TRAININGS[name] + "torch_recompute_blocks = packed_tensors = True")
    cli("config.py")
    torch.testing.assert_close(scores_of(project), stored(name), rtol=1e-4, atol=0)


def broken(graph, inputs):
    raise OSError("no g++")


def wrong(graph, inputs):
    return lambda *tensors: [x * 1.1 for x in graph.forward(*tensors)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "work", "cause"),
    [
        (broken, lambda self, x: x, "no g++"),
        (wrong, lambda self, x: x, "result 0 is off by"),
        ("eager", lambda self, x: x * 2 if x.raw_tensor.sum() > 0 else x, "Unsupported"),
    ],
)
def test_a_block_that_fails_or_differs_is_reported_once_and_runs_eagerly(backend, work, cause, caplog):
    stack = rf.Sequential(Block(work), Block(work))
    expected = outcome(stack, lambda: through(stack))
    compile_blocks(rf_module_to_pt_module(stack), {"backend": backend})
    with execution_mode(compiled=True):
        torch.testing.assert_close(outcome(stack, lambda: through(stack)), expected, rtol=0, atol=0)
    assert caplog.text.count("torch_compile has failed on Block, which runs eagerly") == 1
    assert cause in caplog.text


@pytest.mark.slow
def test_a_block_is_recomputed_by_its_graph_after_a_later_block_has_failed(caplog):
    stack = rf.Sequential(Block(), Block(lambda self, x: x * 2 if x.raw_tensor.sum() > 0 else x))
    expected = outcome(stack, lambda: through(stack))
    compile_blocks(rf_module_to_pt_module(stack), {"backend": "aot_eager"})
    recompute_blocks(rf_module_to_pt_module(stack))
    with execution_mode(compiled=True):
        for _ in range(2):
            torch.testing.assert_close(outcome(stack, lambda: through(stack)), expected, rtol=1e-3, atol=1e-3)
    assert caplog.text.count("torch_compile has failed") == 1


def test_fsdp_gives_the_backward_pass_no_other_graph_for_its_recomputation():
    block, stage, graphs = torch.nn.Sequential(torch.nn.Linear(3, 3)), fsdp_gather.Phase(), Graphs()
    block[0]._parameters = fsdp_gather._GatheringParameters(block[0]._parameters, stage)
    compile_blocks(block, {"backend": graphs})
    for stage.is_in_step in True, False:
        with execution_mode(compiled=True):
            block(torch.ones(2, 3))
    assert len(graphs) == 1


def unrounded(graph, inputs):
    """Like Inductor, it keeps float32 where eager code rounds."""
    return torch.autocast("cpu", enabled=False)(graph.forward)


def with_half_the_gradient(graph, inputs):
    return lambda *tensors: [(x + x.detach()) / 2 for x in graph.forward(*tensors)]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "fails"), [(unrounded, False), (with_half_the_gradient, True)])
def test_relus_that_flip_by_rounding_do_not_pass_for_a_wrong_gradient(backend, fails, caplog):
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64, bias=False))
    torch.nn.init.constant_(block[0].bias, -1.3)  # As in a trained model, few units are active.
    compile_blocks(block, {"backend": backend})
    with execution_mode(compiled=True), torch.autocast("cpu", torch.bfloat16):
        block(torch.randn(200, 64))
    assert ("has failed" in caplog.text) == fails


@pytest.mark.slow
@pytest.mark.parametrize("name", ["other", "inner"])
@pytest.mark.parametrize("derive", [lambda dim: dim, lambda dim: 2 * dim], ids=["made", "derived"])
def test_code_compiled_for_separate_dims_is_not_used_for_equal_ones(name, derive):
    inner, other = derive(Dim(3, name="inner")), derive(Dim(3, name=name))
    x, raw = rf.random_normal([inner]), torch.randn(inner.dimension, inner.dimension)
    block = rf.Functional(lambda x, weight: rf.matmul(x, weight, reduce=x.dims[0]), attribs={"part": Block()})
    compile_blocks(rf_module_to_pt_module(rf.ModuleList(block)), {"backend": (graphs := Graphs())})
    for dims, expected in ([other, inner], raw), ([inner.copy(match_priority=1), inner], raw.T):
        with execution_mode(compiled=True):
            found = block(x, rf.convert_to_tensor(raw, dims=dims))
        torch.testing.assert_close(found.raw_tensor, expected @ x.raw_tensor)
    assert len(graphs) == 2


@pytest.mark.slow
def test_a_target_that_cannot_be_aligned_within_a_compiled_block_is_counted(caplog):
    def ctc(x, labels):
        axes = {"input_spatial_dim": SAMPLES, "targets_spatial_dim": POSITIONS}
        return rf.ctc_loss(logits=block.output(x), targets=labels, blank_index=7, **axes)

    block = rf.Functional(ctc, attribs={"output": rf.Linear(WIDTH, WORDS + 1)})
    compile_blocks(rf_module_to_pt_module(block), {"backend": "eager", "fullgraph": False})
    signal, labels = make_speech_batch([9, 2, 3], [2, 4, 5])
    rf.init_train_step_run_ctx()
    with execution_mode(compiled=True):
        loss = block(signal * rf.ones([WIDTH]), labels)
    assert loss.dims == (batch_dim,)
    assert [flags.tolist() for flags in rf.get_run_ctx().alignable] == [[True, False, False]]


@pytest.mark.slow
def test_a_torch_model_without_blocks_is_compiled_whole(project, cli):
    project.configure(TORCH_MODEL.replace("0.1", "0.0"))
    cli("config.py")
    plain = project.result()
    project.clear()
    assert "Compiled Sequential" in cli("config.py", "++torch_compile", {"backend": "eager"})
    assert project.result() == plain


@pytest.mark.slow
def test_a_model_that_has_nothing_to_compile_is_reported(project, cli):
    project.configure(COMMON + TRAININGS["transducer"] + "num_epochs, torch_compile = 1, True")
    assert "torch_compile has no effect" in cli("config.py")


def test_an_unknown_argument_is_refused(project, cli):
    assert "torch_compile: TypeError" in cli("config.py", "++torch_compile", {"mod": "x"}, code=1)
