"""One config for both frameworks: `++workload NAME ++corpus FOLDER`. Each epoch leaves its timings in steps.json.

`++size` scales the models' width, and `++noise 0` turns dropout and SpecAugment off.
"""

import json
import time
from pathlib import Path

import returnn.frontend as rf
import torch
from returnn.frontend.decoder.transformer import TransformerDecoder
from returnn.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder
from returnn.frontend.encoder.transformer import TransformerEncoder
from returnn.tensor import Dim, batch_dim

config = globals()["config"]
kind, files = config.value("workload", None), config.value("corpus", None)
scale, rate = config.float("size", 1.0), config.float("noise", 0.1)
dropouts = {"dropout": rate, "att_dropout": rate, "input_dropout": rate}

backend = "torch"
behavior_version = 38
cache_size = "0"  # RETURNN's HDF cache can deliver data that it has not yet loaded
num_epochs = 1
model = "run/epoch"
learning_rate_file = "run/learning_rates"
optimizer = {"class": "adamw", "weight_decay": 0.01}
learning_rate = 5e-4
gradient_clip_global_norm = 5.0


def joined(first, second):
    return {
        "class": "MetaDataset",
        "datasets": {"first": first, "second": second},
        "data_map": {"data": ("first", "data"), "classes": ("second", "data")},
        "seq_order_control_dataset": "first",
    }


def sentences(side, **options):
    vocab = {"vocab_file": f"{files}/words.vocab", "unknown_label": None}
    return {"class": "LmDataset", "corpus_file": f"{files}/{side}.txt", "orth_vocab": vocab, **options}


def spellings(**options):
    long, short = ({"class": "HDFDataset", "files": [f"{files}/{name}.hdf"]} for name in ("long", "short"))
    return joined(long | options, short)


in_time, out_time, mel = Dim(None, name="in_time"), Dim(None, name="out_time"), Dim(80, name="mel")
labels = Dim(8000 if kind == "translation" else 27, name="labels")
extern_data = {
    "data": {"dims": [batch_dim, in_time], "sparse_dim": labels, "dtype": "int32"},
    "classes": {"dims": [batch_dim, out_time], "sparse_dim": labels, "dtype": "int32"},
}
if kind == "speech":
    letters = {"class": "CharacterTargets", "vocab_file": f"{files}/letters.vocab", "unknown_label": None}
    train = {"class": "OggZipDataset", "path": f"{files}/speech.zip", "audio": {"features": "raw"}, "targets": letters}
    train["seq_ordering"], batch_size = "laplace:.100", 800_000
    extern_data["data"] = {"dim_tags": [batch_dim, in_time, Dim(1, name="channel")]}
elif kind == "translation":
    train, batch_size = joined(sentences("source", seq_ordering="laplace:.1000"), sentences("target")), 1200
elif kind == "small":
    train, batch_size, max_seqs = spellings(seq_ordering="random", partition_epoch=30), 1000, 8
else:
    train, batch_size = spellings(seq_ordering="laplace:.1000"), 4000


def get_model(**_):
    if kind == "loading":
        return torch.nn.Linear(1, 1)
    net, width = rf.Module(), Dim(round({"speech": 144, "translation": 256, "small": 32}[kind] * scale), name="width")
    if kind == "speech":
        front = ConformerConvSubsample(mel, out_dims=[32, 32], filter_sizes=[3, 3], strides=[2, 2])
        net.encoder = ConformerEncoder(mel, width, num_layers=6, input_layer=front, conv_kernel_size=15, **dropouts)
    else:
        net.encoder = TransformerEncoder(labels, width, num_layers=6 if kind == "small" else 3, num_heads=4, **dropouts)
    if kind == "translation":
        net.decoder = TransformerDecoder(width, labels, width, num_layers=3, num_heads=4, **dropouts)
    else:
        net.output = rf.Linear(width, labels + 1)
    return net


def ctc_loss(net, source, target):
    if kind == "speech":
        features, frames = rf.audio.log_mel_filterbank_from_raw(source, in_spatial_dim=in_time, out_dim=mel)
        features = rf.audio.specaugment(features, spatial_dim=frames) if rate else features
        encoded, frames = net.encoder(features, in_spatial_dim=frames)
    else:
        encoded, frames = net.encoder(source, spatial_dim=in_time), in_time
    axes = {"input_spatial_dim": frames, "targets_spatial_dim": out_time}
    return rf.ctc_loss(logits=net.output(encoded), targets=target, blank_index=labels.dimension, **axes)


def smoothed_loss(net, source, target):
    memory = net.decoder.transform_encoder(net.encoder(source, spatial_dim=in_time), axis=in_time)
    start = net.decoder.default_initial_state(batch_dims=[batch_dim])
    previous = rf.shift_right(target, axis=out_time, pad_value=0)
    logits, _ = net.decoder(previous, spatial_dim=out_time, state=start, encoder=memory)
    log_probs = rf.label_smoothed_log_prob_gradient(rf.log_softmax(logits, axis=labels), 0.1)
    return rf.cross_entropy(estimated=log_probs, estimated_type="log-probs", target=target, axis=labels)


steps = []


def train_step(*, model, extern_data, **_):
    source, target = extern_data["data"], extern_data["classes"]
    if kind == "loading":
        loss = rf.convert_to_tensor(model(source.raw_tensor.sum(1, keepdim=True).float())[:, 0], dims=[batch_dim])
    else:
        loss = (smoothed_loss if kind == "translation" else ctc_loss)(model, source, target)
    loss.mark_as_loss("main", use_normalized_loss=True)
    steps.append((time.time(), len(source.raw_tensor), rf.reduce_sum(rf.stop_gradient(loss), axis=loss.dims)))


def epoch_end(**_):
    times, sizes, losses = zip(*steps, strict=True)
    report = {"first": times[0], "end": time.time(), "sizes": sizes, "losses": [float(x.raw_tensor) for x in losses]}
    Path("steps.json").write_text(json.dumps(report))
