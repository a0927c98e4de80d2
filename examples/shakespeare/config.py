"""A character language model of Tiny Shakespeare: an LSTM with a neural cache."""

import re
from pathlib import Path

import numpy as np

import ritorno
import ritorno.frontend as rf
from ritorno import Dim, Vocabulary, batch_dim, search
from ritorno.frontend.decoder.transformer import FeedForward

behavior_version = 38
config = ritorno.get_global_config()
folder = Path(config.value("folder", "runs/shakespeare"))
split = config.value("split", "dev")  # the split that is evaluated
eval_context = config.int("eval_context", 8192)  # the length of its windows, in characters

# Data

CONTEXT = 1024
train_text = (folder / "train.txt").read_text()
search_vocab = {"class": "CharacterTargets", "labels": sorted(set(train_text)), "unknown_label": None}
vocab = Vocabulary.create_vocab(**search_vocab)
NEWLINE = vocab.label_to_id("\n")  # the model's input before a window's first character

words_by_length = {}
for word in sorted(set(re.findall(r"[a-z]+", train_text.lower()))):
    words_by_length.setdefault(len(word), []).append(word)


def make_dataset(text, length, stride, **options):
    """Return a dataset of windows of the text."""
    ids = np.array(vocab.get_seq(text), dtype="int32")
    windows = [{"data": ids[start : start + length]} for start in range(0, len(ids), stride)]
    return {"class": "StaticDataset", "data": windows, **options}


def rename_speakers(seq, *, rng, **_):
    """Give the people in half of the windows random names, so that the model learns to copy names from its context."""
    if rng.random() < 0.5:
        return seq
    text = "".join(vocab.labels[label] for label in seq["data"].raw_tensor)
    headings = " ".join(re.findall(r"^[A-Z ]+(?=:$)", text, re.MULTILINE))
    new_names = {}
    for name in sorted(set(re.findall(r"[A-Z]{4,}", headings))):
        words = words_by_length.get(len(name), [name])
        word = words[rng.randint(len(words))]
        new_names |= {name: word.upper(), name.title(): word.title()}
    text = re.sub(r"[A-Za-z]+", lambda match: new_names.get(match[0], match[0]), text)
    seq["data"].raw_tensor = np.array(vocab.get_seq(text), dtype="int32")
    return seq


windows = make_dataset(train_text, CONTEXT, stride=CONTEXT // 16, seq_ordering="random", partition_epoch=16)
train = {"class": "PostprocessingDataset", "dataset": windows, "map_seq": rename_speakers}
eval_datasets = {split: make_dataset((folder / f"{split}.txt").read_text(), eval_context, stride=eval_context)}

time, symbols = Dim(None, name="time"), Dim(vocab.num_labels, name="symbols")
extern_data = {"data": {"dims": [batch_dim, time], "sparse_dim": symbols, "dtype": "int32"}}

# Model


class CharacterModel(rf.Module):
    """The LSTM learns spelling from little text. The cache copies the names and words of a play that is new to it."""

    def __init__(self, dropout=0.15):
        super().__init__()
        embedded, hidden, width = Dim(64, name="embedded"), Dim(320, name="hidden"), Dim(128, name="model")
        self.dropout = dropout
        self.embedding = rf.Embedding(symbols, embedded)
        self.lstm = rf.LSTM(embedded, hidden)
        self.projection = rf.Linear(hidden, width)
        self.cache = rf.NeuralCache(hidden, symbols, width)
        self.ff_norm, self.ff = rf.LayerNorm(width), FeedForward(width, dropout=0.0)
        self.output_norm, self.output = rf.LayerNorm(width), rf.Linear(width, symbols)

    def __call__(self, labels, *, spatial_dim, state):
        hidden, lstm = self.lstm(4 * self.embedding(labels), spatial_dim=spatial_dim, state=state.lstm)
        copied, cache = self.cache(hidden, labels, spatial_dim=spatial_dim, state=state.cache)
        x = self.projection(rf.dropout(hidden, self.dropout)) + copied
        x += rf.dropout(self.ff(self.ff_norm(x)), self.dropout)
        return self.output(self.output_norm(x)), rf.State(lstm=lstm, cache=cache)


def get_model():
    return CharacterModel()


# Training

model = folder / "model"
learning_rate_file = folder / "learning_rates"
cleanup_old_models = {"keep_best_n": 1}
num_epochs = config.int("num_epochs", 12)
batch_size = 4 * CONTEXT
optimizer = {"class": ritorno.Muon, "weight_decay": 0.2}
gradient_clip_global_norm = 1.0
learning_rate = 8e-3
dynamic_learning_rate = ritorno.warmup_linear(warmup=0.3, end=num_epochs)


def train_step(*, model, extern_data):
    previous = rf.shift_right(extern_data["data"], axis=time, pad_value=NEWLINE)
    logits, _ = model(previous, spatial_dim=time, state=model.default_initial_state(batch_dims=[batch_dim]))
    loss = rf.cross_entropy(estimated=logits, estimated_type="logits", target=extern_data["data"], axis=symbols)
    loss.mark_as_loss("ce", use_normalized_loss=True)


# Sampling

search_data = {"class": "StaticDataset", "data": [{"data": np.array(vocab.get_seq("ROMEO:\n"), dtype="int32")}]}


def search_step(*, model, extern_data):
    decoder = search.Decoder(model, start=NEWLINE, end=None)
    return search.sample(decoder, prompt=extern_data["data"], max_length=300, temperature=0.8)
