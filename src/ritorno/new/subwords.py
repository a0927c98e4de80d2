"""The SentencePiece subwords of a new project."""

import io
import random
import re
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ritorno.system.errors import DataError

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

_WORDS_PER_PIECE = 150
_PIECES_OF_A_SHORT_TEXT = 128
_MAX_SENTENCES = 500_000  # Subwords are trained on a sample of this size.
_MAX_CHARACTERS = 1000  # Longer sentences are split for that training.
# SentencePiece's training ignores the names of its special pieces, which corpora such as WikiText contain as words.
_SPECIAL_PIECE = re.compile(r"<(unk|/?s)>")
# It also ignores these characters, and skips each sentence that has the last of them.
_RESERVED_CHARACTERS = "\t\r\u2585"


def train_subwords(lines: list[str], dev_lines: list[str], max_subwords: int, origin: Path) -> bytes:
    """Return a SentencePiece model of the characters and up to `max_subwords` more pieces, fewer for a short text.

    Only the characters of `dev_lines` are used. An unknown label would make the dev loss look lower than it is.
    """
    from sentencepiece import SentencePieceTrainer

    sample = random.Random(0).sample(lines, min(len(lines), _MAX_SENTENCES))
    parts = [line[at : at + _MAX_CHARACTERS] for line in sample for at in range(0, len(line), _MAX_CHARACTERS)]
    parts = [_SPECIAL_PIECE.sub(r"<\1\t>", part).replace("\u2585", "\t") for part in parts]  # No piece spans a tab.
    characters = set().union(*lines, *dev_lines)
    parts += sorted(characters.difference(*parts, _RESERVED_CHARACTERS))
    reserved = sorted(characters.intersection(_RESERVED_CHARACTERS))
    num_words = sum(map(len, lines)) // 5
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(parts),
            model_writer=model,
            model_type="bpe",
            vocab_size=len(characters) + min(max(num_words // _WORDS_PER_PIECE, _PIECES_OF_A_SHORT_TEXT), max_subwords),
            hard_vocab_limit=False,
            character_coverage=1.0,
            user_defined_symbols=reserved,
            normalization_rule_name="identity",  # so that references are scored as they are written
            minloglevel=2,
        )
    except RuntimeError as error:
        raise DataError(f"No subwords can be learned from {origin}. Is it text? SentencePiece says: {error}") from None
    return model.getvalue()


def count_frequent_subwords(model: bytes, lines: list[str], min_count: int) -> int:
    """Return how many of the model's merged pieces, from the first one on, each occur `min_count` times in `lines`."""
    pieces = load_subwords(model)
    text = "".join(f" {line}" for line in lines).replace(" ", "▁")
    ordinary = [pieces.id_to_piece(i) for i in range(len(pieces)) if not (pieces.is_control(i) or pieces.is_unknown(i))]
    merged = [piece for piece in ordinary if len(piece) > 1]  # BPE lists them from the most frequent to the rarest.
    for number, piece in enumerate(merged):
        if len(list(islice(re.finditer(re.escape(piece), text), min_count))) < min_count:
            return number
    return len(merged)


def load_subwords(model: bytes) -> "SentencePieceProcessor":
    """Return the tokenizer of a model from `train_subwords`."""
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(model_proto=model)
