"""A project that fine-tunes a pretrained speech model: an encoder-decoder, one with CTC, or a speech LLM."""

import random
from collections import Counter
from typing import cast

import numpy as np
import torch

from ritorno.data.audio.extract import ExtractAudioFeatures
from ritorno.data.ragged import Ragged
from ritorno.data.sources.speech import SpeechSource, Utterance
from ritorno.new.fine_tuning import FineTuning, format_repository
from ritorno.new.pretrained_text import describe_unknown_characters
from ritorno.new.project import NewProject, choose_num_epochs
from ritorno.new.speech_corpus import SpeechCorpus, add_character_vocabulary
from ritorno.new.speech_limits import leave_out, leave_out_long_recordings
from ritorno.pretrained import Repository, SpeechSeq2Seq
from ritorno.pretrained.causal_lm import require_language_model
from ritorno.pretrained.ctc import has_ctc_head
from ritorno.pretrained.encoder_cache import MAX_BYTES
from ritorno.pretrained.scorer import get_max_positions
from ritorno.pretrained.speech_llm import AUDIO
from ritorno.pretrained.whisper import find_language_code, get_languages
from ritorno.system.errors import ConfigError, short_repr
from ritorno.text import normalize_transcript

_BATCH_SEQS = 8
_MAX_SECONDS = 60
_WANTED_STEPS = 300
_STEPS_FOR_NEW_HEAD = 2000  # A new CTC layer gives only blanks for several hundred steps.
_STEPS_FOR_PROJECTOR = 2000
_MIN_HOURS_TO_TRAIN_ENCODER = 10
_NUM_LANGUAGE_SAMPLES = 5
_MAX_PREFIX_TOKENS = 4  # Whisper's decoder reads so many before the first label.

_OWN_VOCAB = "repository.load_vocab()"
_NEW_VOCAB = """ritorno.Vocabulary.create_vocab(
    **{"class": "CharacterTargets", "vocab_file": folder / "characters.vocab", "unknown_label": "<unk>"}
)"""
_NORMALIZED = "normalize_transcript(text)  # lower case, without punctuation"


def make_project(corpus: SpeechCorpus, tuning: FineTuning, language: str | None) -> NewProject:
    """Return the project. `language` is Whisper's, or None to detect it in a few recordings."""
    repository = tuning.repository
    if language and repository.config.model_type != "whisper":
        raise ConfigError(f"--language is for Whisper, which {repository.name} is not.")
    corpus = leave_out_long_recordings(corpus, _get_max_seconds(repository))
    if tuning.is_ctc:
        return _finish_project(corpus, repository, _choose_ctc_values(corpus, tuning))
    limit = {}
    if max_positions := get_max_positions(repository.config):
        max_labels = max_positions - _MAX_PREFIX_TOKENS
        corpus = _leave_out_long_transcripts(corpus, repository, max_labels)
        limit = {"max_labels": f', "classes": {max_labels}'}
    return _finish_project(corpus, repository, _choose_seq2seq_values(corpus, tuning, language) | limit)


def make_llm_project(corpus: SpeechCorpus, tuning: FineTuning, llm: Repository) -> NewProject:
    """Return the project that puts the language model `llm` behind the encoder of `tuning`."""
    require_language_model(llm, "--llm")
    encoder = tuning.repository
    corpus = leave_out_long_recordings(corpus, _get_max_seconds(encoder))
    arguments = [
        "llm,",
        f'prompt="{AUDIO}\\nTranscribe the speech.",  # It goes into the chat template, if there is one.',
        f"lora={tuning.lora},  # The projector is always trained. True also trains adapters in the language model.",
        *_choose_encoder_cache(corpus, encoder),
    ]
    # A new projector learns at the high rate of new adapters.
    values = FineTuning(llm, lora=True).format_values() | {
        "repository": format_repository(encoder),
        "llm": f"\nllm = pretrained.Repository({format_repository(llm)})",
        "vocab": "llm.load_vocab()",
        "target_text": _choose_target_text(corpus, llm),
        "model": _format_model("SpeechLlm", arguments),
        "num_epochs": choose_num_epochs(len(corpus.train.utterances) / _BATCH_SEQS, _STEPS_FOR_PROJECTOR, least=3),
    }
    return _finish_project(corpus, encoder, values)


def _finish_project(corpus: SpeechCorpus, repository: Repository, values: dict[str, object]) -> NewProject:
    rate = repository.feature_extractor.sampling_rate
    corpus.project.values = corpus.format_values() | {"llm": "", "max_labels": ""} | values
    corpus.project.values |= {
        "max_seqs": _BATCH_SEQS,
        "batch_size": f"{_BATCH_SEQS * 30 * rate:_}",
        "max_samples": f"{_get_max_seconds(repository) * rate:_}",
    }
    return corpus.project


def _choose_ctc_values(corpus: SpeechCorpus, tuning: FineTuning) -> dict[str, object]:
    """Keep the model's output layer if it can spell the transcripts in lower or upper case, or else make a new one."""
    num_batches = len(corpus.train.utterances) / _BATCH_SEQS
    text = " ".join(normalize_transcript(each.text) for each in (*corpus.train.utterances, *corpus.dev.utterances))
    reason = "The model has no CTC output layer"
    if has_ctc_head(tuning.repository):
        vocab = tuning.repository.load_vocab()
        spellings = {_NORMALIZED: text, "normalize_transcript(text).upper()  # as the model spells": text.upper()}
        unknown = {code: vocab.find_unknown_characters(spelled) for code, spelled in spellings.items()}
        target_text = min(unknown, key=lambda code: len(unknown[code]))
        if not unknown[target_text]:
            return tuning.format_values() | {
                "vocab": _OWN_VOCAB,
                "target_text": target_text,
                "model": f"pretrained.SpeechCtc(repository, lora={tuning.lora})",
                "num_epochs": choose_num_epochs(num_batches, _WANTED_STEPS, least=2),
            }
        reason = f"The model cannot spell {short_repr(''.join(unknown[target_text]))}"
    characters = add_character_vocabulary(corpus)
    corpus.project.summary += f" {reason}, so it gets a new output layer for {len(characters)} characters."
    return tuning.format_values(rate_factor=4) | {
        "vocab": _NEW_VOCAB,
        "target_text": _NORMALIZED,
        "model": f"pretrained.SpeechCtc(repository, vocab=vocab, lora={tuning.lora})  # with a new output layer",
        "num_epochs": choose_num_epochs(num_batches, _STEPS_FOR_NEW_HEAD, least=5),
    }


def _choose_seq2seq_values(corpus: SpeechCorpus, tuning: FineTuning, language: str | None) -> dict[str, object]:
    """Choose the targets' form and the model's arguments. A small corpus trains only the decoder."""
    config, train = tuning.repository.config, corpus.train.utterances
    target_text = _choose_target_text(corpus, tuning.repository)
    freezes = sum(each.duration or 0 for each in train) < _MIN_HOURS_TO_TRAIN_ENCODER * 3600
    arguments = [f"lora={tuning.lora},", f"freeze_encoder={freezes},  # False is slower, but suits unusual speech."]
    if config.model_type == "whisper":
        arguments.append(f'language="{_choose_language(corpus, tuning, language)}",')
    if freezes:
        arguments += _choose_encoder_cache(corpus, tuning.repository)
    return tuning.format_values() | {
        "vocab": _OWN_VOCAB,
        "target_text": target_text,
        "model": _format_model("SpeechSeq2Seq", arguments),
        "num_epochs": choose_num_epochs(len(train) / _BATCH_SEQS, _WANTED_STEPS, least=2),
    }


def _choose_target_text(corpus: SpeechCorpus, repository: Repository) -> str:
    """Return the code that makes a decoder's target, and report what the repository's tokenizer cannot spell."""
    text = " ".join(each.text for each in corpus.train.utterances)
    vocab, keeps_text = repository.load_vocab(), _keeps_text(corpus)
    corpus.project.summary += describe_unknown_characters(vocab, text if keeps_text else normalize_transcript(text))
    return '" ".join(text.split())  # with its case and punctuation' if keeps_text else _NORMALIZED


def _keeps_text(corpus: SpeechCorpus) -> bool:
    """Return whether a decoder learns the transcripts' case and punctuation. It does unless all are in one case."""
    text = " ".join(each.text for each in corpus.train.utterances)
    return not (text.isupper() or text.islower())


def _choose_encoder_cache(corpus: SpeechCorpus, repository: Repository) -> list[str]:
    """Return the argument `encoder_cache` for a frozen Whisper encoder whose outputs fit into one, or else none."""
    config, num_recordings = repository.config, len(corpus.train.utterances) + len(corpus.dev.utterances)
    if config.model_type != "whisper":
        return []
    size = 4 * num_recordings * config.max_source_positions * config.d_model
    argument = f'encoder_cache=folder / "encoder_cache",  # {size / 2**30:.1f} GiB. It saves time, and can be deleted.'
    return [argument] if size <= MAX_BYTES else []


def _format_model(name: str, arguments: list[str]) -> str:
    lines = "".join(f"        {argument}\n" for argument in ["repository,", *arguments])
    return f"pretrained.{name}(\n{lines}    )"


def _choose_language(corpus: SpeechCorpus, tuning: FineTuning, language: str | None) -> str:
    """Return the code of `language`, or else of the language that Whisper hears most often in a few recordings."""
    repository = tuning.repository
    if language:
        return find_language_code(language, get_languages(repository.load("GenerationConfig")))
    train = corpus.train.utterances
    sample = random.Random(0).sample(train, min(len(train), 4 * _NUM_LANGUAGE_SAMPLES))
    longest = sorted(sample, key=lambda each: each.duration or 0)[-_NUM_LANGUAGE_SAMPLES:]
    audio = ExtractAudioFeatures(**repository.audio_options)
    source = SpeechSource(longest, audio, None, origin=str(corpus.manifest), skip_damaged=True)
    rows = np.arange(len(longest))
    recordings = cast(Ragged, source.read(rows, seeds=rows).columns["data"]).to_arrays()
    model, votes = SpeechSeq2Seq(repository).eval(), Counter[str]()
    with torch.no_grad():
        for samples in recordings:
            votes.update(model.detect_languages(torch.tensor(samples)[None]))
    code = votes.most_common(1)[0][0]
    corpus.project.summary += f" The language sounds like {code!r}. If that is wrong, change it in the config."
    return code


def _get_max_seconds(repository: Repository) -> int:
    """Return the duration of the longest recording that is trained on. For Whisper, that is its window."""
    return repository.feature_extractor.chunk_length if repository.config.model_type == "whisper" else _MAX_SECONDS


def _leave_out_long_transcripts(corpus: SpeechCorpus, repository: Repository, max_labels: int) -> SpeechCorpus:
    vocab, keeps_text = repository.load_vocab(), _keeps_text(corpus)

    def is_too_long(utterance: Utterance) -> bool:
        text = " ".join(utterance.text.split()) if keeps_text else normalize_transcript(utterance.text)
        may_be_too_long = len(text.encode()) >= max_labels  # Tokenizing a whole corpus would be slow.
        return may_be_too_long and len(vocab.encode(text)) > max_labels

    reason = f"the model writes at most {max_labels:,} tokens"
    return leave_out(corpus, is_too_long, reason, "Cut the recordings into shorter segments.")
