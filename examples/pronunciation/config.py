"""Letters to phones with a small Transformer, on the files that prepare.py writes. `make demo` runs it."""

from pathlib import Path

from rapidfuzz.distance import Levenshtein

import ritorno.frontend as rf
from ritorno import Dim, ForwardCallbackIface, Vocabulary, batch_dim, single_step_dim
from ritorno.frontend.decoder.transformer import TransformerDecoder
from ritorno.frontend.encoder.transformer import TransformerEncoder

behavior_version = 38
folder = Path("runs/pronunciation")

# Data


def text(name, **options):
    vocab = {"vocab_file": folder / f"{name.split('.')[1]}.vocab", "unknown_label": None}
    return {"class": "LmDataset", "corpus_file": folder / name, "orth_vocab": vocab, **options}


def pairs(split, **options):
    return {
        "class": "MetaDataset",
        "datasets": {"letters": text(f"{split}.letters", **options), "phones": text(f"{split}.phones")},
        "data_map": {"data": ("letters", "data"), "classes": ("phones", "data")},
        "seq_order_control_dataset": "letters",
    }


train = pairs("train", seq_ordering="laplace:.1000", partition_epoch=2)
dev = pairs("dev", seq_ordering="sorted")
forward_data = text("test.letters")

END = 0  # the label </s>, which also starts the decoder
word_time, letters = Dim(None, name="word_time"), Dim(27, name="letters")
phone_time, phones = Dim(None, name="phone_time"), Dim(40, name="phones")
extern_data = {
    "data": {"dims": [batch_dim, word_time], "sparse_dim": letters, "dtype": "int32"},
    "classes": {
        "dims": [batch_dim, phone_time],
        "sparse_dim": phones,
        "dtype": "int32",
        "available_for_inference": False,
    },
}

# Model


class Pronouncer(rf.Module):
    def __init__(self):
        super().__init__()
        width = Dim(96, name="model")
        options = {"num_heads": 4, "dropout": 0.0, "att_dropout": 0.0, "input_embedding_scale": 4.0}
        self.encoder = TransformerEncoder(letters, width, num_layers=3, **options)
        self.decoder = TransformerDecoder(width, phones, width, num_layers=1, **options)

    def encode(self, word):
        return self.decoder.transform_encoder(self.encoder(word, spatial_dim=word_time), axis=word_time)


def get_model(**_):
    return Pronouncer()


# Training

model = folder / "model"
learning_rate_file = folder / "learning_rates"
num_epochs = 4
batch_size = 1200
optimizer = {"class": "adamw", "betas": (0.9, 0.98), "weight_decay": 0.01}
learning_rate = 4e-3
gradient_clip_global_norm = 1.0


def dynamic_learning_rate(*, epoch_continuous, learning_rate, **_):
    """Rise for the first tenth of the training, and then fall to zero."""
    done = epoch_continuous / num_epochs
    return learning_rate * min(done / 0.1, (1 - done) / 0.9)


def train_step(*, model, extern_data, **_):
    inputs, (steps,) = rf.pad(extern_data["classes"], axes=[phone_time], padding=[(1, 0)], value=END)
    targets, _ = rf.pad(extern_data["classes"], axes=[phone_time], padding=[(0, 1)], value=END, out_dims=[steps])
    state = model.decoder.default_initial_state(batch_dims=[batch_dim])
    logits, _ = model.decoder(inputs, spatial_dim=steps, state=state, encoder=model.encode(extern_data["data"]))
    loss = rf.cross_entropy(estimated=logits, estimated_type="logits", target=targets, axis=phones)
    loss.mark_as_loss("ce", use_normalized_loss=True)


# Decoding and scoring


def forward_step(*, model, extern_data, **_):
    """Greedy search: take the best phone until every word has ended."""
    encoder, state = model.encode(extern_data["data"]), model.decoder.default_initial_state(batch_dims=[batch_dim])
    phone = rf.constant(END, dims=[batch_dim], sparse_dim=phones)
    running, lengths, history = rf.constant(True, dims=[batch_dim]), rf.constant(0, dims=[batch_dim]), []
    while running.raw_tensor.any() and len(history) < 40:
        logits, state = model.decoder(phone, spatial_dim=single_step_dim, state=state, encoder=encoder)
        phone = rf.reduce_argmax(logits, axis=phones)
        running &= phone != END
        lengths += running
        history.append(phone)
    best, _ = rf.stack(history, out_dim=Dim(rf.copy_to_device(lengths, "cpu"), name="best_time"))
    best.mark_as_output("phones")


class ErrorRates(ForwardCallbackIface):
    """Scores each word against the closest of its pronunciations."""

    def init(self, **_):
        self.vocab = Vocabulary(folder / "phones.vocab", unknown_label=None)
        self.references = [line.split("\t") for line in (folder / "test.references").read_text().splitlines()]
        self.results = []

    def process_seq(self, *, seq_tag, outputs):
        word, *variants = self.references[int(seq_tag.removeprefix("line-"))]
        guess = self.vocab.get_seq_labels(outputs["phones"].raw_tensor)
        errors, truth = min((Levenshtein.distance(guess.split(), variant.split()), variant) for variant in variants)
        self.results.append((word, guess, truth, errors))

    def finish(self):
        words, _, truths, errors = zip(*self.results, strict=True)
        for word, guess, truth, _ in sorted(self.results)[250::500]:
            print(f"  {word:16}{guess:32}{'correct' if guess == truth else f'should be {truth}'}")
        phone_rate = sum(errors) / sum(len(truth.split()) for truth in truths)
        word_rate = sum(map(bool, errors)) / len(words)
        print(f"{len(words)} held-out words: phone error rate {phone_rate:.1%}, word error rate {word_rate:.1%}")


forward_callback = ErrorRates
