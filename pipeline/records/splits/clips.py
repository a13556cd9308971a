"""Clips of consecutive frames, from records that hold one frame each."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import CHUNK, Columns, join_tables
from pipeline.columns.values import Column, object_column
from pipeline.engine.block import BLOCK_BYTES, add_counts
from pipeline.engine.facts import Kinds
from pipeline.records.proto.example import ReadingSpec
from pipeline.records.proto.features import BYTES_LIST, list_for
from pipeline.records.proto.wire import Records
from pipeline.records.splits.frames import BadFrame, FrameDecoder
from pipeline.records.tfrecord.framing import FRAME_BYTES
from pipeline.records.tfrecord.source import SeekableRecords
from pipeline.sources.base import Piece

IMAGE, FRAME_NUMBER = "image/encoded", "frame_number"

_DECODED_BYTES = 4 * BLOCK_BYTES  # About what a block's clips take.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Clips(SeekableRecords):
    """A chunk is the clips whose first frames it holds, so that they shuffle like any records."""

    name = "read_clips"
    input_frames: int
    target_frames: int
    stride: int
    frame_shape: tuple[int, ...] = field(repr=False)
    record_bytes: int = field(repr=False)  # The size of a typical frame's record.
    reading: ReadingSpec = field(repr=False)

    @property
    def _length(self) -> int:
        return self.input_frames + self.target_frames

    @property
    def _frames_per_block(self) -> int:
        decoded = prod(self.frame_shape) * self._length
        return max(1, min(_DECODED_BYTES * self.stride // decoded, BLOCK_BYTES // 128))

    @property
    def _frames_per_chunk(self) -> int:
        # A chunk is at least one clip long, so reading beyond its end at most doubles the work.
        return min(max(self._length, 8), self._frames_per_block)

    @property
    def chunk_bytes(self) -> int:
        return self._frames_per_chunk * self.record_bytes

    @property
    def chunks_per_block(self) -> int:
        by_reading = max(1, _DECODED_BYTES // self.chunk_bytes)
        return min(self._frames_per_block // self._frames_per_chunk, by_reading)

    @property
    def kinds(self) -> Kinds:
        return {
            name: "object" if list_for(feature.dtype) == BYTES_LIST and key != IMAGE else "fixed"
            for key, feature in self.reading.features.items()
            for name in _clip_columns(key)
        }

    def read(self, chunks: np.ndarray) -> Piece:
        runs = [self._with_following(run) for run in _runs(chunks)]
        table = join_tables([frames for frames, _ in runs]).gather()
        if not len(table):
            return Piece(table)
        records = Records(table["record"])
        columns = self.reading.parse(records)
        if records.first_fault:
            raise self.bad_row(table, *records.first_fault)
        numbers = np.asarray(columns[FRAME_NUMBER]).reshape(len(table))
        sizes, owned = np.array([(len(frames), own) for frames, own in runs]).T
        own = np.arange(len(table)) < np.repeat(offsets_of(sizes)[:-1] + owned, sizes)
        firsts = np.flatnonzero(own & (numbers % self.stride == 0))
        # Every frame of a clip must follow the one before it, in the file and by number.
        breaks = np.append(True, np.diff(numbers) != 1)
        breaks[offsets_of(sizes[sizes > 0])[:-1]] = True
        videos = np.append(np.cumsum(breaks), -1)
        whole = videos[firsts] == videos.take(firsts + self._length - 1, mode="clip")
        counts = {
            "filtered/short_video": int((numbers[firsts[~whole]] == 0).sum()),
            "bytes_read": int(table.lengths("record")[own].sum()) + FRAME_BYTES * int(own.sum()),
        }
        return Piece(self._clips(table, columns, firsts[whole]), add_counts(counts))

    def _with_following(self, run: np.ndarray) -> tuple[Columns, int]:
        """The run's records and then those that its last clip needs, and how many are its own."""
        more = self._length // self._frames_per_chunk + 1
        while True:
            stop = min(run[-1] + 1 + more, self.num_chunks)
            table, _, error = super().read(np.arange(run[0], stop))
            own = int((table.keys[:, CHUNK] <= run[-1]).sum())
            needed = own + self._length - 1 if own else 0
            if error and (len(table) < needed or len(table) == own):
                raise error
            if len(table) >= needed or stop == self.num_chunks:
                return table.take(slice(0, needed)), own
            more *= 2

    def _clips(self, table: Columns, columns: dict[str, Column], firsts: np.ndarray) -> Columns:
        rows = firsts[:, None] + np.arange(self._length)
        clips: dict[str, Column] = {}
        for key, column in columns.items():
            if key == IMAGE:
                used, places = np.unique(rows, return_inverse=True)
                values, index = self._decoded(table, column, used), places.reshape(rows.shape)
            else:
                values = column if isinstance(column, np.ndarray) else object_column(column)
                index = rows
            inputs, targets = _clip_columns(key)
            clips[inputs] = values.take(index[:, : self.input_frames], axis=0)
            clips[targets] = values.take(index[:, self.input_frames :], axis=0)
        return Columns(clips, table.keys[firsts])

    def _decoded(self, table: Columns, images: Any, rows: np.ndarray) -> np.ndarray:
        frames, decoder = np.empty((len(rows), *self.frame_shape), np.uint8), FrameDecoder()
        for row, encoded, frame in zip(rows.tolist(), images[rows], frames, strict=True):
            try:
                decoder.decode(encoded, frame)
            except BadFrame as error:
                raise self.bad_row(table, row, str(error)) from None
        return frames


def _runs(chunks: np.ndarray) -> list[np.ndarray]:
    return np.split(chunks, np.flatnonzero(np.diff(chunks) != 1) + 1)


def _clip_columns(key: str) -> tuple[str, str]:
    return ("inputs", "targets") if key == IMAGE else (f"input_{key}", f"target_{key}")
