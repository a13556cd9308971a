"""Seekable sources whose chunks are numbered through their files."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.sources.base import SeekableSource
from pipeline.sources.files import Files


@dataclass(frozen=True, eq=False, repr=False)
class ChunkedFiles(SeekableSource):
    """A part is a file, or files that are read side by side."""

    files: Files

    @abstractmethod
    def chunks_by_part(self) -> np.ndarray:
        """How many chunks each part has."""

    @cached_property
    def first_chunks(self) -> np.ndarray:
        return offsets_of(self.chunks_by_part())

    @property
    def num_chunks(self) -> int:
        return int(self.first_chunks[-1])

    def chunks_in(self, size: int) -> int:
        """How many chunks make about `size` bytes."""
        return max(1, size * self.num_chunks // max(1, sum(self.files.identity())))

    def part_of(self, chunks: Any) -> Any:
        return np.searchsorted(self.first_chunks, chunks, "right") - 1

    def runs_in(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Neighbouring chunks, to read in one go: their part, and their start and stop in it."""
        parts = self.part_of(chunks)
        runs = np.flatnonzero(np.r_[True, (np.diff(chunks) != 1) | (np.diff(parts) != 0)])
        starts = chunks[runs] - self.first_chunks[parts[runs]]
        return parts[runs], starts, starts + np.diff(runs, append=len(chunks))
