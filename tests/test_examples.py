"""Smoke tests of the recipes: each runs by the commands of its README, from a tiny raw corpus to a score.

The smoke tests pass at any error rate. Only the test of the demo checks that a model learns.
"""

import json
import random
import re
import runpy
import shlex
import shutil
import string
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import ritorno
from ritorno.config.config import Config, global_config_ctx
from tests.support.bundles import find_in_bytes

ROOT = Path(__file__).resolve().parents[1]
SHORT = "++num_epochs 2"


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_noise(path, rate):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, rate // 2), rate)


def write_an4():
    write_lines("an4/etc/an4_train.transcription", ["<s> YES </s> (an1-fash-b)", "<s> A B </s> (an2-fclc-b)"])
    write_lines("an4/etc/an4_test.transcription", ["YES MAYBE NO (cen3-mjwl-b)"])
    for name in "an4_clstk/fash/an1-fash-b", "an4_clstk/fclc/an2-fclc-b", "an4test_clstk/mjwl/cen3-mjwl-b":
        write_noise(f"an4/wav/{name}.wav", 16_000)


def write_cmudict():
    write_lines("train.txt", ["CAT  K AE T", "TACK  T AE K", "ACT  AE K T"])
    write_lines("dev.txt", ["AT  AE T"])
    write_lines("test.txt", ["TACT  T AE K T", "TACT  T AE K", "TAT'S  T AE T"])


def write_digits():
    for name in "0_theo_0", "7_theo_4", "1_theo_5", "2_theo_8", "3_theo_49":
        write_noise(f"free-spoken-digit-dataset/recordings/{name}.wav", 8000)


def write_shakespeare():
    write_lines("char-rnn/data/tinyshakespeare/input.txt", ["ROMEO:", "Ay me, sad hours seem long."] * 30)


def write_tanaka():
    for split in "train", "dev", "test":
        write_lines(f"small_parallel_enja/{split}.ja", ["彼 は 走 る 。", "私 は 本 を 読 む 。"])
        write_lines(f"small_parallel_enja/{split}.en", ["he runs .", "i read a book ."])


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    """Return a function that runs a `python` or `ritorno` command as in a clone, and returns what `ritorno` printed."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "ritorno":
            return cli(*arguments)
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(arguments[0], run_name="__main__")
        return ""

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "write_corpus", "result"),
    [
        ("an4", write_an4, r"WER .* of 3 words"),
        ("cmudict", write_cmudict, r"SER .* of 2 "),
        ("digits", write_digits, r"WER .* of 2 words"),
        ("shakespeare", write_shakespeare, r"test: ce \d"),
        ("tanaka", write_tanaka, r"BLEU \d"),
    ],
)
def test_smoke_run_of_the_commands_in_a_readme(run, recipe, write_corpus, result):
    write_corpus()
    readme = (ROOT / "examples" / recipe / "README.md").read_text()
    lines = re.findall(r"^(?:python|ritorno) .*", readme, re.MULTILINE)
    output = "".join(run(re.sub(r"config\.py", rf"\g<0> {SHORT}", line)) for line in lines)
    assert re.search(result, output)
    assert not re.findall(r"Warning: (?!\d+ of \d+ hypotheses (?:were cut off|are empty)).*", output)

    # `ritorno bundle` itself compares the bundle's results with the config's.
    assert "needs --trust-code" in run(f"ritorno bundle examples/{recipe}/config.py --output bundle --skip-scoring")
    shutil.rmtree("runs")
    model = ritorno.load("bundle", trust_code=True)
    sample = {"cmudict": "CAT", "shakespeare": "ROMEO:", "tanaka": "彼 は"}.get(recipe, np.zeros(8000))
    assert isinstance(model.predict([sample])[0].text, str)
    assert not find_in_bytes("bundle", Path.cwd(), ROOT, "runs/", "sad hours", "read a book", "TACK")


def test_the_dev_set_of_cmudict_has_no_word_of_the_training_set(run):
    write_cmudict()
    write_lines("dev.txt", ["AT  AE T", "CAT  K AA T"])
    run("python examples/cmudict/prepare.py train.txt dev.txt test.txt runs")
    assert Path("runs/dev.words").read_text() == "AT\n"
    assert json.loads(Path("runs/dev.references").read_text()) == {"AT": ["AE T"]}


def test_shakespeares_people_are_renamed_in_headings_and_in_speeches_alike(run):
    scene = "ROMEO:\nAy me, sad hours seem long.\n\nNURSE:\nGood Romeo, hence.\n"
    write_lines("runs/shakespeare/train.txt", [string.ascii_letters, scene])
    write_lines("runs/shakespeare/dev.txt", [scene])
    with global_config_ctx(Config()):
        recipe = runpy.run_path("examples/shakespeare/config.py")
    vocab, names = recipe["vocab"], set()
    for seed in range(20):
        seq = {"data": SimpleNamespace(raw_tensor=np.array(vocab.get_seq(scene)))}
        labels = recipe["rename_speakers"](seq, rng=np.random.RandomState(seed))["data"].raw_tensor
        text = "".join(vocab.labels[label] for label in labels)
        name, other = re.findall(r"[A-Z]{5}", text)
        assert text == f"{name}:\nAy me, sad hours seem long.\n\n{other}:\nGood {name.title()}, hence.\n"
        names.add(name)
    assert names > {"ROMEO"}


@pytest.mark.slow
def test_smoke_run_of_the_streaming_recipe(run):
    write_an4()
    lines = re.findall(r"^(?:python|ritorno) .*", (ROOT / "examples/an4_streaming/README.md").read_text(), re.MULTILINE)
    output = "".join(run(line.replace("config.py", f"config.py {SHORT}")) for line in lines)
    assert len(re.findall(r"WER .* of 3 words", output)) == 2
    assert "--trust-code" not in run("ritorno bundle examples/an4_streaming/config.py --output bundle --skip-scoring")


@pytest.mark.slow
def test_smoke_run_of_the_whisper_recipe(run, tiny_models):
    write_an4()
    lines = re.findall(r"^(?:python|ritorno) .*", (ROOT / "examples/an4_whisper/README.md").read_text(), re.MULTILINE)
    options = f"{SHORT} ++source {tiny_models('whisper')}"
    output = "".join(run(line.replace("config.py", f"config.py {options}")) for line in lines)
    assert len(re.findall(r"WER .* of 3 words", output)) == 2


@pytest.mark.slow
def test_the_demo_learns_a_part_of_the_dictionary(run):
    script = runpy.run_path(ROOT / "examples/cmudict/prepare.py")
    splits = script["split_installed_dictionary"]()
    words = [{word for word, _ in pairs} for pairs in splits.values()]
    assert sum(map(len, words)) == len(set.union(*words))
    assert {("TOMATO", "T AH M AA T OW"), ("TOMATO", "T AH M EY T OW")} <= set().union(*splits.values())
    part = {split: random.Random(0).sample(pairs, len(pairs) // 30) for split, pairs in splits.items()}
    script["prepare"](part, Path("runs/demo"))

    makefile = (ROOT / "Makefile").read_text()
    demo = re.search(r"^DEMO := (.*)", makefile, re.MULTILINE)[1]
    for line in re.findall(r"\$\(BIN\)/(ritorno .*)", makefile):
        run(line.replace("$(DEMO)", f"{demo} ++max_seqs 50"))
    assert 0 < json.loads(run("ritorno score runs/demo/test.references runs/demo/test.txt --json"))["score"] < 70
