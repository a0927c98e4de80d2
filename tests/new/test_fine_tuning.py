"""`ritorno new --from`: each family's project is written, searched before any training, and trained."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

from ritorno import pretrained
from ritorno.system.errors import DataError

pytestmark = pytest.mark.slow

TRANSCRIPTS = ["Three trees.", "A letter", "Hello, you!", "No", "All good", "Yes"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_speech(transcripts=TRANSCRIPTS, seconds=None, name="list.csv"):
    rows = ["file;text"]
    for index, text in enumerate(transcripts):
        size = int(8000 * (seconds[index] if seconds else 0.6 + index / 10))
        soundfile.write(f"{name}{index}.wav", np.random.default_rng(index).uniform(-0.5, 0.5, size), 8000)
        rows.append(f"{name}{index}.wav;{text}")
    Path(name).write_text("\n".join(rows), encoding="utf-8")
    return [name]


def write_text(*names):
    for name in names:
        Path(name).write_text("".join(f"{name} {word}.\n" for word in ("one", "two", "three", "four", "five", "six")))
    return names


def get_losses(output, name):
    return [float(value) for value in re.findall(rf"train: {name} ([\d.]+)", output)]


@pytest.mark.parametrize(
    ("kind", "family", "flags", "loss", "result"),
    [
        ("speech", "whisper", [], "ce", "WER"),
        ("speech", "whisper", ["--lora", "--language", "german"], "ce", "WER"),
        ("speech", "wav2vec2", [], "ctc", "WER"),
        ("translation", "t5", ["--prefix", "say: "], "ce", "BLEU"),
        ("translation", "nllb", ["--language", "deu_Latn,eng_Latn"], "ce", "BLEU"),
        ("lm", "gpt2", ["--lora"], "ce", "Searched 1 "),
    ],
)
def test_a_project_is_searched_and_trained(cli, tiny_models, kind, family, flags, loss, result):
    files = write_speech() if kind == "speech" else write_text(*["source", "target"][kind == "lm" :])
    cli("new", kind, "new", *files, "--from", tiny_models(family), *flags)
    assert re.search(f"without any fine-tuning.*{result}", cli("search", "new/config.py"), re.DOTALL)
    losses = get_losses(cli("train", "new/config.py", "++num_epochs", "4", "++learning_rate", "0.02"), loss)
    assert losses[-1] < losses[0]
    assert re.search(rf"Loaded .*run/model\.00.*{result}", cli("search", "new/config.py"), re.DOTALL)


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_a_speech_project_passes_the_check_under_autocast(cli, tiny_models, family):
    cli("new", "speech", "new", *write_speech(), "--from", tiny_models(family))
    cli("check", "new/config.py", "++torch_amp", "bfloat16")


def test_transcripts_that_a_ctc_model_cannot_spell_get_a_new_output_layer(cli, tiny_models):
    files = write_speech(["Grün", "Schön", "Drei", "Bär"])
    assert re.search(
        "cannot spell 'ÄÖÜ'.*new output layer", cli("new", "speech", "new", *files, "--from", tiny_models("wav2vec2"))
    )
    assert "no checkpoint" in cli("search", "new/config.py", code=1)
    assert "WER" in cli("train", "new/config.py", "++num_epochs", "2")


def test_recordings_beyond_whispers_window_are_left_out(cli, tiny_models):
    train = write_speech(["a", "b", "c"], seconds=[1, 3, 1.5])
    dev = write_speech(["one two", "three"], seconds=[1, 2.5], name="dev.csv")
    output = cli("new", "speech", "new", *train, "--dev", *dev, "--from", tiny_models("whisper"))
    assert "2 of the recordings are left out" in output
    assert re.search("WER .* of 2 words|dev.*wer", cli("train", "new/config.py", "++num_epochs", "2"))


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_long_recordings_and_rows_without_a_transcript_are_not_trained_on(cli, tiny_models, family):
    train, dev = write_speech(["a", "", "c"], seconds=[1, 1, 61]), write_speech(["one"], name="dev.csv")
    output = cli("new", "speech", "new", *train, "--dev", *dev, "--from", tiny_models(family))
    assert "1 rows without a transcript are left out. 1 of the recordings are left out" in output
    assert "'train', epoch 1: used 1 of 3 sequences" in cli("train", "new/config.py", "++num_epochs", "2")


def test_transcripts_beyond_the_decoders_positions_are_left_out(cli, tiny_models):
    """The tiny Whisper has 64 positions, and a token for each byte and for the leading space."""
    train = write_speech(["a" * 59, "b" * 60, "c"])
    dev = write_speech(["one two", "d" * 60], name="dev.csv")
    output = cli("new", "speech", "new", *train, "--dev", *dev, "--from", tiny_models("whisper"))
    assert re.search("2 of the recordings are left out.* 60 tokens", output)
    assert get_losses(cli("train", "new/config.py", "++num_epochs", "2"), "ce")


def test_characters_that_a_text_model_cannot_spell_are_reported(cli, tiny_models):
    files = write_text("source", "größer")
    assert "'ßö'" in cli("new", "translation", "new", *files, "--from", tiny_models("t5"))


def test_search_step_may_return_the_output_of_generate(cli, tiny_models):
    cli("new", "translation", "new", *write_text("source", "target"), "--from", tiny_models("t5"))
    config = Path("new/config.py")
    steps = {
        "ours": "model.search(extern_data, max_length=6)",
        "tensor": "model.module.generate(extern_data['data'].raw_tensor, max_new_tokens=6)",
        "dict": "model.module.generate(extern_data['data'].raw_tensor, max_new_tokens=6, return_dict_in_generate=True)",
    }
    for name, call in steps.items():
        config.write_text(f"{config.read_text()}\ndef search_step(*, model, extern_data):\n    return {call}\n")
        cli("search", config, "--output", name)
    assert Path("ours").read_text().strip()
    assert Path("ours").read_text() == Path("tensor").read_text() == Path("dict").read_text()


@pytest.mark.parametrize(
    ("arguments", "family", "match"),
    [
        (["lm", "new", "source", "--lora"], None, "--lora.*--from"),
        (["lm", "new", "source", "--language", "en"], "gpt2", "--language.*speech"),
        (["lm", "new", "source", "--prefix", "a"], "gpt2", "--prefix.*translation"),
        (["translation", "new", "source", "source"], "nllb", "tgt_lang is None.*--language"),
        (["translation", "new", "source", "source", "--language", "de,eng_Latn"], "nllb", "src_lang is 'de'"),
        (["translation", "new", "source", "source", "--language", "de,en"], "t5", "--language"),
        (["lm", "new", "source"], "whisper", "whisper.*ritorno new speech"),
        (["lm", "new", "source"], "bart", "bart.*ritorno new translation"),
        (["speech", "new", "list.csv", "--language", "en"], "wav2vec2", "--language.*Whisper"),
        (["speech", "new", "list.csv", "--language", "klingon"], "whisper", "klingon"),
    ],
)
def test_wrong_arguments_write_nothing(cli, tiny_models, arguments, family, match):
    write_speech(), write_text("source")
    assert re.search(match, cli("new", *arguments, *(["--from", tiny_models(family)] if family else []), code=1))
    assert not Path("new").exists()


@pytest.mark.download
def test_the_real_whisper_tiny_transcribes_before_any_training(cli):
    try:
        model = pretrained.SpeechSeq2Seq("openai/whisper-tiny")
    except DataError as error:
        pytest.skip(str(error))
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    for name, text in ("train", "Good morning."), ("dev", "Hello, how are you today?"):
        subprocess.run(["espeak-ng", "-v", "en-us", "-w", f"{name}.wav", text], check=True)
        Path(f"{name}.csv").write_text(f"file;text\n{name}.wav;{text}\n")
    cli("new", "speech", "new", "train.csv", "--dev", "dev.csv", "--from", "openai/whisper-tiny", "--language", "en")
    assert f'revision="{model.repository.revision}"' in Path("new/config.py").read_text()
    cli("search", "new/config.py", "--output", "found.txt", "++search_output_file_format", "txt")
    assert Path("found.txt").read_text() == "hello how are you today\n"


def test_a_bundle_keeps_the_languages_of_a_multilingual_model(cli, tiny_models):
    files = write_text("source", "target")
    cli("new", "translation", "new", *files, "--from", tiny_models("nllb"), "--language", "deu_Latn,fra_Latn")
    cli("bundle", "new/config.py", "--output", "bundle", "--skip-scoring")  # It compares its results with the config's.
    settings = json.loads(next(Path("bundle").rglob("tokenizer_config.json")).read_text())
    assert (settings["src_lang"], settings["tgt_lang"]) == ("deu_Latn", "fra_Latn")
