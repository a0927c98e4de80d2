"""Each op in use. `d` holds the inputs: x is [B, T, F], y is [B, U, F], and labels are [B, U] of V."""

import returnn.frontend as rf
import torch
from returnn.tensor import Dim, Tensor

from tests.frontend.harness import case


@case
def elementwise(d):
    names = "abs cos exp gelu identity log_sigmoid relu relu_square sigmoid silu sin square swish tanh"
    positive = rf.abs(d.x) + 0.1
    return [getattr(rf, name)(d.x) for name in names.split()] + [
        *(function(positive) for function in (rf.log, rf.sqrt, rf.rsqrt, rf.safe_log)),
        rf.safe_log(d.x, eps=0.5),
        rf.logical_not(d.x > 0),
        -d.x,
        abs(d.x),
        ~(d.x > 0),
    ]


@case
def arithmetic(d):
    row, flipped = d.floats("row", [d.F]), d.floats("flipped", [d.F, d.B])
    return [
        *(d.x + row, row - d.x, d.x * flipped, flipped / (abs(d.x) + 1), d.x**2, 2**d.x, 1 - d.x, 3 / (abs(d.x) + 1)),
        *(d.labels * 0.5, d.labels // 2, d.labels % 3, d.labels + d.labels, d.labels / 2, d.y * d.labels),
        *(rf.maximum(d.x, row, 0.2), rf.minimum(0.1, d.x), rf.maximum(3, 4)),
        rf.combine(d.x, "squared_difference", row),
        *(rf.combine(row, "+", d.x), rf.combine_bc(row, "+", d.x), rf.maximum(row, d.x), rf.combine_bc(d.x, "+", d.y)),
        rf.combine_bc(row, "*", d.labels, dim_order=[d.U, d.B]),
    ]


@case
def comparisons(d):
    row = d.floats("row", [d.F])
    above, small = d.x > row, d.x <= 0.3
    return [
        *(above, small, d.x < row, d.x >= 0, d.labels == 2, d.labels != 2, above & small, above | small),
        *(rf.logical_and(above, small), rf.logical_or(above, small), rf.compare(d.x, "<", 0.5)),
        *(row < d.x, rf.compare(row, "<", d.x), rf.compare_bc(row, "<", d.x)),
        rf.compare_bc(rf.range_over_dim(d.T), "<", d.labels),
    ]


@case
def where(d):
    row, by_frame = d.floats("row", [d.F]), d.floats("by_frame", [d.T, d.B])
    return [
        *(rf.where(d.x > 0, d.x, 0.5), rf.where(by_frame > 0, row, d.x), rf.where(d.labels > 1, d.labels, 0)),
        *(rf.where(d.x > 0, 1, 0), rf.where(d.x > 0, 1.0, 2.0)),
        rf.where(by_frame > 0, row, 0.0, allow_broadcast_all_sources=True),
    ]


@case
def creation(d):
    return [
        *(rf.zeros([d.B, d.T]), rf.ones([d.F], dtype="int64"), rf.zeros_like(d.x), rf.ones_like(d.labels)),
        *(rf.constant(3, dims=[d.B], sparse_dim=d.V), rf.constant(True, dims=[]), rf.full(dims=[d.F], fill_value=0.5)),
        *(rf.convert_to_tensor(2), rf.convert_to_tensor(2.5), rf.convert_to_tensor([1, 2, 3], dims=[d.B])),
        *(rf.convert_to_tensor(torch.ones(2, 3)), rf.range_over_dim(d.V), rf.range_over_dim(d.F, dtype="float32")),
        *(rf.cast(d.x, "float64"), rf.cast(d.labels, "int64"), rf.cast(d.labels, "float32"), rf.cast(d.labels, "bool")),
        *(rf.set_sparse_dim(d.labels, d.F), rf.copy_to_device(d.x, "cpu"), rf.stop_gradient(d.x) * d.x),
    ]


@case
def dim_arithmetic(d):
    dims = [d.T + 1, 2 + d.T, d.T - 5, d.T.sub_left(2), d.T * 2, 3 * d.T, d.T // 3, d.T.ceildiv_right(4)]
    dims += [d.T + d.U, d.U - d.T, d.T * d.U, d.B * d.T, d.F + d.V, d.F.div_left(2), d.F * d.V, d.T + d.F]
    dims += [2 + (d.T - 5), d.T.sub_left(5) + 1, d.T - 5 + d.U]
    same = [(d.F + d.F, 2 * d.F), (d.T + d.U - d.U, d.T), (d.F * d.V // d.V, d.F), (d.T - 1 + 1, d.T)]
    same += [(d.T // 2 // 2, d.T // 4), (d.F + d.V, d.V + d.F), (2 * d.F, d.F * 2), (d.T // 2 * 2, d.T)]
    return dims + [a == b for a, b in same]


@case
def members(d):
    declared = [Tensor("a", dim=4), Tensor("b", dim=3, sparse=True), Tensor("c", dim_tags=[d.F, d.B, d.T])]
    names = [
        "shape",
        "batch_shape",
        "ndim",
        "batch_ndim",
        "batch_dim_axis",
        "time_dim_axis",
        "feature_dim_axis",
        "dim",
        "sparse",
        "dtype",
    ]
    facts = [getattr(tensor, name) for tensor in declared for name in names]
    facts += [d.x.get_axis_from_description(d.T), d.x.dims_set == {d.F, d.T, d.B}]
    return [*facts, declared[2].get_time_dim_tag(), declared[2].get_sequence_lengths().tolist()]


@case(leaks_padding=True)
def widths_and_masks(d):
    widths = [int(dim.get_dim_value()) for dim in (d.B, d.T, d.T - 5, d.T + d.U, d.U - d.T, d.B * d.T)]
    masks = [d.T.get_mask(), d.T.get_mask(dim_order=[d.T, d.B]), rf.sequence_mask([d.B, d.T]), rf.sequence_mask(d.F)]
    filled = d.x.copy_masked(-1.0).raw_tensor.tolist()
    return [widths, filled, *masks, *(mask.raw_tensor.tolist() for mask in masks), rf.sequence_mask([d.B, d.U, d.T])]


@case
def reductions(d):
    modes = ["sum", "mean", "max", "min", "logsumexp", "argmax", "argmin"]
    results = [getattr(rf, f"reduce_{mode}")(d.x, axis=axis) for mode in modes for axis in (d.T, d.F)]
    results += [rf.reduce(d.x, mode=mode, axis=axis) for mode in ("sum", "mean") for axis in ([d.B, d.T], d.x.dims)]
    results += [function(d.x > -1, axis=d.F) for function in (rf.reduce_all, rf.reduce_any)]
    return [*results, rf.reduce_max(d.x, axis=d.x.dims), rf.reduce_sum(d.labels, axis=d.U), *rf.moments(d.x, d.T)]


@case(versions=(33, 34), leaks_padding=True)
def reductions_without_mask(d):
    return rf.reduce_mean(d.x, axis=d.T, use_mask=False), *rf.moments(d.x, [d.B, d.T], use_mask=False)


@case(versions=(31, 32))
def moments_of_half_precision(d):
    return [moment.dtype for moment in rf.moments(rf.cast(d.x, "bfloat16"), d.F)]


@case
def softmaxes(d):
    results = [function(d.x, axis=axis) for function in (rf.softmax, rf.log_softmax) for axis in (d.T, d.F)]
    return [*results, *rf.gating(d.x), *rf.gating(d.x, gate_func=rf.relu, act_func=rf.tanh)]


@case
def reshaping(d):
    one, two, four = Dim(1, name="one"), Dim(2, name="two"), Dim(4, name="four")
    parts = rf.split_dims(d.x, axis=d.F, dims=[two, four])
    return [
        *(parts, rf.expand_dim(d.x, two), rf.expand_dim(d.x, d.U), rf.expand_dim(d.labels, two)),
        rf.squeeze(rf.expand_dim(d.x, one), one),
        *rf.merge_dims(parts, dims=[four, two]),
        *rf.merge_dims(d.x, dims=[d.T, d.F]),
        *rf.merge_dims(parts, dims=[two, four], out_dim=d.F),
        *rf.split(d.x, axis=d.F, out_dims=[d.V, Dim(3, name="rest")]),
        *rf.stack([d.x, d.x.copy_transpose([d.F, d.T, d.B]) * 2]),
        *rf.replace_dim(d.x, in_dim=d.T),
        *rf.replace_dim(d.x, in_dim=d.T, out_dim=Dim(None, name="other")),
    ]


@case
def matmuls(d):
    matrix, square = d.floats("matrix", [d.V, d.F]), d.floats("square", [d.F.copy(match_priority=1), d.F])
    return [
        *(rf.matmul(d.x, matrix, reduce=d.F), rf.matmul(matrix, d.x, reduce=d.F), rf.matmul(d.x, square, reduce=d.F)),
        *(rf.dot(d.x.copy_transpose([d.T, d.B, d.F]), d.y, reduce=d.F), rf.matmul(matrix, matrix, reduce=[d.F, d.V])),
    ]


@case
def gathers(d):
    table, scores = d.floats("table", [d.V, d.F]), d.floats("scores", [d.B, d.U, d.V], feature_dim=d.V)
    return [
        *(rf.gather(table, indices=d.labels), rf.gather(scores, indices=d.labels), rf.gather(d.x, indices=2, axis=d.F)),
        rf.gather(table.copy_transpose([d.F, d.V]), indices=d.labels),
        rf.gather(d.x, indices=d.labels + 2, axis=d.T, clip_to_valid=True),
        rf.gather(d.x, indices=rf.last_frame_position_of_dim(d.T)),
        rf.gather(d.x, indices=6, axis=d.T, clip_to_valid=True),
        rf.gather(table, indices=rf.convert_to_tensor(3), axis=d.V),
    ]


@case
def slices(d):
    options = [{"start": 2}, {"end": -1}, {"start": 1, "end": -2}, {"start": 1, "size": 3}, {"size": d.T - 2}]
    results = [part for each in options for part in rf.slice(d.x, axis=d.T, **each)]
    results += rf.slice(d.x, axis=d.T, start=d.U.get_size_tensor() - 2, size=2)
    return [*results, *rf.slice(d.x, axis=d.F, start=2, end=5), rf.shift_right(d.labels, axis=d.U, pad_value=4)]


@case(versions=(20, 21))
def padding(d):
    before, (longer,) = rf.pad(d.labels, axes=[d.U], padding=[(1, 0)], value=3)
    both, _ = rf.pad(d.x, axes=[d.T, d.F], padding=[(2, 1), (0, 1)], value=0.5)
    after, _ = rf.pad(d.labels, axes=[d.U], padding=[(0, 1)], value=4, out_dims=[longer])
    by_tensor, _ = rf.pad(d.x, axes=[d.T], padding=[(1, 2)], value=d.floats("frame", [d.B, d.F]))
    shifted = rf.shift_right(d.x, axis=d.T, pad_value=d.floats("row", [d.F], feature_dim=d.F), amount=2)
    return before, both, after, by_tensor, shifted, rf.pad(d.x, axes=[d.F], padding=[(1, 1)])[0]


@case
def concatenation(d):
    extra = d.floats("extra", [d.V, d.B])
    return [
        *rf.concat((d.x, d.T), (d.y, d.U), (d.x, d.T)),
        *rf.concat((d.x, d.F), (d.x.copy_transpose([d.F, d.B, d.T]), d.F)),
        *rf.concat((d.x, d.F), (extra, d.V), allow_broadcast=True),
        *rf.cum_concat_step(d.floats("frame", [d.B, d.F]), prev_accum=d.x, axis=d.T),
    ]


@case
def packing(d):
    packed, frames = rf.pack_padded(d.x, dims=[d.B, d.T], enforce_sorted=False)
    by_time, _ = rf.pack_padded(d.labels, dims=[d.U, d.B])
    return packed, by_time, rf.pad_packed(packed, in_dim=frames, dims=[d.B, d.T])


@case
def cross_entropies(d):
    logits = d.floats("logits", [d.U, d.V, d.B], feature_dim=d.V)
    soft = rf.softmax(d.floats("soft", [d.B, d.U, d.V]), axis=d.V)
    forms = {"logits": logits, "log-probs": rf.log_softmax(logits, axis=d.V), "probs": rf.softmax(logits, axis=d.V)}
    return [
        rf.cross_entropy(estimated=estimated, target=target, axis=d.V, estimated_type=form)
        for form, estimated in forms.items()
        for target in (d.labels, soft)
    ]


@case
def label_smoothing(d):
    log_probs = rf.log_softmax(d.floats("logits", [d.B, d.V, d.U], feature_dim=d.V), axis=d.V)
    return [rf.label_smoothed_log_prob_gradient(log_probs, 0.1, exclude_labels=labels) for labels in (None, [0, 3])]


@case
def ctc(d):
    classes, beam = d.V + 1, Dim(2, name="beam")
    logits = d.floats("logits", [d.B, d.T, classes], feature_dim=classes)
    options = {"input_spatial_dim": d.T, "targets_spatial_dim": d.U, "blank_index": 5}
    return [
        rf.ctc_loss(logits=logits, targets=d.labels, **options),
        rf.ctc_loss(logits=rf.log_softmax(logits, axis=classes), logits_normalized=True, targets=d.labels, **options),
        rf.ctc_loss(logits=logits, targets=d.ints("beams", [d.B, beam, d.U], d.V), **options),
    ]


@case(versions=(22, 23, 24))
def max_pooling(d):
    options = [(2, "valid", None), (2, "same", None), (3, "same", 2), (3, "same", 1), (3, "valid", 1), (3, 1, 2)]
    results = [
        part
        for size, padding, strides in options
        for part in rf.pool1d(d.x, mode="max", pool_size=size, padding=padding, strides=strides, in_spatial_dim=d.T)
    ]
    return [*results, rf.pool2d(d.x, mode="max", pool_size=(2, 3), padding="same", in_spatial_dims=[d.T, d.F])[0]]


@case(versions=(22, 23))
def spectra(d):
    samples = d.time("samples", [90, 61, 40])
    audio = d.floats("audio", [d.B, samples])
    options = [{}, {"fft_length": 32}, {"fft_length": 32, "align_window_left": False}]
    return [
        part
        for each in options
        for length in (16, 21)
        for part in rf.stft(audio, in_spatial_dim=samples, frame_step=7, frame_length=length, **each)
    ]


@case
def log_mel(d):
    samples, channel, mel = d.time("samples", [2000, 1333, 500]), Dim(1, name="channel"), Dim(80, name="mel")
    audio = d.floats("audio", [d.B, samples, channel], feature_dim=channel)
    return [
        *rf.audio.log_mel_filterbank_from_raw(audio, in_spatial_dim=samples, out_dim=mel),
        *rf.audio.log_mel_filterbank_from_raw(
            audio, in_spatial_dim=samples, out_dim=d.F, sampling_rate=8000, log_base=2
        ),
        rf.audio.mel_filterbank(d.x, in_dim=d.F, out_dim=Dim(3), sampling_rate=100, fft_length=15, f_min=5, f_max=40),
    ]


@case
def dot_attention(d):
    beam = Dim(2, name="beam")
    values = d.floats("values", [d.B, d.T, d.V], feature_dim=d.V)
    queries = [d.y, d.x, d.floats("one", [d.F, d.B]), d.floats("beams", [beam, d.B, d.U, d.F])]
    return [
        *(rf.dot_attention(query, d.x, values, key_dim=d.F, axis=d.T) for query in queries),
        rf.dot_attention(d.x, d.x, values, key_dim=d.F, axis=d.T, causal_query_spatial_dim=d.T, scale=0.7),
    ]


@case(leaks_padding=True)
def position_encodings(d):
    return [
        rf.sinusoidal_positional_encoding(spatial_dim=d.T, feat_dim=d.F),
        rf.sinusoidal_positional_encoding(spatial_dim=d.V, feat_dim=d.F, offset=rf.convert_to_tensor(3), base=100),
        *rf.relative_positional_encoding(
            query_spatial_dim=d.U, key_value_spatial_dim=d.T, feat_dim=d.F, query_offset=2
        ),
    ]


@case
def marked_losses(d):
    ctx = rf.get_run_ctx()
    by_frame = rf.reduce_sum(d.x, axis=d.F)
    by_frame.mark_as_loss("summed", scale=0.5)
    d.y.mark_as_loss("mean", use_normalized_loss=True)
    by_frame.mark_as_loss("custom", use_normalized_loss=True, custom_inv_norm_factor=d.U.get_size_tensor())
    (d.labels > 1).mark_as_loss("error", as_error=True)
    ctx.mark_as_loss(d.floats("raw", [d.B, d.F]).raw_tensor, "raw", use_normalized_loss=True)
    return ctx.total_loss()
