"""`ritorno new` accepts users' own files, and its configs pass the check, train and decode."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import ritorno
from ritorno.config.config import Config, global_config_ctx
from ritorno.config.datasets.registry import build_dataset
from ritorno.data.audio.extract import ExtractAudioFeatures
from ritorno.data.audio.streaming import find_streaming_obstacles
from ritorno.new.sizes import SPEECH_SIZES
from ritorno.new.subwords import load_subwords
from tests.support.bundles import find_in_bytes

WORDS = ["Yes.", "No!", "Maybe, so", 'Say "$é"']


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def write_recordings(folder, count=8):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        samples = np.random.default_rng(number).uniform(-0.5, 0.5, 3000 + 300 * number)
        soundfile.write(f"{folder}/take {number}.wav", samples, 8000)


def write_table(name, header, row, count=8):
    texts = ('"{}"'.format(WORDS[number % 4].replace('"', '""')) for number in range(count))
    rows = [
        row.format(number=n, text=text, split=["train", "train", "valid", "test"][n % 4])
        for n, text in enumerate(texts)
    ]
    Path(name).write_text("\r\n".join([header, *rows]), encoding="utf-8-sig")


def tags(config="new/config.py"):
    """Return the numbers of the recordings in the training set and in the dev set."""
    names = read_config(config)
    pieces = (build_dataset(names[name], name=name).open(1).iter_blocks() for name in ("train", "dev"))
    return [sorted(int(re.findall(r"\d", tag)[-1]) for piece in each for tag in piece.tags) for each in pieces]


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("File name;Transcript", "it's here/deep/take {number}.wav;{text}", []),
        ("File name;Transcript", "take {number}.wav;{text}", []),
        ("ID,Sentence", "take {number},{text}", []),
        ("Clip,Said", "take {number}.wav,{text}", ["--column", "file=Clip", "--column", "text=Said"]),
        ("Speaker,Recording,Text", "theo,take {number}.wav,{text}", []),
        ("Clip,Speaker,Text", "take {number},theo,{text}", []),
        ("Abschrift;Datei", "{text};take {number}.wav", []),
        ("Aufnahmen im Mai;\r\n\r\nAbschrift;Datei", '{text};"take {number}.wav"', []),
        ("file,text", "deep/take {number}.wav,{text}", ["--audio", "it's here"]),
    ],
)
def test_recordings_are_found_and_a_dev_set_is_held_out(cli, monkeypatch, header, row, flags):
    write_recordings("it's here/deep")
    write_table("list.csv", header, row)
    assert "7 recordings (0 min) to train on, 1 held out" in cli("new", "speech", "new", "list.csv", *flags)
    monkeypatch.chdir("it's here")
    train, dev = tags("../new/config.py")
    assert (len(dev), sorted(train + dev)) == (1, list(range(8)))


@pytest.mark.parametrize(
    ("sizes", "dev_sizes"),
    [
        ([2] * 40, [4, 6]),
        ([10] * 6, [10]),
        ([70, 1, 1, 1, 1, 1, 1, 1, 1], [4, 5]),
        ([70, 14, 1], [15]),
        ([50, 4], [4]),
        ([40], None),
        ([20, 20], None),
        ([79, 1], None),
    ],
)
def test_the_dev_set_consists_of_whole_speakers_where_their_sizes_allow_it(cli, sizes, dev_sizes):
    soundfile.write("all.wav", np.zeros(8000 * 9), 8000)
    speakers = [speaker for speaker, size in enumerate(sizes) for _ in range(size)]
    rows = [f"{speaker}/{row},all.wav,{row / 10},0.1,{speaker},yes" for row, speaker in enumerate(speakers)]
    Path("list.csv").write_text("\n".join(["id,file,start,duration,Who,text", *rows]))
    output = cli("new", "speech", "new", "list.csv", "--column", "speaker=Who")
    dev = [int(tag.split("/")[0]) for tag in Path("new/dev.ids").read_text().split()]
    if dev_sizes:
        assert len(dev) in dev_sizes
        assert all(dev.count(speaker) == sizes[speaker] for speaker in dev)
    else:
        assert len(dev) == len(speakers) // 20
    assert ("shares speakers" in output) == (dev_sizes is None)


def test_accents_are_one_character_however_they_are_stored(cli):
    write_recordings("audio", count=2)
    Path("audio/take 0.wav").rename("audio/cafe\u0301 0.wav")
    Path("list.csv").write_text("file,text\ncaf\u00e9 0.wav,\u00e9\ntake 1.wav,E\u0301", encoding="utf-8")
    assert "1 held out. The vocabulary has 1 characters" in cli("new", "speech", "new", "list.csv")
    assert sorted(tags()) == [[0], [1]]


def test_the_users_own_dev_set_is_used(cli):
    write_recordings(".")
    write_table("list.csv", "file,text,split", "take {number}.wav,{text},{split}")
    cli("new", "speech", "new", "list.csv")
    assert tags() == [[0, 1, 4, 5], [2, 6]]
    write_table("dev.csv", "file,text", "take {number}.wav,{text}", count=2)
    cli("new", "speech", "other", "list.csv", "--dev", "dev.csv")
    assert tags("other/config.py") == [[4, 5], [0, 1]]


@pytest.mark.parametrize(
    ("column", "splits"),
    [
        ("split", ["training", "training", "dev", "test"]),
        ("Split", ["Train-100", "TRAIN-360", "Development", ""]),
        ("Set", ["train", "train", "validation", "eval"]),
    ],
)
def test_only_training_rows_are_trained_on(cli, column, splits):
    write_recordings(".", count=4)
    rows = [f"take {number}.wav,yes,{split}" for number, split in enumerate(splits)]
    Path("list.csv").write_text("\n".join([f"file,text,{column}", *rows]))
    assert f"1 rows with {splits[3:]} as {column!r} are left out" in cli("new", "speech", "new", "list.csv")
    assert tags() == [[0, 1], [2]]


@pytest.mark.parametrize("row", ["audio/take {number}.wav,=1+1", "take {number},=1+1"])
def test_added_rows_are_trained_on_and_no_transcript_is_copied(cli, row):
    write_recordings("audio")
    write_table("list.csv", "file,text", row, count=5)
    cli("new", "speech", "new", "list.csv")
    dev = tags()[1]
    write_table("list.csv", "file,text", row)
    assert tags() == [sorted({*range(8)} - {*dev}), dev]
    assert not any("=1+1" in file.read_text() for file in Path("new").iterdir())


def test_a_recording_with_two_ids_is_in_one_set(cli):
    write_recordings(".", count=2)
    Path("list.csv").write_text("id,file,text\n" + "".join(f"{n}-{n % 2},take {n % 2}.wav,yes\n" for n in range(4)))
    cli("new", "speech", "new", "list.csv")
    assert sorted(tags()) == [[0, 0], [1, 1]]


@pytest.mark.parametrize("path", ["../audio/take 0.wav", "../linked/take 0.wav", "link 0.wav"])
def test_a_dev_recording_is_not_trained_on_under_another_path(cli, path):
    write_recordings("audio", count=3)
    write_table("list.csv", "file,text", "audio/take {number}.wav,{text}", count=3)
    Path("dev").mkdir()
    Path("linked").symlink_to("audio")
    Path("dev/link 0.wav").symlink_to("../audio/take 0.wav")
    Path("dev/list.csv").write_text(f"file,text\n{path},yes\n")
    cli("new", "speech", "new", "list.csv", "--dev", "dev/list.csv")
    assert tags() == [[1, 2], [0]]


def test_a_dev_table_may_have_other_columns(cli):
    write_recordings(".", count=3)
    write_table("list.csv", "Clip,Said", "take {number}.wav,{text}", count=3)
    write_table("dev.csv", "Text,Recording", "{text},take {number}.wav", count=1)
    cli("new", "speech", "new", "list.csv", "--dev", "dev.csv")
    assert tags() == [[1, 2], [0]]


@pytest.mark.parametrize(
    ("speakers", "summary"),
    [
        (["Theo"] * 3 + ["theo"], "1 held out. The dev set shares speakers"),
        (["u0", "u1", "u2", "u3"], "1 held out. The vocabulary"),  # Kaldi's way to say that they are unknown
    ],
)
def test_speakers_that_only_seem_to_differ_are_not_called_new(cli, speakers, summary):
    soundfile.write("all.wav", np.zeros(8000 * 4), 8000)
    rows = [f"u{row},all.wav,{row},1,{speaker},yes" for row, speaker in enumerate(speakers)]
    Path("list.csv").write_text("\n".join(["id,file,start,duration,speaker,text", *rows]))
    assert summary in cli("new", "speech", "new", "list.csv")


@pytest.mark.parametrize("arguments", ["lm new text", "translation new text text", "lm new text --dev dev"])
def test_no_line_of_the_dev_set_is_trained_on(cli, arguments):
    Path("text").write_text("".join(f"line{' ' * (1 + number % 3)}{number % 20}\n" for number in range(100)))
    Path("dev").write_text("line 7")
    assert "95 lines to train on, 1 " in cli("new", *arguments.split())
    train, dev = (
        {word for file in Path("new").glob(f"{name}.*") for word in file.read_text().split()}
        for name in ("train", "dev")
    )
    assert train & dev == {"line"}


def test_a_speech_config_passes_the_check_despite_a_lost_file_and_leaves_no_cache(cli, tmp_path, monkeypatch):
    write_recordings(".", count=7)
    write_table("list.csv", "file,text", "take {number}.wav,{text}")
    assert "the audio of 1 rows is missing or damaged, such as 'take 7.wav'" in cli("new", "speech", "new", "list.csv")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "unused"))
    output = cli("check", "new/config.py")
    assert output.endswith("\n0 problems, 1 warning.\n")
    assert "take 7.wav: No such file" in output
    assert not re.search("train .* unknown", output)
    assert not Path("unused").exists()


def read_config(path="new/config.py"):
    with global_config_ctx(Config()):
        return runpy.run_path(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "loss"),
    [
        ("--streaming", "ctc"),
        ("--streaming --model transducer --size medium", "transducer"),
        ("--model attention", "attention"),
    ],
)
def test_each_kind_of_speech_model_trains_and_is_bundled(cli, monkeypatch, flags, loss):
    medium = SPEECH_SIZES["medium"]
    monkeypatch.setitem(SPEECH_SIZES, "medium", replace(medium, model={**medium.model, "width": 16, "num_layers": 2}))
    write_recordings(".")
    write_table("list.csv", "file,text", "take {number}.wav,yes")
    cli("new", "speech", "new", "list.csv", *flags.split())
    output = cli("train", "new/config.py", "++num_epochs", 2)
    assert re.search(f"train: .*{loss} .*dev: WER", output, re.DOTALL)
    assert not re.findall(r"Warning: (?!\d+ of \d+ hypotheses).*", output)
    assert not re.search(
        "trust-code|Warning: .*augment", cli("bundle", "new/config.py", "--output", "b", "--skip-scoring")
    )
    assert not find_in_bytes("b", "augment", "gain")


def test_a_streaming_config_has_causal_features_that_are_normalised_for_its_corpus(cli):
    for number in range(4):
        soundfile.write(f"take {number}.wav", np.random.default_rng(number).uniform(-0.01, 0.01, 4000), 8000)
    write_table("list.csv", "file,text", "take {number}.wav,yes", count=4)
    cli("new", "speech", "new", "list.csv", "--streaming")
    names = read_config()
    assert not find_streaming_obstacles(ExtractAudioFeatures(**names["audio"]))
    assert names["search_step"].options["max_latency_frames"] == 64
    features = build_dataset(names["dev"], name="dev").source.read(np.arange(1), np.arange(1)).columns["data"].values
    assert (features.mean(), features.std()) == pytest.approx((0, 1), abs=0.2)


def test_speech_has_subwords_that_are_frequent_or_else_characters(cli):
    write_recordings(".", count=40)
    texts = ["please enter seventeen hundred and thirty"] * 39 + ["jukka quokka"]
    Path("list.csv").write_text("file,text\n" + "".join(f"take {n}.wav,{text}\n" for n, text in enumerate(texts)))
    assert "subwords" in cli("new", "speech", "new", "list.csv")
    labels = read_config()["vocab"].labels
    assert "▁please" in labels
    assert not [label for label in labels if "kk" in label]
    assert "characters" in cli("new", "speech", "other", "list.csv", "--characters")


@pytest.mark.parametrize(("augment", "stride"), [({}, 4), ({"speed": (0.9, 1.1)}, 3), ({"speed": (1, 1.5)}, 2)])
def test_the_stride_leaves_ctc_enough_frames_at_the_highest_speed(cli, monkeypatch, augment, stride):
    monkeypatch.setitem(SPEECH_SIZES, "small", replace(SPEECH_SIZES["small"], augment=augment))
    for number in range(2):
        soundfile.write(f"take {number}.wav", np.zeros(3280), 8000)  # 41 frames
    write_table("list.csv", "file,text", "take {number}.wav,abcdefghij", count=2)
    cli("new", "speech", "new", "list.csv")
    assert f"stride={stride}\n" in Path("new/config.py").read_text()


def test_a_transcript_that_fits_no_stride_is_reported_and_does_not_lower_it(cli):
    write_recordings(".", count=4)
    Path("list.csv").write_text(f"file,text\ntake 0.wav,{'abc' * 9}\ntake 1.wav,a\ntake 2.wav,b\n")
    Path("dev.csv").write_text("file,text\ntake 3.wav,c\n")
    output = cli("new", "speech", "new", "list.csv", "--dev", "dev.csv")
    assert "1 transcripts, such as that of 'take 0.wav', are too long" in output
    assert "stride=4\n" in Path("new/config.py").read_text()


@pytest.mark.slow
def test_clips_that_specaugment_masks_wholly_do_not_stop_the_training(cli):
    """If all biases started at 0, such a clip would stay 0 in every layer norm, whose gradients would overflow."""
    for number in range(5):
        soundfile.write(f"take {number}.wav", np.random.default_rng(number).uniform(-0.5, 0.5, 240), 8000)
    write_table("list.csv", "file,text", "take {number}.wav,7", count=5)
    cli("new", "speech", "new", "list.csv")
    assert "Epoch 3 dev" in cli("train", "new/config.py", "++num_epochs", 3)


@pytest.mark.slow
def test_long_recordings_and_rows_without_a_transcript_are_not_trained_on(cli):
    write_recordings(".")
    soundfile.write("interview.wav", np.zeros(8000 * 150), 8000)
    texts = ["yes", "", "", "...", "yes", "", "yes", ""]
    rows = [f"take {number}.wav,{text}" for number, text in enumerate(texts)]
    Path("list.csv").write_text("\n".join(["file,text", "interview.wav,yes", *rows]))
    output = cli("new", "speech", "new", "list.csv")
    assert re.search("5 rows without a transcript are left out.* 1 of the recordings are left out.* 120 s", output)
    output = cli("train", "new/config.py", "++num_epochs", 2)
    assert "'train', epoch 1: used 2 of 8 sequences" in output
    assert re.search("dev: WER .* of 1 words", output)


@pytest.mark.parametrize(
    ("text", "metrics"),
    [
        ("はい、そうです。", ["cer", "chrf"]),
        ("ขอบคุณครับ ไม่เป็นไร", ["cer", "chrf"]),
        ("はい そう です", ["wer", "bleu"]),
        ("yes", ["wer", "bleu"]),
    ],
)
def test_text_without_spaces_is_scored_by_its_characters(cli, text, metrics):
    write_recordings(".", count=2)
    Path("list.csv").write_text(f"file;text\ntake 0.wav;{text[:12]}\ntake 1.wav;{text[:12]}\n", encoding="utf-8")
    Path("source").write_text("one\ntwo\n")
    Path("target").write_text(f"{text}\n{text}\n", encoding="utf-8")
    cli("new", "speech", "asr", "list.csv")
    cli("new", "translation", "mt", "source", "target")
    assert [read_config(f"{name}/config.py")["search_metric"] for name in ("asr", "mt")] == metrics


@pytest.mark.slow
def test_a_text_that_a_higher_speed_makes_unalignable_is_reported(cli):
    for number in range(3):
        soundfile.write(f"take {number}.wav", np.zeros(3280), 8000)
    Path("list.csv").write_text("file,text\ntake 0.wav,abcdefghij\ntake 1.wav,ab\n")
    Path("dev.csv").write_text("file,text\ntake 2.wav,abcdefghij\n")
    cli("new", "speech", "new", "list.csv", "--dev", "dev.csv")
    config = Path("new/config.py")
    config.write_text(config.read_text() + 'train["augment"] = {"speed_factors": [2]}\n')
    output = cli("train", config, "++num_epochs", 2)
    assert re.search("Epoch 1 train: 1 of 2 targets are too long.*'take 0.wav'", output)
    assert not re.search("dev: .* too long", output)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["medium", "large"])
@pytest.mark.parametrize(
    "arguments",
    ["lm text", "translation text text", *(f"speech list.csv --model {kind}" for kind in ("transducer", "attention"))],
)
def test_the_sizes_for_a_gpu_build_their_models(cli, arguments, size):
    write_recordings(".", count=2)
    write_table("list.csv", "file,text", "take {number}.wav,{text}", count=2)
    Path("text").write_text("to be\nor not\n")
    kind, *rest = arguments.split()
    units = "characters" if kind == "speech" else "subwords"  # Two transcripts have no frequent subwords.
    assert units in cli("new", kind, "new", *rest, "--size", size)
    names = read_config()
    with torch.device("meta"):
        model = names["get_model"]()
    assert names["torch_amp"] == "bfloat16"
    assert model.settings["width"] >= 256
    assert model.settings["width"] == 64 * model.settings["num_heads"]


def test_a_translation_config_trains_and_decodes(cli):
    pairs = [("eins zwei", "one two"), ("zwei eins", "two one"), ("drei", "three"), ("", "lost"), ("", "")] * 12
    for name, side in zip(["de", "en"], zip(*pairs, strict=True), strict=True):
        Path(name).write_text("\r\n".join([*side, "x"]), encoding="utf-16")
    output = cli("new", "translation", "new", "de", "en")
    assert re.search(r"36 lines to train on, 1 held out.* 12 pairs with a blank side", output)
    job = ritorno.Job("new/config.py", num_epochs=1, max_seqs=20, search_metric="wer")
    assert not job.check().warnings
    job.train()
    Path("mine").write_text("drei\n")
    assert list(job.search("mine").hypotheses) == ["line-0"]
    assert job.search().score.as_dict()["utterances"] == 1


def test_a_language_model_passes_the_check_and_has_prompts(cli):
    Path("text").write_text("to be or not to be\nthat is the question\n" * 3)
    Path("dev").write_text("that is not\n")
    cli("new", "lm", "new", "text", "--dev", "dev")
    assert cli("check", "new/config.py", "++max_length", 3).endswith("\n0 problems.\n")
    assert Path("new/prompts.txt").read_text() == "that is\n"


def test_a_prompt_without_spaces_is_the_start_of_its_line(cli):
    Path("text").write_text("彼はつらい人生を送った。\n", encoding="utf-8")
    Path("dev").write_text("自分の事をしろ。\n", encoding="utf-8")
    cli("new", "lm", "new", "text", "--dev", "dev")
    assert Path("new/prompts.txt").read_text("utf-8") == "自分の事\n"


@pytest.mark.parametrize("line", ["the <unk> sat", "<s> a </s>", "a\tb\rc", "x\u2585y", "ŋ"])
def test_the_subwords_spell_every_line(cli, monkeypatch, line):
    monkeypatch.setattr("ritorno.new.subwords._MAX_SENTENCES", 2 if line == "ŋ" else 100)
    Path("text").write_text("".join(f"{each}\n" for each in [line, *range(30)]), encoding="utf-8")
    Path("dev").write_text("1 2\n")
    cli("new", "lm", "new", "text", "--dev", "dev")
    pieces = load_subwords(Path("new/text.subwords").read_bytes())
    assert pieces.decode(pieces.encode(line)) == line


def test_a_very_long_line_is_left_out(cli):
    Path("source").write_text("".join(f"{number:0100}\n" for number in range(200)) + "a" * 10_001)
    Path("target").write_text("b\n" * 201)
    output = cli("new", "translation", "new", "source", "target")
    assert "190 lines to train on, 10 held out. 1 lines of over 10,000 characters are left out." in output


@pytest.mark.parametrize("target", ["x\ny\n\n", "x\ny\n\n\n\n"])
def test_the_last_pair_may_have_a_blank_side(cli, target):
    Path("source").write_text("a\nb\nc\n")
    Path("target").write_text(target)
    assert "1 held out. 1 pairs with a blank side" in cli("new", "translation", "new", "source", "target")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("translation new two", "ritorno new translation DIR SOURCE TARGET"),
        ("translation new two one", "two has 2 and one has 1 lines"),
        ("lm new one", "one has 1 of the 2 or more"),
        ("lm new two --dev two", "All of two is in the dev set too"),
        ("speech new folds.csv", r"'split' has \['0', '1'\]"),
        ("lm new blank", "blank: there is no text"),
        ("lm new gone", "Cannot read gone"),
        ("lm new two --audio x", "are for speech"),
        ("lm new two --streaming", "--streaming.*speech"),
        ("translation new two two --model ctc", "--model.*speech"),
        ("speech new list.csv --streaming --model attention", "--streaming.*--model attention"),
        ("speech new list.csv --streaming --from whisper", "--streaming.*--from"),
        ("lm new two --size large --from gpt2", "--size.*--from"),
        ("lm taken two", "taken/train.text already exists"),
        ("speech new two", "--column text=NAME"),
        ("speech new list.csv", "no audio file 'take 0.wav'.* --audio"),
        ("speech new headless.csv", "has no header.* --column file=NAME"),
        ("speech new speakers.csv", "no column 'text', only 'Clip, Speaker'"),
        ("speech new phone.csv", r"cannot be decoded, such as .*memo.m4a'"),
        ("speech new three.csv", "only 'Clip, Who, What'.* as in --column text=NAME"),
        ("speech new list.csv --column text", "ROLE=NAME"),
        ("speech new list.csv --column text=", "--column text= names no column"),
        ("speech new taken/short.wav", "short.wav is a recording. Give a table"),
        ("speech new wordy.csv", "1 transcripts.* are too long for their recordings"),
        ("speech new wordy.csv --dev untranscribed.csv", "untranscribed.csv: the dev set has no transcripts"),
        ("speech new untranscribed.csv", "untranscribed.csv has no transcripts"),
        ("speech new long.csv", "long.csv has no recording to train on, since .* 120 s.* start and end"),
        ("lm new book", "book: most of the text is in lines of over 10,000 characters"),
        ("lm trained two", "trained/run already exists"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(cli, arguments, message):
    Path("taken").mkdir()
    for name, text in {"one": "a\n", "two": "a\nb\n", "blank": "\n \n", "taken/train.text": "mine"}.items():
        Path(name).write_text(text)
    write_table("list.csv", "file,text", "take {number}.wav,{text}")
    write_table("headless.csv", "first.wav,Hello", "take {number}.wav,{text}")
    write_table("speakers.csv", "Clip,Speaker", "take {number}.wav,theo")
    Path("taken/memo.m4a").write_bytes(bytes(100))
    write_table("phone.csv", "id,text", "memo,{text}", count=1)
    write_table("folds.csv", "file,text,split", "take {number}.wav,{text},{number}", count=2)
    write_table("three.csv", "Clip,Who,What", "take {number}.wav,theo,{text}")
    soundfile.write("taken/short.wav", np.zeros(8000), 8000)
    segments = "file,start,duration,text"
    write_table("wordy.csv", segments, "taken/short.wav,0.{number},0.1,far too long", count=2)
    write_table("untranscribed.csv", segments, "taken/short.wav,0.{number},0.1,", count=2)
    write_table("long.csv", segments, "taken/short.wav,{number},200,yes", count=2)
    Path("book").write_text("Title\n" + "word " * 3000)
    Path("trained/run").mkdir(parents=True)
    before = sorted(Path().rglob("*"))
    assert re.search(message, cli("new", *arguments.split(), code=1))
    assert sorted(Path().rglob("*")) == before
