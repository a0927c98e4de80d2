"""RETURNN's `Batch`: no data, but a list of which frames of which sequences go where."""

from dataclasses import dataclass, field
from typing import Any

from ritorno.compat.legacy.numbers_dict import NumbersDict


@dataclass
class BatchSeqCopyPart:
    seq_idx: int
    seq_start_frame: NumbersDict
    seq_end_frame: NumbersDict
    batch_slice: int
    batch_frame_offset: NumbersDict

    @property
    def frame_length(self) -> NumbersDict:
        return self.seq_end_frame - self.seq_start_frame


@dataclass(eq=False)
class Batch:
    """A slice is a row."""

    max_num_frames_per_slice: NumbersDict = field(default_factory=lambda: NumbersDict(0))
    num_slices: int = 0
    seqs: list[BatchSeqCopyPart] = field(default_factory=list)

    def try_sequence_as_slice(self, length: Any) -> list[Any]:
        """The width and the number of rows that one more would give."""
        return [NumbersDict.max([self.max_num_frames_per_slice, length]), self.num_slices + 1]

    def add_sequence_as_slice(self, seq_idx: int, seq_start_frame: Any, length: Any) -> None:
        self._note(seq_idx, seq_start_frame, length, self.num_slices, NumbersDict(0))
        self.max_num_frames_per_slice, self.num_slices = self.try_sequence_as_slice(length)

    def add_frames(self, seq_idx: int, seq_start_frame: Any, length: Any, frame_dim_corresponds: bool = True) -> None:
        """Append them to the first row. If the keys' frames correspond, all start after the longest."""
        width = self.max_num_frames_per_slice
        offset = NumbersDict(width.max_value()) if frame_dim_corresponds else width
        self._note(seq_idx, seq_start_frame, length, 0, offset)
        self.max_num_frames_per_slice, self.num_slices = offset + length, self.num_slices or 1

    def init_with_one_full_sequence(self, seq_idx: int, dataset: Any) -> None:
        length = dataset.get_seq_length(seq_idx)
        self.add_frames(seq_idx, length * 0, length)

    def get_all_slices_num_frames(self) -> NumbersDict:
        return self.num_slices * self.max_num_frames_per_slice

    def get_total_num_frames(self) -> Any:
        return sum(part.frame_length for part in self.seqs)

    @property
    def start_seq(self) -> int | None:
        return min((part.seq_idx for part in self.seqs), default=None)

    @property
    def end_seq(self) -> int | None:
        return max((part.seq_idx + 1 for part in self.seqs), default=None)

    def get_num_seqs(self) -> int:
        return (self.end_seq or 0) - (self.start_seq or 0)

    def _note(self, seq_idx: int, start: Any, length: Any, row: int, offset: NumbersDict) -> None:
        self.seqs.append(BatchSeqCopyPart(seq_idx, NumbersDict(start), NumbersDict(start + length), row, offset))
