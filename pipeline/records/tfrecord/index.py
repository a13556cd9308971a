"""Where each chunk of a plain TFRecord file begins.

A payload may hold bytes that look like records, so no place is known to start one until the
lengths have been followed to it from the start of the file. That is done once, as far as needed.
"""

from functools import partial

import numpy as np

from pipeline.records.tfrecord.framing import READ_BYTES, Damage, read_runs
from pipeline.sources.files.finding import File
from pipeline.sources.files.streams import Stream


class ChunkIndex:
    """Threads may share one without a lock: at worst, two of them write the same numbers."""

    def __init__(self, file: File, chunk_bytes: int, limit: int) -> None:
        self._file, self._chunk_bytes, self._limit = file, chunk_bytes, limit
        # Chunk i is the records that start in the i-th range of bytes. They end at `borders[i+1]`.
        self.borders = np.zeros(-(-file.size // chunk_bytes) + 1, np.int64)
        self.damage: Damage | None = None  # Every chunk after it is empty.
        self._known = 1

    def extend(self, border: int) -> bool:
        """Reads one more block unless `borders[border]` is known, and says whether it did."""
        if (known := self._known) > border:
            return False
        offset = int(self.borders[known - 1])
        with self._file.open() as file:
            file.seek(offset)
            stream = Stream(iter(partial(file.read, READ_BYTES), b""))
            try:
                for run in read_runs(stream, offset, READ_BYTES, self._limit):
                    found, offset = run.offset + run.borders, run.offset + int(run.borders[-1])
                    marks = np.arange(known, offset // self._chunk_bytes + 1) * self._chunk_bytes
                    if len(marks):
                        self.borders[known : known + len(marks)] = found[found.searchsorted(marks)]
                        self._known = known + len(marks)
                        return True
            except Damage as damage:
                self.damage = Damage(damage.offset, damage.cause)  # Without the frames' buffers.
        self.borders[known:] = offset
        self._known = len(self.borders)
        return True
