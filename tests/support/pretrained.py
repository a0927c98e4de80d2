"""Tiny pretrained models of each family, built from a config and saved as `transformers` saves real ones.

`make_tiny_model(family, folder)` writes one. The fixture `tiny_models` of tests/conftest.py shares them among tests.
"""

import json

import numpy as np
import torch

import ritorno.frontend as rf
from ritorno.dims import Dim, Tensor, TensorDict
from ritorno.dims.tensor import wrap

SAMPLE_RATE = 16_000
TEXTS = ["a cat", "three green trees", "no", "the letter is here."]
RECORDINGS = [
    np.random.default_rng(size).normal(0.1, 0.2, size).astype("float32") for size in (9000, 30000, 3100, 16001)
]
CTC_LABELS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
# The tokenizer finds a language by its place in the real list, where German is the third.
_WHISPER_TOKENS = [
    "startoftranscript",
    "en",
    "zh",
    "de",
    "translate",
    "transcribe",
    "startofprev",
    "nospeech",
    "notimestamps",
]
_DECODER_SIZES = {
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "init_std": 0.3,  # With the usual small weights, the output would hardly depend on the input.
}
_ENCODER_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def make_tiny_model(family, folder, **options):
    """Save a model of one of `FAMILIES` with seeded random weights in `folder`, and return the folder.

    `options` override its config.
    """
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for part in FAMILIES[family](transformers, folder, options):
            part.save_pretrained(folder)
    return folder


def make_extern_data(**sequences):
    """Return `extern_data` with a padded batch for each list of sequences. Padding is filled with 1, not 0."""
    batch, data = Dim(len(next(iter(sequences.values()))), name="batch"), TensorDict()
    for key, rows in sequences.items():
        raw = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, padding_value=1)
        time = Dim(wrap(torch.tensor([len(row) for row in rows], dtype=torch.int32), (batch,)), name=f"{key}_time")
        data.data[key] = wrap(raw, (batch, time))
    data.data["seq_tag"] = Tensor("seq_tag", [batch], "string")
    data["seq_tag"].raw_tensor = np.array([f"seq-{index}" for index in range(batch.dimension)])
    return data


def compute_losses(model, **sequences):
    """Return the loss of each sequence, for the arguments of `make_extern_data`."""
    rf.init_train_step_run_ctx(train_flag=False, step=0, epoch=1)
    model.mark_losses(make_extern_data(**sequences))
    (loss,) = rf.get_run_ctx().losses.values()
    return loss.loss.raw_tensor.tolist()


def _make_byte_vocab():
    from tokenizers.pre_tokenizers import ByteLevel

    return {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}


def _make_letter_tokenizer(transformers, template):
    """Return a tokenizer of lower-case letters, which adds special tokens as `template` says."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokens = ["<pad>", "</s>", "<unk>", "<s>", *"▁abcdefghijklmnopqrstuvwxyz:."]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 3)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def _make_whisper(transformers, folder, options):
    """Its window has 2 s."""
    tokenizer = transformers.WhisperTokenizer(vocab=_make_byte_vocab(), merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in _WHISPER_TOKENS]})
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in ("endoftext", *_WHISPER_TOKENS)}
    end = ids["endoftext"]
    special = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    special["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"vocab_size": len(tokenizer), "max_source_positions": 100, "max_target_positions": 64, "init_std": 0.8}
    config = transformers.WhisperConfig(begin_suppress_tokens=None, **_DECODER_SIZES | sizes | special | options)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **special,
        max_length=64,
        is_multilingual=True,
        lang_to_id={"<|en|>": ids["en"], "<|de|>": ids["de"]},
        task_to_id={"translate": ids["translate"], "transcribe": ids["transcribe"]},
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        begin_suppress_tokens=[tokenizer.convert_tokens_to_ids("Ġ"), end],
        suppress_tokens=[*range(94, 220), *range(221, 256), *(ids[name] for name in _WHISPER_TOKENS)],
    )
    return model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=2)


def _make_speech2text(transformers, folder, options):
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "decoder_start_token_id": 1}
    config = transformers.Speech2TextConfig(vocab_size=33, conv_channels=16, **_DECODER_SIZES | special | options)
    model = transformers.Speech2TextForConditionalGeneration(config)
    return model, _make_letter_tokenizer(transformers, "$A </s>"), transformers.Speech2TextFeatureExtractor()


def _make_moonshine(transformers, folder, options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3, "vocab_size": 33}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_num_hidden_layers": 1, f"{side}_num_attention_heads": 2}
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "decoder_start_token_id": 3}
    model = transformers.MoonshineForConditionalGeneration(transformers.MoonshineConfig(**sizes | special | options))
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    return model, _make_letter_tokenizer(transformers, "<s> $A"), extractor


def _make_ctc(transformers, folder, options, name="Wav2Vec2"):
    """As in wav2vec2-base, the first convolution has a group norm, and the extractor gives no attention mask."""
    (folder / "vocab.json").write_text(json.dumps({label: index for index, label in enumerate(CTC_LABELS)}))
    sizes = {"vocab_size": len(CTC_LABELS), "conv_dim": (8, 8, 8), "conv_stride": (5, 8, 8), "conv_kernel": (10, 8, 8)}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "initializer_range": 0.3}
    model = getattr(transformers, f"{name}ForCTC")(
        getattr(transformers, f"{name}Config")(**_ENCODER_SIZES | sizes | options)
    )
    return model, transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")), transformers.Wav2Vec2FeatureExtractor()


def _make_t5(transformers, folder, options):
    """Like the real one, it has more logits than its tokenizer has labels."""
    sizes = {"vocab_size": 36, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes | {"initializer_factor": 3.0} | options)
    model = transformers.T5ForConditionalGeneration(config)
    model.shared.weight.data[33:] = 0
    return model, _make_letter_tokenizer(transformers, "$A </s>")


def _make_bart(transformers, folder, options):
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "decoder_start_token_id": 1}
    sizes = {"vocab_size": 33, "max_position_embeddings": 64}
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(**_DECODER_SIZES | sizes | special | options)
    )
    model.generation_config = transformers.GenerationConfig(forced_bos_token_id=3, **special)
    return model, _make_letter_tokenizer(transformers, "<s> $A </s>")


def _make_nllb(transformers, folder, options):
    """Its tokenizer has the real one's tokens for languages."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz:."]
    tokenizer = transformers.NllbTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "init_std": 0.8, "scale_embedding": False}
    model = transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**_DECODER_SIZES | sizes | options))
    return model, tokenizer


def _make_mbart(transformers, folder, options):
    """As in mBART-25, the tokenizer puts the language after the end token."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz:."]
    tokenizer = transformers.MBartTokenizer(vocab=[(token, -1.0) for token in tokens])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "init_std": 0.8, "forced_eos_token_id": None}
    model = transformers.MBartForConditionalGeneration(transformers.MBartConfig(**_DECODER_SIZES | sizes | options))
    return model, tokenizer


def _make_gpt2(transformers, folder, options):
    sizes = {"vocab_size": 257, "n_positions": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.6}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=256, eos_token_id=256, **sizes | options))
    return model, transformers.GPT2Tokenizer(vocab=_make_byte_vocab(), merges=[])


def _make_llama(transformers, folder, options):
    sizes = {"vocab_size": 33, "num_key_value_heads": 1, "max_position_embeddings": 256, "initializer_range": 0.3}
    config = transformers.LlamaConfig(bos_token_id=3, eos_token_id=1, **_ENCODER_SIZES | sizes | options)
    return transformers.LlamaForCausalLM(config), _make_letter_tokenizer(transformers, "<s> $A")


FAMILIES = {
    "whisper": _make_whisper,
    "speech2text": _make_speech2text,
    "moonshine": _make_moonshine,
    "wav2vec2": _make_ctc,
    "hubert": lambda *arguments: _make_ctc(*arguments, name="Hubert"),
    "wavlm": lambda *arguments: _make_ctc(*arguments, name="WavLM"),
    "data2vec": lambda *arguments: _make_ctc(*arguments, name="Data2VecAudio"),
    "t5": _make_t5,
    "bart": _make_bart,
    "nllb": _make_nllb,
    "mbart": _make_mbart,
    "gpt2": _make_gpt2,
    "llama": _make_llama,
}
