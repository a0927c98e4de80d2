"""Each family gives the outputs and the losses of `transformers` itself, in any batch."""

import pytest
import torch

from ritorno import pretrained
from tests.support.pretrained import RECORDINGS, SAMPLE_RATE, TEXTS, compute_losses, make_extern_data, make_tiny_model

pytestmark = pytest.mark.slow

MAX_LENGTH = 12


def cut_at_end(labels, model):
    return next((labels[:index] for index, label in enumerate(labels) if label in model.end_labels), labels)


def search_together_and_alone(model, inputs, **options):
    with torch.no_grad():
        together = model.search(make_extern_data(data=inputs), **options).best()
        assert together == [model.search(make_extern_data(data=[each]), **options).best()[0] for each in inputs]
    assert len(set(map(tuple, together))) > 1, "The outputs must depend on the inputs, or the test shows little."
    return together


def extract(model, samples):
    return model.repository.feature_extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")


@pytest.mark.parametrize("options", [{}, {"language": "german"}, {"language": "en", "task": "translate"}])
def test_whisper_is_greedy_as_in_transformers(tiny_models, options):
    model = pretrained.SpeechSeq2Seq(tiny_models("whisper"), **options).eval()
    generate_options = {"task": "transcribe", "max_new_tokens": MAX_LENGTH} | options
    expected = [model.module.generate(**extract(model, each), **generate_options)[0].tolist() for each in RECORDINGS]
    found = search_together_and_alone(model, RECORDINGS, max_length=MAX_LENGTH)
    assert found == [cut_at_end(labels, model) for labels in expected]


@pytest.mark.parametrize("family", ["speech2text", "moonshine"])
def test_other_speech_encoder_decoders_are_greedy_as_in_transformers(tiny_models, family):
    model = pretrained.SpeechSeq2Seq(tiny_models(family)).eval()
    expected = [model.module.generate(**extract(model, each), max_new_tokens=MAX_LENGTH)[0] for each in RECORDINGS]
    found = search_together_and_alone(model, RECORDINGS, max_length=MAX_LENGTH)
    assert found == [cut_at_end(labels[1:].tolist(), model) for labels in expected]


@pytest.mark.parametrize(("family", "num_special"), [("t5", 1), ("bart", 2)])
def test_text_encoder_decoders_are_greedy_as_in_transformers(tiny_models, family, num_special):
    model = pretrained.TextSeq2Seq(tiny_models(family)).eval()
    inputs = [model.repository.load_vocab(source=True).get_seq(text) for text in TEXTS]
    expected = [model.module.generate(torch.tensor([row]), max_length=MAX_LENGTH + num_special)[0] for row in inputs]
    found = search_together_and_alone(model, inputs, max_length=MAX_LENGTH)
    assert found == [cut_at_end(labels[num_special:].tolist(), model) for labels in expected]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_language_models_are_greedy_as_in_transformers(tiny_models, family):
    model = pretrained.CausalLm(tiny_models(family)).eval()
    expected = []
    for text in TEXTS:
        inputs = model.vocab.tokenizer(text, return_tensors="pt")
        labels = model.module.generate(**inputs, max_new_tokens=MAX_LENGTH)[0, inputs["input_ids"].shape[1] :]
        expected.append(cut_at_end(labels.tolist(), model))
    prompts = [*map(model.vocab.get_seq, TEXTS), []]
    assert search_together_and_alone(model, prompts, max_length=MAX_LENGTH, top_k=1)[:-1] == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
        ("wav2vec2", {"add_adapter": True}),
        ("hubert", {}),
        ("wavlm", {}),
        ("data2vec", {}),
    ],
)
def test_ctc_logits_do_not_depend_on_the_batch(tmp_path, family, options):
    model = pretrained.SpeechCtc(make_tiny_model(family, tmp_path, **options)).eval()
    logits, frames = model(make_extern_data(data=RECORDINGS)["data"])
    for row, length, samples in zip(logits.raw_tensor, frames.dyn_size_ext.raw_tensor, RECORDINGS, strict=True):
        torch.testing.assert_close(row[:length], model.module(**extract(model, samples)).logits[0], atol=2e-4, rtol=0)


def test_ctc_text_and_loss_are_those_of_transformers(tiny_models):
    model = pretrained.SpeechCtc(tiny_models("wav2vec2"), ctc_loss_reduction="sum").eval()
    vocab = model.repository.load_vocab()
    labels = [vocab.get_seq(text) for text in ("A CAT", "THREE GREEN TREES", "NO", "LETTER")]
    outputs = [
        model.module(**extract(model, samples), labels=torch.tensor([row]))
        for samples, row in zip(RECORDINGS, labels, strict=True)
    ]
    losses = compute_losses(model, data=RECORDINGS, classes=labels)
    assert losses == pytest.approx([output.loss.item() for output in outputs], rel=1e-4)
    paths = [output.logits[0].argmax(-1).unique_consecutive() for output in outputs]
    assert search_together_and_alone(model, RECORDINGS) == [path[path != model.blank].tolist() for path in paths]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_nllb_reads_and_writes_the_given_languages(tiny_models, is_legacy):
    languages = {"src_lang": "deu_Latn", "tgt_lang": "fra_Latn", "legacy_behaviour": is_legacy}
    model = pretrained.TextSeq2Seq(pretrained.Repository(tiny_models("nllb"), tokenizer_options=languages))
    inputs = [model.repository.load_vocab(source=True).get_seq(text) for text in TEXTS]
    assert inputs[0][-1 if is_legacy else 0] == model.vocab.label_to_id("deu_Latn")
    options = {"forced_bos_token_id": model.vocab.label_to_id("fra_Latn"), "max_length": MAX_LENGTH + 2}
    expected = [
        cut_at_end(model.module.generate(torch.tensor([row]), **options)[0, 2:].tolist(), model) for row in inputs
    ]
    assert search_together_and_alone(model, inputs, max_length=MAX_LENGTH) == expected


def test_mbart_25_starts_from_the_target_language_in_search_and_in_training(tiny_models):
    languages = {"src_lang": "de_DE", "tgt_lang": "fr_XX"}
    model = pretrained.TextSeq2Seq(pretrained.Repository(tiny_models("mbart"), tokenizer_options=languages))
    original = model.repository.load("AutoModelForSeq2SeqLM")
    options = {"decoder_start_token_id": model.vocab.label_to_id("fr_XX"), "max_length": MAX_LENGTH + 1}
    outputs, losses = [], []
    for source, target in zip(TEXTS, TEXTS[::-1], strict=True):
        inputs = model.vocab.tokenizer(source, text_target=target, return_tensors="pt")
        outputs.append(cut_at_end(original.generate(inputs["input_ids"], **options)[0, 1:].tolist(), model))
        logits, labels = original(**inputs).logits[0], inputs["labels"][0]
        # The library also scores the language after the end, which no search reaches.
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], labels[:-1], reduction="sum").item())
    sources = list(map(model.repository.load_vocab(source=True).get_seq, TEXTS))
    assert search_together_and_alone(model, sources, max_length=MAX_LENGTH) == outputs
    assert model.generate(make_extern_data(data=sources[:1]), max_length=MAX_LENGTH + 1).best() == outputs[:1]
    targets = list(map(model.vocab.get_seq, TEXTS[::-1]))
    assert compute_losses(model, data=sources, classes=targets) == pytest.approx(losses, rel=1e-4)


def test_the_loss_of_a_text_encoder_decoder_is_that_of_transformers(tiny_models):
    model = pretrained.TextSeq2Seq(tiny_models("t5")).eval()
    expected = []
    for source, target in zip(TEXTS, TEXTS[::-1], strict=True):
        inputs = model.vocab.tokenizer(source, text_target=target, return_tensors="pt")
        expected.append(model.module(**inputs).loss.item() * inputs["labels"].shape[1])
    sources = list(map(model.repository.load_vocab(source=True).get_seq, TEXTS))
    losses = compute_losses(model, data=sources, classes=list(map(model.vocab.get_seq, TEXTS[::-1])))
    assert losses == pytest.approx(expected, rel=1e-4)


def test_whispers_loss_is_that_of_the_text_and_the_end(tiny_models):
    model = pretrained.SpeechSeq2Seq(tiny_models("whisper"), language="de").eval()
    tokenizer, expected = model.repository.load("AutoTokenizer", language="de", task="transcribe"), []
    for samples, text in zip(RECORDINGS, TEXTS, strict=True):
        labels = tokenizer(f" {text}", return_tensors="pt")["input_ids"]
        logits = model.module(**extract(model, samples), decoder_input_ids=labels[:, :-1]).logits
        expected.append(torch.nn.functional.cross_entropy(logits[0, 3:], labels[0, 4:], reduction="sum").item())
    losses = compute_losses(model, data=RECORDINGS, classes=list(map(model.vocab.get_seq, TEXTS)))
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_models_loss_is_that_of_the_whole_text(tiny_models, family):
    model = pretrained.CausalLm(tiny_models(family)).eval()
    rows, tokenizer = list(map(model.vocab.get_seq, TEXTS)), model.vocab.tokenizer
    framed = [torch.tensor([[tokenizer.bos_token_id, *row, tokenizer.eos_token_id]]) for row in rows]
    expected = [model.module(each, labels=each).loss.item() * (each.shape[1] - 1) for each in framed]
    assert compute_losses(model, data=rows) == pytest.approx(expected, rel=1e-4)
