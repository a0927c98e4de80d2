"""Subwords from a SentencePiece model."""

import os
import random
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ritorno.system.errors import ConfigError, DataError
from ritorno.text.files import FilePath, read_bytes
from ritorno.text.vocabulary import Label, Vocabulary

_library_seed_lock = threading.Lock()


class SentencePieces(Vocabulary):
    """Takes the options of `sentencepiece.SentencePieceProcessor`, which is at hand as `sp`."""

    def __init__(
        self,
        *,
        model_file: FilePath | None = None,
        model_proto: bytes | None = None,
        add_bos: bool = False,
        add_eos: bool = False,
        reverse: bool = False,
        enable_sampling: bool = False,
        nbest_size: int = -1,
        alpha: float = 0.1,
        control_symbols: Mapping[str, Label] | None = None,
        user_defined_symbols: Mapping[str, Label] | None = None,
    ) -> None:
        import sentencepiece

        if (model_file is None) == (model_proto is None):
            raise ConfigError("SentencePieces needs either 'model_file' or 'model_proto'.")
        self.sp = sentencepiece.SentencePieceProcessor()
        try:
            self.sp.LoadFromSerializedProto(read_bytes(model_file) if model_file else model_proto or b"")
        except (RuntimeError, OSError, ValueError) as error:
            origin = "model_proto" if model_file is None else os.fspath(model_file)
            raise DataError(f"{origin} is no SentencePiece model. Give the trainer's .model file.") from error
        self._encoding: dict[str, Any] = {
            "add_bos": bool(add_bos),
            "add_eos": bool(add_eos),
            "reverse": bool(reverse),
            "enable_sampling": bool(enable_sampling),
            "nbest_size": nbest_size,
            "alpha": alpha,
        }
        self._seeds = random.Random(0)
        super().__init__(
            model_file,
            labels=self.sp.id_to_piece(list(range(self.sp.vocab_size()))),
            unknown_label=self.sp.unk_id(),
            bos_label=self.sp.bos_id(),
            eos_label=self.sp.eos_id(),
            pad_label=self.sp.pad_id(),
            control_symbols=control_symbols,
            user_defined_symbols=user_defined_symbols,
        )

    def set_random_seed(self, seed: int) -> None:
        if self._encoding["enable_sampling"]:
            self._seeds.seed(seed)

    def get_seq(self, sentence: str) -> list[int]:
        if not self._encoding["enable_sampling"]:
            return self.sp.encode(sentence, **self._encoding)
        import sentencepiece

        # The library has one seed, which each thread reads only before its first draw. So draw in a new thread.
        with _library_seed_lock, ThreadPoolExecutor(1) as thread:
            sentencepiece.set_random_generator_seed(self._seeds.getrandbits(31))
            return thread.submit(self.sp.encode, sentence, **self._encoding).result()
