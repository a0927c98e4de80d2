"""RETURNN's names for vocabularies, audio features and the file cache."""

MODULES: dict[str, dict[str, str]] = {
    "returnn.datasets.util.vocabulary": {
        "ritorno.text": "BytePairEncoding CharacterTargets SentencePieces Utf8ByteTargets Vocabulary"
    },
}
