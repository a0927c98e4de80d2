"""Copy the sentences and learn their subwords: prepare.py SMALL_PARALLEL_ENJA_CHECKOUT FOLDER"""

import shutil
import sys
from pathlib import Path

from sentencepiece import SentencePieceTrainer

NUM_PIECES = {"ja": 4000, "en": 2000}


def prepare(corpus, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for language, num_pieces in NUM_PIECES.items():
        for split in "train", "dev", "test":
            shutil.copyfile(corpus / f"{split}.{language}", folder / f"{split}.{language}")
        SentencePieceTrainer.train(
            input=folder / f"train.{language}",
            model_prefix=folder / language,
            model_type="bpe",
            vocab_size=num_pieces,
            hard_vocab_limit=False,
            character_coverage=1.0,
            minloglevel=2,
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    prepare(*map(Path, sys.argv[1:]))
