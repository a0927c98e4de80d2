import numpy as np
import pytest

from ritorno.text import Vocabulary
from tests.data import corpora
from tests.data.corpora import LETTERS, WORDS, write, write_lines, write_vocab

TEXTS = [*corpora.sentences(20), "", " the  cat ", "aaa aaaa e zebra", "$name { newest cat } lowest $ cat $x cat { cat"]


def describe(vocabulary_class, options):
    vocab = vocabulary_class.create_vocab(**options)
    names = "labels num_labels unknown_label unknown_label_id bos_label_id eos_label_id pad_label_id seq_postfix"
    ids = [vocab.get_seq(text) for text in TEXTS]
    return {
        **{name: getattr(vocab, name) for name in [*names.split(), "control_symbol_ids", "user_defined_symbol_ids"]},
        "class": type(vocab).__name__,
        "ids": ids,
        "texts": [vocab.get_seq_labels(sequence) for sequence in ids if sequence],
        "ranks": [vocab.serialize_labels(np.full(shape, 3)) for shape in [(), (2,), (2, 3), (2, 1, 2)]],
        "look-ups": [vocab.label_to_id("no such", None), vocab.id_to_label(2), vocab.to_id(vocab.labels[2])],
    }


def describe_in_returnn(options):
    from returnn.datasets.util import vocabulary

    return describe(vocabulary.Vocabulary, options)


CASES = {
    "dict": lambda folder: {"vocab_file": write_vocab(folder / "v.gz", ["UNK", *WORDS]), "seq_postfix": [0]},
    "lines": lambda folder: {"vocab_file": write_lines(folder / "v", [*WORDS, "", "cat"]), "unknown_label": 0},
    "shared ids": lambda folder: {
        "vocab_file": write(folder / "v", "{'UNK': 1, '<s>': 0, '</s>': 0, 'a': 2, 'cat': 3,}")
    },
    "specials": lambda folder: {
        "vocab_file": write_vocab(folder / "v", WORDS),
        "special_symbols_via_file": write(
            folder / "s", "{'unknown_label': 'a', 'bos_label': 2, 'control_symbols': {'x': 1}}"
        ),
        "eos_label": "on",
        "pad_label": -1,
        "user_defined_symbols": {"blank": "mat"},
    },
    "labels with spaces": lambda _: {
        "vocab_file": None,
        "labels": ["UNK", "the cat", " ", *WORDS],
        "single_whitespace_split": True,
    },
    "characters": lambda folder: {
        "class": "CharacterTargets",
        "vocab_file": write_vocab(folder / "v", ["@", *LETTERS]),
    },
    "bytes": lambda _: {"class": "Utf8ByteTargets", "seq_postfix": [0]},
    "bpe 0.1": lambda folder: corpora.write_bpe(folder, "0.1"),
    "bpe 0.2": lambda folder: corpora.write_bpe(folder, "0.2"),
    "bpe with postfix": lambda folder: {"class": "BytePairEncoding", **corpora.write_bpe(folder), "seq_postfix": [0]},
    "sentence pieces": lambda folder: {
        "class": "SentencePieces",
        "model_file": corpora.write_sentence_pieces(folder),
        "add_eos": True,
    },
}


@pytest.mark.parametrize("case", CASES)
def test_vocabulary(returnn, tmp_path, case):
    options = CASES[case](tmp_path)
    assert describe(Vocabulary, options) == returnn.call(describe_in_returnn, options)
