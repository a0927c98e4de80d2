"""Projects that fine-tune a pretrained text model, for translation or as a language model."""

import random

from ritorno.new.fine_tuning import FineTuning
from ritorno.new.project import NewProject, choose_num_epochs
from ritorno.new.text import TextCorpus
from ritorno.pretrained.scorer import get_max_positions
from ritorno.system.errors import ConfigError, DataError, short_repr
from ritorno.text.pretrained_vocabulary import PretrainedVocabulary

_BATCH_SIZE = 1000
_WANTED_STEPS = 500
_NUM_SAMPLED_LINES = 2000
_MAX_TRAINING_LENGTH = 1024
_NUM_SPECIAL_TOKENS = 2  # at most, before a decoder's labels


def make_project(corpus: TextCorpus, tuning: FineTuning, prefix: str) -> NewProject:
    """Return the project. `prefix` is put before each source sentence."""
    project, repository = corpus.project, tuning.repository
    if repository.tokenizer_options and not hasattr(repository.load_vocab().tokenizer, "src_lang"):
        raise ConfigError(f"--language does not apply to {repository.name}, which has no tokens for languages.")
    max_positions = get_max_positions(repository.config)
    num_labels = 0.0
    for side, lines in corpus.train.items():
        vocab = repository.load_vocab(source=True, prefix=prefix) if side == "source" else repository.load_vocab()
        project.summary += describe_unknown_characters(vocab, "".join(lines + corpus.dev[side]))
        sample = random.Random(0).sample(lines, min(len(lines), _NUM_SAMPLED_LINES))
        num_labels = max(num_labels, sum(len(vocab.encode(line)) + 1 for line in sample) * len(lines) / len(sample))
        longest = max(len(vocab.encode(line)) for line in corpus.dev[side]) + _NUM_SPECIAL_TOKENS
        if max_positions and longest > max_positions:
            raise DataError(
                f"The dev set for {corpus.files[side]} has a line of {longest:,} tokens, but {repository.name} takes "
                f"at most {max_positions:,}. Split the long lines."
            )
    tasks = getattr(repository.config, "task_specific_params", None) or {}
    known_prefixes = [repr(task["prefix"]) for task in tasks.values() if "prefix" in task]
    if known_prefixes and not prefix:
        project.summary += f" The model knows its tasks by a --prefix: {', '.join(known_prefixes)}."
    project.values |= tuning.format_values() | {
        "prefix": repr(prefix),
        "batch_size": _BATCH_SIZE,
        "max_length": min((max_positions or _MAX_TRAINING_LENGTH) - _NUM_SPECIAL_TOKENS, _MAX_TRAINING_LENGTH),
        "num_epochs": choose_num_epochs(max(num_labels / _BATCH_SIZE, _WANTED_STEPS / 10), _WANTED_STEPS, least=1),
    }
    return project


def describe_unknown_characters(vocab: PretrainedVocabulary, text: str) -> str:
    """Return a sentence for a project's summary if `vocab` cannot spell all of `text`, or else an empty string."""
    unknown = vocab.find_unknown_characters(text)
    if not unknown:
        return ""
    share = sum(map(text.count, unknown)) / len(text)
    return (
        f" The model cannot spell {len(unknown):,} characters, such as {short_repr(''.join(unknown[:20]))}, which are "
        f"{share:.2%} of the text. If they matter, choose another model."
    )
