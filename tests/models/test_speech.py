"""The ready speech models: their losses, their settings, and streaming against the whole input."""

import pytest
import torch
import tree
from hypothesis import given, settings
from hypothesis import strategies as st

import ritorno.frontend as rf
from ritorno import Dim, TensorDict, batch_dim, models, search
from ritorno.bundle.ready_models import describe_model, read_model
from ritorno.dims.context import execution_mode
from ritorno.frontend.bridge import rf_module_to_pt_module
from ritorno.runtime.compile import compile_blocks
from ritorno.system.errors import UserError
from tests.support.curves import scores_of
from tests.support.streaming import (
    LABELS,
    MEL,
    TINY,
    as_features,
    configure_speech,
    randomize,
    real_frames,
    run_in_chunks,
)

KINDS = {
    "ctc": (models.ConformerCtc, {"intermediate_ctc_weight": 0.3}, {"ctc", "intermediate_ctc"}),
    "streaming": (models.ConformerCtc, {"streaming": True}, {"ctc"}),
    "transducer": (models.ConformerTransducer, {"joiner_width": 8, "streaming": True}, {"transducer", "ctc"}),
    "pruned": (models.ConformerTransducer, {"joiner_width": 8, "prune_range": 3}, {"transducer", "simple", "ctc"}),
    "attention": (models.ConformerAttention, {}, {"attention", "ctc"}),
}
TARGETS = [[1, 4, 4, 0], [3, 2]]


def make_batch(lengths=(48, 30)):
    batch_dim.dyn_size_ext = rf.convert_to_tensor(2, dtype="int32")
    features = as_features(torch.randn(2, max(lengths), 6), lengths, batch_dim)
    features.raw_tensor.nan_to_num_()
    positions = Dim(rf.convert_to_tensor([4, 2], dims=[batch_dim], dtype="int32"), name="positions")
    labels = torch.tensor([TARGETS[0], [*TARGETS[1], 0, 0]])
    targets = rf.convert_to_tensor(labels, dims=[batch_dim, positions], sparse_dim=LABELS)
    return TensorDict({"data": features, "classes": targets})


def compute_loss(model, batch):
    rf.init_train_step_run_ctx(train_flag=True, step=1000)
    model.mark_losses(batch)
    return rf.get_run_ctx().total_loss().raw_tensor


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_model_learns_a_batch_and_its_search_finds_the_targets(name, tmp_path):
    kind, options, losses = KINDS[name]
    plain = {"dropout": 0, "attention_dropout": 0, "time_mask_size": 0, "feature_mask_size": 0}
    model, batch = kind(MEL, LABELS, **TINY | {"width": 16, "num_layers": 1} | plain | options), make_batch()
    weights = rf_module_to_pt_module(model)
    optimizer = torch.optim.Adam(weights.parameters(), lr=0.02, betas=(0.8, 0.9), fused=True)
    for _ in range(50):
        optimizer.zero_grad()
        compute_loss(model, batch).backward()
        optimizer.step()
    assert set(rf.get_run_ctx().losses) == losses
    assert all(each.grad is not None for each in weights.parameters() if each.requires_grad)
    rf.init_forward_step_run_ctx()
    assert model.search(batch, beam_size=4).best() == TARGETS
    (tmp_path / "unigram").write_text("0.25 0.25 0.25 0 0.25")
    without_3 = model.search(batch, beam_size=4, lm=search.Prior(tmp_path / "unigram"), lm_weight=0.5).best()
    assert 3 not in without_3[1]


@pytest.mark.parametrize("settings", [{}, {"batch_norm": False}, {"streaming": True}])
def test_an_input_of_zeros_has_a_moderate_gradient_at_the_first_step(settings):
    model, batch = models.ConformerCtc(MEL, LABELS, width=16, **settings), make_batch()
    batch["data"].raw_tensor[1] = 0
    compute_loss(model, batch).backward()
    gradients = [weight.grad for weight in rf_module_to_pt_module(model).parameters() if weight.grad is not None]
    assert max(gradient.abs().max() for gradient in gradients) < 1000


def test_a_transducer_rescores_only_n_best_lists_by_default():
    model, batch = models.ConformerTransducer(MEL, LABELS, **TINY, joiner_width=8), make_batch((12, 8))
    rf.init_forward_step_run_ctx()
    default, exact = model.search(batch), model.search(batch, rescore=True)
    assert default.best() == exact.best()
    assert (default.scores < exact.scores).all()
    options = {"beam_size": 2, "n_best": 2}
    assert model.search(batch, **options).n_best() == model.search(batch, **options, rescore=True).n_best()


@pytest.mark.parametrize("name", KINDS)
def test_a_bundle_builds_the_same_model_from_its_settings(name):
    kind, options, _ = KINDS[name]
    model = kind(MEL, LABELS, **TINY, **options)
    copy = read_model(describe_model(model), num_weights=10**6)[1]()
    assert (type(copy), copy.settings) == (kind, model.settings)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("attention", "num_decoder_layers"), ("transducer", "joiner_width"), ("ctc", "subsampling_channels")],
)
def test_a_bundle_refuses_a_size_that_its_weights_cannot_have(name, setting):
    kind, options, _ = KINDS[name]
    model = kind(MEL, LABELS, **TINY, **options)
    entry, num_weights = describe_model(model), sum(each.raw_tensor.numel() for each in model.parameters())
    read_model(entry, num_weights)
    entry["settings"][setting] = 1000
    with pytest.raises(UserError, match="weights"):
        read_model(entry, num_weights)


def test_a_transducer_prunes_its_loss_for_many_labels():
    ranges = [models.ConformerTransducer(MEL, Dim(size), **TINY).settings["prune_range"] for size in (30, 500)]
    assert ranges == [0, 5]


@pytest.mark.slow
@settings(max_examples=20)
@given(
    kind=st.sampled_from([models.ConformerCtc, models.ConformerTransducer]),
    stride=st.integers(1, 6),
    chunk_size=st.integers(1, 4),
    left_context=st.integers(0, 6),
    lengths=st.lists(st.integers(1, 30), min_size=2, max_size=2),
)
def test_chunk_by_chunk_equals_the_whole_input_at_the_same_latency(kind, stride, chunk_size, left_context, lengths):
    model = randomize(kind(MEL, LABELS, **TINY, streaming=True, stride=stride, left_context=left_context))
    latency, batch, raw = (chunk_size + 1) * stride - 1, Dim(2, name="batch"), torch.randn(2, 30, 6)
    chunking = model.get_chunking(latency)
    assert chunking == models.Chunking(chunk_size * stride, chunk_size, left_context)
    whole, frames = model(as_features(raw, lengths, batch), latency)
    if kind is models.ConformerCtc:
        whole = rf.log_softmax(whole, axis=model.output_dim)

    def step(chunk, state):
        output, new_state = model.encode_chunk(chunk, state, chunking)
        for old, new in zip(tree.flatten(state), tree.flatten(new_state), strict=True):
            assert (new.dims, new.dims[0], new.raw_tensor.shape) == (old.dims, batch, old.raw_tensor.shape)
        return output, output.dims[1], new_state

    chunked = run_in_chunks(step, model.create_stream_state(batch, chunking), raw, lengths, batch, chunk_size * stride)
    torch.testing.assert_close(chunked, real_frames(whole, batch, frames), atol=1e-4, rtol=1e-4)


def test_streams_of_different_ages_share_a_batch_and_an_empty_chunk_keeps_the_state():
    model = randomize(models.ConformerCtc(MEL, LABELS, **TINY, streaming=True, left_context=3))
    batch, chunking, raw = Dim(2, name="batch"), model.get_chunking(8), torch.randn(3, 8, 6)
    state, outputs = model.create_stream_state(batch, chunking), []
    for chunks, lengths in ([0, 0], [8, 0]), ([0, 0], [0, 0]), ([1, 0], [8, 8]), ([2, 1], [8, 8]):
        output, state = model.encode_chunk(as_features(raw[chunks], lengths, batch), state, chunking)
        outputs.append(output.raw_tensor)
    torch.testing.assert_close([outputs[0][0], outputs[2][0]], [outputs[2][1], outputs[3][1]])


@pytest.mark.slow
def test_one_compiled_graph_serves_all_chunk_sizes():
    model, graphs = models.ConformerCtc(MEL, LABELS, **TINY, streaming=True, max_chunk_size=4), []

    def count_graphs(graph, _):
        graphs.append(graph)
        return graph.forward

    compile_blocks(rf_module_to_pt_module(model), {"backend": count_graphs})
    batch = make_batch()
    with execution_mode(compiled=True):
        for _ in range(8):
            compute_loss(model, batch)
    torch.compiler.reset()
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_captured_training_draws_the_chunk_sizes_of_an_eager_one(project, cli, tape):
    plain = "dropout=0, attention_dropout=0, time_mask_size=0, feature_mask_size=0"
    model = f"models.ConformerTransducer(mel, words, **tiny, {plain}, streaming=True, stride=8, prune_range=2)"
    configure_speech(project, model, extra="del epoch_start, epoch_end\nnum_epochs, max_seqs = 2, 1")
    cli("config.py")
    expected = scores_of(project)
    project.clear()
    assert "torch_cuda_graph" not in cli("config.py", "++torch_cuda_graph", "{'num_capacities': 1}")
    assert tape.replays > 3
    torch.testing.assert_close(scores_of(project), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("act", "named"),
    [
        (lambda: models.ConformerCtc(MEL, LABELS, **TINY).get_chunking(), "streaming=True"),
        (lambda: models.ConformerCtc(MEL, LABELS, **TINY).search(make_batch(), max_latency_frames=8), "streaming=True"),
        (lambda: models.ConformerCtc(MEL, LABELS, **TINY, streaming=True).get_chunking(3), "3 .* at least 4"),
        (lambda: models.ConformerAttention(MEL, LABELS, **TINY).get_chunking(), "ConformerAttention cannot stream"),
        (lambda: models.ConformerAttention(MEL, LABELS, streaming=True), "ConformerAttention cannot stream"),
        (lambda: models.ConformerAttention(MEL, LABELS, **TINY).search(make_batch(), ctc_weight=2), "ctc_weight.*2"),
        (lambda: models.ConformerTransducer(MEL, LABELS, stride=0), "stride.*0"),
    ],
)
def test_a_mistake_is_named(act, named):
    with pytest.raises(UserError, match=named):
        act()


def test_a_streaming_setting_without_streaming_is_reported(caplog):
    models.ConformerCtc(MEL, LABELS, **TINY, left_context=8)
    assert "left_context=8" in caplog.text
