"""`torch_cuda_graph`, with stand-ins for the graphs and for the GPU, and on a real one if there is one."""

import itertools
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ritorno.frontend as rf
from ritorno import batch_dim
from ritorno.data.batching import Batch, BatchOptions, Cursor
from ritorno.data.source import Field
from ritorno.runtime import model as model_module
from ritorno.runtime.cuda_graph.options import GraphOptions
from ritorno.runtime.metrics import StepOutput
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.options import ModelOptions
from ritorno.runtime.unalignable import UnalignableCounter
from ritorno.train import captured as steps
from tests.frontend.models import POSITIONS, SAMPLES, WIDTH, WORDS, Recogniser
from tests.frontend.second_device import SecondDevice
from tests.train.tape import OwnGenerator, TapeRecorder

ON_GPU = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
)
COUNT = itertools.count()
GRAPHS = "del epoch_start, epoch_end\nnum_epochs, torch_cuda_graph = 3, {'widths_per_octave': 1}\n"


@pytest.fixture
def tape(monkeypatch):
    monkeypatch.setattr(steps, "GraphCapturer", TapeRecorder)
    TapeRecorder.captures = TapeRecorder.replays = 0
    return TapeRecorder


@pytest.fixture(params=["meta", ON_GPU])
def device(request, monkeypatch):
    monkeypatch.setattr(model_module, "choose_device", lambda _: torch.device(request.param))
    with ExitStack() as stack:
        if request.param != "cuda":
            request.getfixturevalue("tape")
        if request.param == "meta":
            stack.enter_context(SecondDevice())
            stack.enter_context(OwnGenerator())
        yield request.param


def speech(seed):
    """All seeds give one shape. The last target cannot fit its input."""
    random = np.random.default_rng(seed)
    lengths = {"audio": [4000 - seed, 900 + 600 * seed, 500], "labels": [2, seed % 4, 4]}
    lengths = {key: np.array(each, np.int32) for key, each in lengths.items()}
    arrays = {
        "audio": random.random((3, 4000 - seed), np.float32),
        "labels": random.integers(7, size=(3, 4), dtype="i"),
    }
    return Batch(arrays, lengths, np.array(list("abc")), Cursor(), 0.0, np.arange(3))


class Bench:
    """Runs `mark(model, audio, labels)` on batches, captured or as usual."""

    def __init__(self, get_model, mark, **options):
        extern_data = {
            "audio": {"dims": [batch_dim, SAMPLES], "dtype": "float32"},
            "labels": {"dims": [batch_dim, POSITIONS], "sparse_dim": WORDS, "dtype": "int32"},
        }
        self.model = ModelRunner(
            ModelOptions(get_model=lambda **_: get_model(), extern_data=extern_data), epoch=1, step=0
        )
        dataset = SimpleNamespace(
            name="train", spec={"audio": Field("float32", (None,)), "labels": Field("int32", (None,))}
        )
        self.feed = self.model.input_builder(SimpleNamespace(dataset=dataset, pins_memory=True), with_targets=True)
        self.mark, self.calls, self.unalignable = mark, 0, UnalignableCounter()
        updater = SimpleNamespace(backward=torch.Tensor.backward)
        self.graphs = steps.CapturedSteps(
            GraphOptions(**options), self.model, updater, self.step, self.feed, BatchOptions()
        )

    def step(self, model, extern_data):
        self.calls += 1
        self.mark(model, extern_data["audio"], extern_data["labels"])

    def captured(self, number):
        with self.model.scope(training=True):
            output = self.graphs.add_gradient(speech(number % 5), number, lambda: self.model.reseed(number))
        return output and self.scores(output)

    def usual(self, number):
        with self.model.scope(training=True):
            ctx = self.model.run(self.step, self.feed, speech(number % 5), train_flag=True, step=number)
            ctx.total_loss().raw_tensor.backward()
            return self.scores(StepOutput.of(ctx))

    def scores(self, output):
        self.unalignable.add(speech(0).tags, output.alignable)
        return output.scores()

    def outcome(self, run, numbers):
        """The scores, the summed gradient, the running statistics and the count of unfit targets. All is undone."""
        module, restore = self.model.torch_module, self.model.snapshot_buffers()
        self.unalignable = UnalignableCounter()
        scores = [run(number).read() for number in numbers]
        tensors = [each.grad for each in module.parameters()] + list(module.buffers())
        tensors = [each if each is None else each.cpu().clone() for each in tensors]
        restore()
        module.zero_grad()
        return scores, tensors, self.unalignable.counts()


@pytest.mark.parametrize("device", ["cpu", "meta", ON_GPU], indirect=True)
def test_replays_on_other_lengths_sum_up_the_usual_gradient(device):
    def mark(model, audio, labels):
        with rf.get_run_ctx().train_flag_ctx(False, func=[rf.dropout, rf.audio.specaugment]):
            model.mark_losses(audio, labels)

    bench = Bench(Recogniser, mark)
    captured = bench.outcome(bench.captured, range(4))
    assert bench.calls == 2 + 2  # the comparison of the losses, the warm-up and the capture
    torch.testing.assert_close(captured, bench.outcome(bench.usual, range(4)), rtol=2e-3, atol=2e-3)
    assert captured[2] == (4, 12)


def test_replays_draw_anew_and_follow_the_step(device):
    def mark(model, audio, _):
        features, frames = rf.audio.log_mel_filterbank_from_raw(audio, in_spatial_dim=SAMPLES, out_dim=WIDTH)
        ones = rf.audio.specaugment(rf.ones_like(features), spatial_dim=frames, steps=(10, 10, 10))
        rf.reduce_mean(model(ones), axis=WORDS).mark_as_loss("main")
        rf.reduce_mean(ones, axis=WIDTH).mark_as_loss("kept", as_error=True)
        (
            rf.get_run_ctx_step() * rf.reduce_sum(weights := rf.convert_to_tensor([1, 2]), axis=weights.dims)
        ).mark_as_loss("step", as_error=True)

    bench, numbers = Bench(lambda: rf.Linear(WIDTH, WORDS), mark), [0, 1, 2, 10, 15, 20, 10]
    scores = [bench.captured(number).read() for number in numbers]
    assert [each["step"] for each in scores] == [3 * number for number in numbers]
    kept = [each["kept"] for each in scores]
    assert kept[:3] == [1, 1, 1]
    assert (len(set(kept[3:6])), kept[6], bench.calls) == (3, kept[3], 2 + 2 + 2)


def test_an_lstm_and_a_selection_are_captured(device):
    def mark(model, _, labels):
        start = model[1].default_initial_state(batch_dims=[batch_dim])
        outputs, state = model[1](model[0](labels), spatial_dim=POSITIONS, state=start)
        chosen, dim = rf.masked_select(outputs, mask=(labels > 2).copy_masked(False), dims=labels.dims)
        back = rf.masked_scatter(chosen * 2, outputs, mask=labels > 2, dims=labels.dims, in_dim=dim)
        for name, value in {"state": state.c, "chosen": chosen, "back": back}.items():
            value.mark_as_loss(name, use_normalized_loss=True)

    bench = Bench(lambda: rf.ModuleList([rf.Embedding(WORDS, WIDTH), rf.LSTM(WIDTH, WIDTH)]), mark)
    outcomes = [bench.outcome(run, range(4)) for run in (bench.captured, bench.usual)]
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda x: x.sum().item(), "it reads from the device, with item"),
        (lambda x: x.to("cpu").sum(), "it copies a tensor to the host"),
        (lambda x: np.random.rand(), "it draws random numbers on the host"),
        (lambda x: torch.rand(()), "it draws random numbers on the host"),
        (lambda x: rf.get_run_ctx().step / 100, "it computes with the step's number on the host"),
        (lambda x: {2: 5}.get(rf.get_run_ctx().step, 1), "it computes with the step's number on the host"),
        (
            lambda x: rf.convert_to_tensor([next(COUNT)]).raw_tensor.sum(),
            "that change from step to step",
        ),
    ],
)
def test_what_a_replay_would_freeze_is_refused(device, factor, cause, caplog):
    def mark(model, _, labels):
        rf.get_run_ctx().mark_as_loss(model(labels).raw_tensor.sum() * factor(labels.raw_tensor), "main")

    bench = Bench(lambda: rf.Embedding(WORDS, WIDTH), mark, allow_leaks=True)
    assert [bench.captured(number) for number in range(3)][1:] == [None, None]
    assert cause in caplog.text


@pytest.mark.parametrize("settings", ["", "accum_grad_multiple_step, gradient_clip_global_norm = 3, 0.1"])
def test_a_training_with_replays_has_the_usual_scores(project, cli, tape, settings):
    project.configure(GRAPHS + settings)
    assert "torch_cuda_graph" not in cli("config.py")
    replayed = project.result()[1]
    assert tape.replays > 3 * tape.captures > 0
    project.clear()
    cli("config.py", "++torch_cuda_graph", None)
    torch.testing.assert_close(replayed, project.result()[1], rtol=1e-3, atol=1e-3)


def test_weights_do_not_depend_on_which_steps_were_replayed(project, cli, tape):
    project.configure(GRAPHS + "noise = 0.3")
    cli("config.py")
    whole = project.result()
    for changes in {"capture": False}, {"max_graphs": 1}:
        project.clear()
        project.configure(GRAPHS + f"noise = 0.3\ntorch_cuda_graph |= {changes}")
        cli("config.py", "++num_epochs", 1)
        cli("config.py")
        assert project.result() == whole


@pytest.mark.parametrize(
    "settings",
    [
        "def epoch_start(epoch, **_):\n    global factor\n    factor = epoch\nnow = lambda: factor",
        "now = lambda: rf.get_run_ctx().epoch",
    ],
)
def test_what_changes_between_epochs_is_captured_anew(project, cli, tape, settings):
    step = """
def train_step(plain=train_step, **arguments):
    plain(**arguments)
    rf.constant(now(), dims=()).mark_as_loss("now", as_error=True)
"""
    project.configure(GRAPHS + settings + step)
    cli("config.py")
    assert [epoch.scores["train_loss_now"] for epoch in project.history().values()] == [1, 2, 3]
    assert tape.replays


def test_a_step_that_cannot_be_captured_runs_as_usual(project, cli, tape):
    project.configure(GRAPHS + "def train_step(f=train_step, **k):\n    k['extern_data']['seq_tag']\n    f(**k)")
    output, fallen_back = cli("config.py"), project.result()
    assert output.count("cannot capture the step") == 1
    assert "It is text, which stays on the host (config.py, line " in output
    project.clear()
    cli("config.py", "++torch_cuda_graph", None)
    assert project.result() == fallen_back


def raw_sum(model, audio):
    return (audio.raw_tensor * model.gamma.raw_tensor[0]).exp().sum()


def unmasked_norm(model, audio):
    return rf.abs(model(rf.expand_dim(audio, WIDTH) + 9.0))


def raw_after_packing(model, audio):
    return raw_sum(model, rf.pack_padded(audio, dims=audio.dims)[0])


@pytest.mark.parametrize(("leak", "width"), [(raw_sum, None), (unmasked_norm, None), (raw_after_packing, 4000)])
@pytest.mark.parametrize("allowed", [False, True])
def test_a_loss_that_reads_the_added_padding_is_refused(tape, leak, width, allowed, caplog):
    def mark(model, audio, _):
        rf.get_run_ctx().mark_as_loss(leak(model, audio), "main")

    options = {"allow_leaks": allowed, "dim_capacity": {"audio": width}}
    bench = Bench(lambda: rf.BatchNorm(WIDTH, use_mask=False), mark, **options)
    assert (bench.captured(0) is not None) == allowed == ("with more padding, the loss 'main' is" not in caplog.text)
    assert allowed or not bench.model.module.running_mean.raw_tensor.any()


def test_no_batch_gets_wider_than_its_capacity(tape):
    def mark(model, audio, labels):
        widths.add(audio.raw_tensor.shape[1])
        model(labels).mark_as_loss("main")

    bench, widths = (
        Bench(lambda: rf.Embedding(WORDS, WIDTH), mark, allow_leaks=True, dim_capacity={"audio": 3999}),
        set(),
    )
    assert all(bench.captured(number) for number in range(4))
    assert widths == {4000, 3999}
    assert tape.replays == 2


@pytest.mark.parametrize("grows_once", [True, False])
def test_a_tensor_that_the_model_replaces_is_not_frozen(tape, grows_once, caplog):
    def mark(model, _, labels):
        if not (grows_once and hasattr(model, "count")):
            model.count = getattr(model, "count", torch.zeros(())) + 1
        model(labels).mark_as_loss("main")
        rf.get_run_ctx().mark_as_loss(model.count, "count", as_error=True)

    bench = Bench(lambda: rf.Embedding(WORDS, WIDTH), mark, allow_leaks=True)
    counts = [(bench.captured(number) or bench.usual(number)).read()["count"] for number in range(4)]
    assert (counts, tape.replays) == (([1, 1, 1, 1], 2) if grows_once else ([1, 2, 3, 4], 0))
    assert grows_once or "it replaces the model's 'count'" in caplog.text


def test_graphs_give_their_memory_to_a_warm_up_that_needs_it(tape):
    def mark(model, audio, labels):
        if audio.raw_tensor.shape[1] == 3999 and any(bench.graphs._graphs.values()):
            raise torch.OutOfMemoryError
        model(labels).mark_as_loss("main")

    bench = Bench(lambda: rf.Embedding(WORDS, WIDTH), mark, allow_leaks=True, dim_capacity={"audio": 1})
    numbers = [0, 0, 1, 1, 0]
    torch.testing.assert_close(*(bench.outcome(run, numbers) for run in (bench.usual, bench.captured)))
    assert (tape.captures, tape.replays) == (3, 3)


def test_a_schedule_finds_the_steps_number_after_a_replay(project, cli, tape):
    schedule = """
def dynamic_learning_rate(*, global_train_step, epoch, **_):
    assert epoch > 1 or not global_train_step or 1 + rf.get_run_ctx().step == global_train_step
    return 0.01
"""
    project.configure(GRAPHS + schedule)
    cli("config.py")
    assert tape.replays


def test_its_keys_are_checked_and_reported(project, cli):
    project.configure("num_epochs, torch_cuda_graph = 1, {'batch_size_bound': 200, 'dump_fx_dir': 'here'}")
    output = cli("config.py")
    assert all(f"{key} has no effect" in output for key in ("batch_size_bound", "dump_fx_dir"))
    assert "torch_cuda_graph has no effect on the CPU" in output
    project.configure("torch_cuda_graph = {'max_graph': 3}")
    assert "max_graphs" in cli("config.py", code=1)
