"""`ModelRunner`: each model has its own context, and a step's side outputs are on its run context."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ritorno.frontend as rf
from ritorno import Dim, batch_dim
from ritorno.data.field import Field
from ritorno.data.loading.batch import Batch, Cursor
from ritorno.dims import behavior
from ritorno.dims.context import Behavior, execution_mode, step_context
from ritorno.dims.dim import set_lengths
from ritorno.runtime.device import configure_allocator
from ritorno.runtime.metrics import StepOutput
from ritorno.runtime.model import ModelRunner
from ritorno.runtime.options import ModelOptions
from ritorno.runtime.unalignable import UnalignableCounter
from ritorno.system.errors import ConfigError
from ritorno.train.evaluation import EpochHooks
from ritorno.train.optim.updater import Updater
from ritorno.train.options import RateOptions, TrainOptions, UpdateOptions
from ritorno.train.step import TrainStep
from ritorno.train.strategies.rank_batches import RankBatch

TIME, WORDS = Dim(None, name="time"), Dim(4, name="words")
DATA = SimpleNamespace(dataset=SimpleNamespace(name="train", spec={"x": Field("int32", (None,))}), pin_memory=False)


def batch_of(*rows):
    lengths = np.array([len(row) for row in rows], np.int32)
    labels = np.array([row + [3] * (lengths.max() - len(row)) for row in rows], np.int32)
    tags = np.array([f"seq-{index}" for index in range(len(rows))])
    return Batch({"x": labels}, {"x": lengths}, tags, Cursor(), 0.5, np.arange(len(rows)))


def make_model(version):
    def get_model():
        return rf.ModuleList([rf.Embedding(WORDS, WORDS), rf.Conv1d(WORDS, WORDS, 3, padding="same")])

    extern_data = {"x": {"dims": [batch_dim, TIME], "sparse_dim": WORDS, "dtype": "int32"}}
    with step_context(behavior=Behavior(version)):
        return ModelRunner(ModelOptions(get_model=get_model, extern_data=extern_data, device="cpu"), epoch=1, step=0)


def convolve(*, model, extern_data):
    """Only new behaviour versions mask the padding that the filter sees."""
    output, _ = model[1](rf.dropout(model[0](extern_data["x"]), 0.2), in_spatial_dim=TIME)
    rf.square(output).mark_as_loss("square")


def training(version, batches):
    """Yields the loss of one step after another."""
    model = make_model(version)
    updater = Updater(UpdateOptions(optimizer={"class": "adam"}), RateOptions(learning_rate=0.1), model)
    step = TrainStep(
        model, updater, model.make_input_builder(DATA, with_targets=True), TrainOptions(train_step=convolve)
    )
    for batch in batches:
        with model.scope(training=True):
            scores = step.run(RankBatch(batch))
        yield scores.read()["square"]


def test_two_models_with_different_behaviour_versions_can_take_steps_in_turn():
    first, second = [batch_of([1, 2, 0], [2])] * 3, [batch_of([1], [0, 1], [2, 2, 1, 0])] * 3
    alone = list(zip(list(training(16, first)), list(training(38, second)), strict=True))
    assert list(zip(training(16, first), training(38, second), strict=True)) == alone
    assert list(training(38, first)) != [losses[0] for losses in alone]


def test_hooks_run_under_their_models_behaviour_version():
    old, new, seen = make_model(16), make_model(38), []
    options = TrainOptions(train_step=convolve, epoch_end=lambda **_: seen.append(behavior.get_version()))
    with new.scope(training=True):
        EpochHooks(options, old).call("epoch_end", "train", 0)
        EpochHooks(options, new).call("epoch_end", "train", 0)
    assert seen == [16, 38]


def ctc(*, model, extern_data):
    """Each repeated label needs a frame more than there is."""
    axes = {"input_spatial_dim": TIME, "targets_spatial_dim": TIME}
    labels = extern_data["x"]
    rf.ctc_loss(logits=model[0](labels), targets=labels, blank_index=3, **axes).mark_as_loss("ctc")


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
def test_unalignable_targets_are_counted_and_named(is_compiled, caplog):
    model, counter, batch = make_model(38), UnalignableCounter(), batch_of([1, 1], [1, 2], [0, 2, 2])
    step = torch.compile(ctc, backend="eager") if is_compiled else ctc
    with model.scope(training=True):
        for _ in range(2):
            ctx = model.run(step, model.make_input_builder(DATA, with_targets=True), batch)
            counter.add(batch.tags, StepOutput.from_run_ctx(ctx).alignable)
    torch.compiler.reset()
    counter.report("Pass", nonzero_objectives=["ctc"])
    assert "Pass: 4 of 6 targets are too long for their input, and count as 0, such as 'seq-0', 'seq-2'." in caplog.text


def test_empty_sequences_that_fill_up_a_batch_are_not_counted():
    model, counter, batch = make_model(38), UnalignableCounter(), batch_of([1, 1], [2, 2], [], [])

    def with_fillers(batch):
        extern_data = model.make_input_builder(DATA, with_targets=True)(batch)
        set_lengths(batch_dim, rf.convert_to_tensor(2), 4, is_padded=True)
        return extern_data

    with model.scope(training=True), execution_mode(static_shapes=True):
        counter.add(batch.tags[:2], StepOutput.from_run_ctx(model.run(ctc, with_fillers, batch)).alignable)
    assert counter.read_counts() == (2, 2)


def test_an_old_torch_trains_without_compiling(project, cli, monkeypatch):
    monkeypatch.setattr(torch, "__version__", min(torch.__version__, type(torch.__version__)("2.10.0")))
    output = cli("config.py", "++torch_compile", True)
    assert (output.count("Warning"), output.count("torch_compile"), "Compiled" in output) == (1, 1, False)


@pytest.mark.skipif(torch.__version__ < "2.9" and not torch.backends.cuda.is_built(), reason="it has no allocator")
def test_the_allocators_settings_reach_torch(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    with pytest.raises(ConfigError, match=r"PYTORCH_CUDA_ALLOC_CONF is 'expandable_segments:1'.*'True' or 'False'"):
        configure_allocator("backend:native, expandable_segments:1")
