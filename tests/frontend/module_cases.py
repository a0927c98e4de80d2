"""Each module in use, with dropout off. The inputs are those of `op_cases`."""

import returnn.frontend as rf
import torch
from returnn.frontend.decoder.transformer import TransformerDecoder
from returnn.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder, ConformerEncoderLayer
from returnn.frontend.encoder.transformer import TransformerEncoder
from returnn.tensor import Dim, single_step_dim

from tests.frontend.harness import case

NO_DROPOUT = {"dropout": 0.0, "att_dropout": 0.0}


def heads(d):
    return {"key_dim_total": d.F, "value_dim_total": Dim(6, name="values"), "num_heads": 2, "att_dropout": 0.0}


@case
def linear(d):
    return [
        d.module(rf.Linear(d.F, d.V))(d.x),
        d.module(rf.Linear(d.F, d.F, with_bias=False))(d.x.copy_transpose([d.F, d.B, d.T])),
        d.module(rf.Embedding(d.V, d.F))(d.labels),
        d.module(rf.Sequential(rf.Linear(d.F, d.V), rf.relu, rf.Linear(d.V, d.V)))(d.x),
    ]


@case
def linear_after_changes(d):
    layer = d.module(rf.Linear(d.F, d.F))
    layer.weight, layer.with_bias, weight = layer.weight.copy_transpose([1, 0]), False, layer.weight
    result, layer.weight = layer(d.x), weight
    return result


@case
def overridden_attention_methods(d):
    class Halved(rf.CausalSelfAttention):
        def attention(self, q, k, v, *, kv_axis):
            return super().attention(q, k, v, kv_axis=kv_axis) / 2

    class Squashed(rf.CrossAttention):
        def forward_query(self, source):
            return rf.tanh(super().forward_query(source))

        def forward_kv(self, source):
            return super().forward_kv(rf.tanh(source))

    causal, cross = d.module(Halved(d.F, d.F, **heads(d))), d.module(Squashed(d.F, d.F, d.F, **heads(d)))
    whole, state = causal(d.y, d.U)
    step, _ = causal(d.floats("frame", [d.B, d.F]), single_step_dim, state=state)
    return whole, step, cross(d.y, cross.transform_encoder(d.x, axis=d.T))


@case
def parameters_and_lists(d):
    total = rf.Parameter([d.F, d.B], auxiliary=True, initial=2.0)
    total.assign_add(rf.reduce_sum(d.x, axis=d.T))
    layers = d.module(rf.Sequential(rf.Linear(d.F, d.V)).extend([rf.tanh, rf.Linear(d.V, d.F)]))
    return total, layers(d.x), len(layers)


@case
def norms(d):
    moved = d.x.copy_transpose([d.B, d.F, d.T])
    layers = [rf.LayerNorm(d.F), rf.LayerNorm(d.F, with_bias=False, eps=0.1), rf.RMSNorm(d.F, with_bias=True)]
    return [layer(x) for layer in map(d.module, layers) for x in (d.x, moved)]


@case(versions=(26, 27))
def dtypes_under_autocast(d):
    with torch.autocast("cpu", torch.bfloat16):
        projected = rf.Linear(d.F, d.F, with_bias=False)(d.x)
        layers = [rf.Linear(d.F, d.V), rf.LayerNorm(d.F), rf.RMSNorm(d.F), rf.BatchNorm(d.F)]
        return [layer(x).dtype for layer in layers for x in (d.x, projected)]


@case(train=(True, False))
def batch_norm(d):
    options = [{}, {"affine": False, "momentum": 0.3}, {"track_running_stats": False}]
    results = [d.module(rf.BatchNorm(d.F, **each))(d.x) for each in options]
    return [*results, d.module(rf.BatchNorm(d.F))(d.floats("rows", [d.F, d.B], feature_dim=d.F))]


@case(train=(True, False), leaks_padding=True)
def batch_norm_without_mask(d):
    return d.module(rf.BatchNorm(d.F, use_mask=False))(d.x)


@case(versions=(22, 23, 24))
def conv1d(d):
    options = [{"filter_size": size, "padding": "same", "strides": step} for size in (1, 3, 4) for step in (1, 2, 3)]
    options += [{"filter_size": 3, "padding": "valid", "strides": 2}, {"filter_size": 3, "padding": 2}]
    options += [{"filter_size": 2, "padding": "valid", "dilation_rate": 2, "with_bias": False}]
    layers = [rf.Conv1d(d.F, d.V, **each) for each in options]
    layers += [rf.Conv1d(d.F, d.F, 3, padding="same", groups=groups) for groups in (None, 2, 8)]
    return [part for layer in layers for part in d.module(layer)(d.x, in_spatial_dim=d.T)]


@case(versions=(38,), switches={"rf_use_mask": False, "rf_use_consistent_same_padding": False}, leaks_padding=True)
def conv_with_switches_off(d):
    return d.module(rf.Conv1d(d.F, d.V, 4, padding="same", strides=2))(d.x, in_spatial_dim=d.T)


@case(versions=(23, 24))
def conv2d_and_3d(d):
    image, volume = d.floats("image", [d.B, d.T, d.F, d.V]), d.floats("volume", [d.B, d.T, d.U, d.F, d.V])
    flat, _ = d.module(rf.Conv2d(d.V, d.V, (3, 2), padding="same", strides=(2, 3)))(image, in_spatial_dims=[d.T, d.F])
    deep, _ = d.module(rf.Conv3d(d.V, Dim(2), 3, padding="same"))(volume, in_spatial_dims=[d.T, d.U, d.F])
    return flat, deep


@case
def self_attention(d):
    time_first = d.x.copy_transpose([d.T, d.B, d.F])
    layers = [rf.SelfAttention(d.F, d.V, **heads(d)), rf.SelfAttention(d.F, None, with_bias=False, **heads(d))]
    return [layer(x, axis=d.T) for layer in map(d.module, layers) for x in (d.x, time_first)]


@case
def relative_attention(d):
    options = [{}, {"with_linear_pos": False, "with_pos_bias": False}, {"separate_pos_emb_per_head": False}]
    options += [{"learnable_pos_emb": True, "learnable_pos_emb_clipping": 3}]
    return [d.module(rf.RelPosSelfAttention(d.F, d.F, **heads(d), **each))(d.x, axis=d.T) for each in options]


@case
def causal_attention(d):
    layer = d.module(rf.CausalSelfAttention(d.F, d.F, **heads(d)))
    whole, state = layer(d.y, d.U, state=layer.default_initial_state(batch_dims=[d.B]))
    one_more, state = layer(d.floats("frame", [d.B, d.F]), single_step_dim, state=state)
    with torch.no_grad():  # RETURNN's gradient is NaN here, from the padded queries
        continued, state = layer(d.x, d.T, state=state)
    return whole, one_more, continued, state.k_accum, state.v_accum, state.accum_axis


@case
def cross_attention(d):
    layer = d.module(rf.CrossAttention(d.F, d.F, d.V, **heads(d)))
    encoder = layer.transform_encoder(d.x, axis=d.T)
    return layer(d.y, encoder), layer(d.floats("step", [Dim(2, name="beam"), d.B, d.F]), encoder), encoder.k


@case
def transformer_encoder(d):
    options = [{}, {"embed_dim": Dim(4, name="embed"), "norm": rf.RMSNorm, "pos_enc": None}]
    layers = [TransformerEncoder(d.V, d.F, num_layers=2, num_heads=2, **NO_DROPOUT, **each) for each in options]
    collected = {}
    results = [d.module(layer)(d.labels, spatial_dim=d.U, collected_outputs=collected) for layer in layers]
    on_vectors = TransformerEncoder(d.V, d.F, num_layers=1, num_heads=2, input_embedding=None, **NO_DROPOUT)
    return [*results, list(collected), d.module(on_vectors)(d.x, spatial_dim=d.T)]


@case(versions=(19, 20))
def transformer_decoder(d):
    decoder = d.module(TransformerDecoder(d.F, d.V, d.F, num_layers=2, num_heads=2, **NO_DROPOUT))
    start, encoder = decoder.default_initial_state(batch_dims=[d.B]), decoder.transform_encoder(d.x, axis=d.T)
    whole, after = decoder(d.labels, spatial_dim=d.U, state=start, encoder=encoder)
    last, _ = decoder(d.labels, spatial_dim=d.U, state=start, encoder=encoder, output_only_last_frame=True)
    results, state = [whole, last, after.pos], start
    for position in range(2):
        label = rf.gather(d.labels, indices=position, axis=d.U)
        logits, state = decoder(label, spatial_dim=single_step_dim, state=state, encoder=encoder)
        results.append(logits)
    return results


@case
def language_model(d):
    options = {"embed_dim": Dim(4, name="embed"), "logits_with_bias": True, "ff_dim": 12, "ff_activation": rf.gelu}
    options |= {"norm": rf.build_dict(rf.RMSNorm), "decoder_layer_opts": {"self_att_opts": {"with_bias": False}}}
    decoder = d.module(TransformerDecoder(None, d.V, 8, num_layers=1, num_heads=2, **NO_DROPOUT, **options))
    return decoder(d.labels, spatial_dim=d.U, state=decoder.default_initial_state(batch_dims=[d.B]))[0]


@case(versions=(16, 23, 24, 28, 38), train=(True, False))
def conformer(d):
    front = ConformerConvSubsample(d.F, out_dims=[Dim(3), Dim(2)], filter_sizes=[(3, 3), (3, 3)], strides=[(2, 2), 1])
    options = {"input_layer": front, "conv_kernel_size": 4, "ff_dim": Dim(12), "num_heads": 2, "input_dropout": 0.0}
    encoder = d.module(ConformerEncoder(d.F, Dim(8, name="model"), num_layers=2, **NO_DROPOUT, **options))
    return encoder(d.x, in_spatial_dim=d.T)


@case
def conformer_from_dicts(d):
    front = rf.build_dict(ConformerConvSubsample, out_dims=[3, 2], filter_sizes=[3, 3], pool_sizes=[(2, 2)])
    attention = rf.build_dict(rf.SelfAttention, with_bias=False)
    layer = rf.build_dict(ConformerEncoderLayer, self_att=attention, conv_norm=rf.LayerNorm, num_heads=2)
    options = {"input_layer": front, "encoder_layer": layer, "pos_enc": rf.sinusoidal_positional_encoding}
    options |= {"ff_activation": rf.build_dict(rf.relu_square), "input_dropout": 0.0, **NO_DROPOUT}
    encoder = d.module(rf.build_from_dict(rf.build_dict(ConformerEncoder, num_layers=1, **options), d.F, 8))
    front = encoder.input_layer
    return (
        *encoder(d.x, in_spatial_dim=d.T),
        *front(d.x, in_spatial_dim=d.T),
        *(front.get_out_spatial_dim(d.T), front.downsample_factor),
    )
