"""Grapheme-to-phoneme conversion on CMUdict, with a Conformer encoder and a Transformer decoder."""

from pathlib import Path

import ritorno
import ritorno.frontend as rf
from ritorno import Dim, Vocabulary, batch_dim, search
from ritorno.frontend.decoder.transformer import TransformerDecoder
from ritorno.frontend.encoder.conformer import ConformerEncoder

behavior_version = 38
config = ritorno.get_global_config()
folder = Path(config.value("folder", "runs/cmudict"))
split = config.value("split", "dev")  # the split that `ritorno search` decodes

# Data

vocabs = {
    "words": {"class": "CharacterTargets", "labels": list("'ABCDEFGHIJKLMNOPQRSTUVWXYZ"), "unknown_label": None},
    "phones": {"vocab_file": folder / "phones.vocab", "unknown_label": None},
}


def make_text_dataset(split, side, **options):
    return {"class": "LmDataset", "corpus_file": folder / f"{split}.{side}", "orth_vocab": vocabs[side], **options}


def make_parallel_dataset(split, **options):
    return {
        "class": "MetaDataset",
        "datasets": {
            "words": make_text_dataset(split, "words", **options),
            "phones": make_text_dataset(split, "phones"),
        },
        "data_map": {"data": ("words", "data"), "classes": ("phones", "data")},
        "seq_order_control_dataset": "words",
    }


train = make_parallel_dataset("train", seq_ordering="laplace:.4000")
dev = make_parallel_dataset("dev", seq_ordering="sorted")

END = 0  # the label </s>, which also starts the decoder, and is the blank of CTC
word_time, letters = Dim(None, name="word_time"), Dim(27, name="letters")
phone_time, phones = Dim(None, name="phone_time"), Dim(Vocabulary(**vocabs["phones"]).num_labels, name="phones")
extern_data = {
    "data": {"dims": [batch_dim, word_time], "sparse_dim": letters, "dtype": "int32"},
    "classes": {"dims": [batch_dim, phone_time], "sparse_dim": phones, "dtype": "int32"},
}

# Model

width = Dim(128, name="model")
encoder_layers, decoder_layers = 3, 2
dropout = 0.1
frames_per_letter = Dim(3, name="frames_per_letter")  # CTC needs a frame for each phone, and X alone has two phones.


class Pronouncer(rf.Module):
    """A letter's sound depends mostly on its neighbours, which the Conformer's convolutions learn quickly."""

    def __init__(self):
        super().__init__()
        options = {"num_heads": 4, "dropout": dropout, "att_dropout": 0.0, "input_dropout": 0.0}
        self.embedding = rf.Embedding(letters, Dim(64, name="embedded"))
        self.encoder = ConformerEncoder(
            self.embedding.out_dim,
            width,
            num_layers=encoder_layers,
            input_layer=None,
            ff_dim=width * 2,
            conv_kernel_size=5,
            **options,
        )
        self.ctc = rf.Linear(width, frames_per_letter * phones)
        self.decoder = TransformerDecoder(
            width, phones, width, num_layers=decoder_layers, share_embedding=False, input_embedding_scale=4.0, **options
        )

    def encode(self, word):
        """Return the logits of CTC, their time dim, and what the decoder attends to."""
        encoded, _ = self.encoder(4 * self.embedding(word), in_spatial_dim=word_time)
        logits = rf.split_dims(self.ctc(encoded), axis=self.ctc.out_dim, dims=[frames_per_letter, phones])
        logits, frames = rf.merge_dims(logits, dims=[word_time, frames_per_letter])
        logits.feature_dim = phones
        with_positions = encoded + rf.sinusoidal_positional_encoding(spatial_dim=word_time, feat_dim=width)
        return logits, frames, self.decoder.transform_encoder(with_positions, axis=word_time)


def get_model():
    return Pronouncer()


# Training

model = folder / "model"
learning_rate_file = folder / "learning_rates"
cleanup_old_models = {"keep_best_n": 1}
num_epochs = config.int("num_epochs", 22)
max_seqs = 320
online_shuffle_batches = 100
optimizer = {"class": ritorno.Muon, "weight_decay": 0.1}
gradient_clip_global_norm = 1.0
learning_rate = 6e-3
dynamic_learning_rate = ritorno.warmup_linear(warmup=0.2, end=num_epochs)
ctc_scale = 0.3


def train_step(*, model, extern_data):
    labels = extern_data["classes"]
    ctc_logits, frames, encoder = model.encode(extern_data["data"])
    if ctc_scale:
        axes = {"input_spatial_dim": frames, "targets_spatial_dim": phone_time}
        ctc = rf.ctc_loss(logits=ctc_logits, targets=labels, blank_index=END, **axes)
        num_phones = phone_time.get_size_tensor()
        ctc.mark_as_loss("ctc", scale=ctc_scale, custom_inv_norm_factor=num_phones, use_normalized_loss=True)

    inputs, (steps,) = rf.pad(labels, axes=[phone_time], padding=[(1, 0)], value=END)
    targets, _ = rf.pad(labels, axes=[phone_time], padding=[(0, 1)], value=END, out_dims=[steps])
    state = model.decoder.default_initial_state(batch_dims=[batch_dim])
    logits, _ = model.decoder(inputs, spatial_dim=steps, state=state, encoder=encoder)
    log_probs = rf.label_smoothed_log_prob_gradient(rf.log_softmax(logits, axis=phones), 0.1, axis=phones)
    loss = rf.cross_entropy(estimated=log_probs, estimated_type="log-probs", target=targets, axis=phones)
    loss.mark_as_loss("ce", use_normalized_loss=True)


# Search

search_data = make_text_dataset(split, "words", seq_list_file=folder / f"{split}.words")  # Each word is its own tag.
search_vocab = vocabs["phones"]
search_references = folder / f"{split}.references"
search_metric = "ser"  # the share of wrong words
search_output_file_format = "ids"
search_checkpoint = "last"
beam_size = 4


def search_step(*, model, extern_data):
    """CTC is only an auxiliary loss. Adding its scores to the decoder's gave no fewer errors on the dev set."""
    _, _, encoder = model.encode(extern_data["data"])
    decoder = search.Decoder(model.decoder, end=END, encoder=encoder)
    return search.beam_search(decoder, beam_size=beam_size, max_length=word_time * 2 + 10)
