"""What a search has done so far, so that it goes on after an interruption.

`<output>.partial` has JSON lines: a header with the format and the search's fingerprint, then one for each sequence.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import torch

from ritorno.inference.search.run import Decoded
from ritorno.runtime.model import ModelRunner
from ritorno.system.atomic import set_aside
from ritorno.system.errors import DataError
from ritorno.system.lock import lock_path, sole_writer
from ritorno.system.log import log

FORMAT = 1


class Journal:
    """`results` are by position."""

    def __init__(self, output: Path, fingerprint: str) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self._header = {"ritorno_search_format": FORMAT, "fingerprint": fingerprint}
        self.results: dict[int, Decoded] = {}
        self._sound_bytes = 0
        if self.path.exists():
            self._read()

    def extend(self, results: Iterable[Decoded]) -> None:
        with self._naming_faults():
            file = self.path.open("ab", buffering=0)
            file.truncate(self._sound_bytes)  # of what a kill or a full disk has left of a line
        with file:
            if not self._sound_bytes:
                self._write(file, self._header)
            for result in results:
                self._write(file, result._asdict())
                self.results[result.position] = result

    def _write(self, file: IO[bytes], entry: object) -> None:
        line = json.dumps(entry).encode() + b"\n"
        with self._naming_faults():
            while line:
                line = line[file.write(line) :]

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(f"Cannot use {self.path}: {error.strerror}. Mend that, and the search goes on.") from None

    def _read(self) -> None:
        with self._naming_faults():
            lines = self.path.read_bytes().split(b"\n")[:-1]
        header = None
        with suppress(ValueError, IndexError):
            header = json.loads(lines[0])
        if isinstance(header, dict) and header.get("ritorno_search_format", FORMAT) != FORMAT:
            raise DataError(f"{self.path} was written by a newer Ritorno. Upgrade to go on, or delete it.")
        if header != self._header:
            moved = set_aside(self.path)
            log.warning("The search starts anew: %s is of other weights, data or settings.", moved)
            return
        self._sound_bytes = len(lines[0]) + 1
        with suppress(ValueError, TypeError):
            for line in lines[1:]:
                result = Decoded(**json.loads(line))
                self.results[result.position] = result
                self._sound_bytes += len(line) + 1
        log.info("Going on after the %d sequences in %s", len(self.results), self.path)


@contextmanager
def journal_of(output: Path, fingerprint: str) -> Iterator[Journal]:
    """Its file is deleted if the block ends well."""
    with sole_writer(output, "search_output_file"):
        yield (journal := Journal(output, fingerprint))
        for path in journal.path, lock_path(output):
            path.unlink(missing_ok=True)


def weights_checksum(model: ModelRunner) -> int:
    checksum = 0
    for value in model.torch_module.state_dict().values():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            checksum = zlib.crc32(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
