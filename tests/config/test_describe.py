"""The descriptions and fingerprints in checkpoints must stay the same, or a resumed run sees a changed config."""

import io
from pathlib import Path

import pytest

from ritorno.compat.dialects import resolve_dialect
from ritorno.compat.mini import batches, steps, translation
from ritorno.config.build import read_options
from ritorno.config.config import Config
from ritorno.config.describe import describe_settings
from ritorno.config.loaders import DataOptions, build_training_loader
from ritorno.train.optim import schedules

COMMON = """
train = {"class": "Task12AXDataset", "num_seqs": 9}
optimizer = {"class": "adam"}
def get_model(epoch, step): return 1
"""
RETURNN = """
from ritorno import warmup_cosine
dynamic_learning_rate = warmup_cosine(warmup=1, end=5)
def train_step(model, extern_data): return 2
def torch_batching(sequences): return ([sequence] for sequence in sequences)
"""
MINI = """
max_seqs, batch_drop_last = 3, True
chunking_options = {"chunk_streams": {"data": {"size": 4}}, "random_chunk_start": True}
def train_step(model, data, run_ctx): return 2
"""
OPTIONS = "get_model", "train_step", "optimizer", "torch_batching", "dynamic_learning_rate"
STORED = {
    "returnn": {
        "source": RETURNN,
        "values": {
            "get_model": "#53325066e4afcf90",
            "train_step": "#19e805cd8a3bac90",
            "optimizer": "#cb015de7e3f6cc60",
            "torch_batching": "#24ccd58299c4e887",
            "dynamic_learning_rate": "#e592b576b6e3a65f",
            "the dataset 'train'": "#e9c0f61589bb83f5",
        },
        "code": {
            "get_model": "a2bf9971e9640ac5",
            "train_step": "05aaa5e8fee293e4",
            "torch_batching": "b3964bf26535de11",
        },
        "fingerprint": "2f5582034d7ba1d2",
    },
    "mini": {
        "source": MINI,
        "values": {
            "get_model": "#05b320240b37cc86",
            "train_step": "#947361f5fa5ec7d2",
            "optimizer": "#1a86fc204f1eb096",
            "torch_batching": "#0a5f2005c808394a",
            "the dataset 'train'": "#36772d508e4dd00d",
        },
        "code": {"get_model": "a2bf9971e9640ac5", "train_step": "05aaa5e8fee293e4"},
        "fingerprint": "76bc10b2ac8eb55d",
    },
}


def load(source):
    config = Config()
    config.load_file(io.StringIO(COMMON + source))
    return resolve_dialect(config)


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
def test_a_config_is_described_as_its_checkpoints_stored_it(stored):
    config = load(stored["source"])
    data = read_options(config, DataOptions)
    settings = describe_settings(config, OPTIONS, {"train": data.train})
    assert {name: settings.values[name] for name in stored["values"]} == stored["values"]
    assert build_training_loader(data).fingerprint(1) == stored["fingerprint"]
    if settings.python == "3.11":  # Bytecode differs between versions of Python.
        assert settings.code == stored["code"]


def describe(source):
    config = load(source)
    return describe_settings(config, OPTIONS, {"train": config.typed_value("train")})


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
def test_ritornos_own_code_and_private_names_are_not_described(stored, monkeypatch):
    before = describe(stored["source"])
    monkeypatch.setattr(schedules, "_make_schedule", lambda *_: lambda renamed: 7)
    monkeypatch.setattr(steps, "adapt_callback", lambda function, *_: lambda renamed: function)
    for function in translation._one_group, batches._start_at_random:
        monkeypatch.setattr(function, "__name__", "_renamed")
    monkeypatch.setattr(batches.without_last_batch, "__name__", "renamed")
    assert describe(stored["source"]) == before


POSTPROCESSED = """
from returnn.datasets.postprocessing import LaplaceOrdering, Sequential
train = {"class": "PostprocessingDataset", "dataset": train, "map_seq_stream": Sequential(LaplaceOrdering(10))}
"""


@pytest.mark.parametrize(
    ("source", "old", "new", "changes"),
    [
        (RETURNN, "end=5", "end=6", ["dynamic_learning_rate"]),
        (RETURNN, "end=5", "end=5, unit='steps'", ["dynamic_learning_rate"]),
        (RETURNN, "end=5", "end=5.0, unit='epochs'", []),
        (RETURNN, "warmup_cosine", "warmup_linear", ["dynamic_learning_rate"]),
        (RETURNN + POSTPROCESSED, "(10)", "(20)", ["the dataset 'train'"]),
        (MINI, "return 2", "return 3", ["the code of train_step"]),
        (MINI.replace("run_ctx):", "run_ctx, **kwargs):"), "return 2", "return 3", ["the code of train_step"]),
    ],
)
def test_the_users_values_and_code_count_within_ritornos_functions(source, old, new, changes):
    assert describe(source.replace(old, new)).changes_since(describe(source)) == changes


WORDS = """
train = {"class": "ManifestDataset", "path": "corpus", "where": {"split": "dev"}, "data": ["speech"]}
"""


def test_files_named_like_a_datasets_words_count_only_under_a_key_for_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus").write_text("one")
    before = describe(WORDS)
    Path("data").mkdir()
    Path("speech").mkdir()
    Path("dev").write_text("unrelated")
    assert describe(WORDS).changes_since(before) == []
    Path("corpus").write_text("two")
    assert describe(WORDS).changes_since(before) == ["the dataset 'train'"]
