"""Divides a pass over a snapshot into sections, so that a reader holds only part of the index.

A section is the blocks of some pages. A small snapshot is one section. A shuffle of a large one
draws each section's pages from all over the snapshot, and then shuffles it like a small one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pipeline.columns.hashing import permutation, scramble
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.engine.stage import Request
from pipeline.snapshot.format.index import Blocks, Index
from pipeline.snapshot.place import Place

SECTION_PAGES = 128  # This is part of the order of a large snapshot's shuffle.

ChunkOrder = Callable[[Request, int], Iterator[np.ndarray]]  # See `Source.chunk_order`.


class Section(NamedTuple):
    number: int
    first_row: int  # How many rows the pass delivers before this section.
    blocks: Blocks
    rows: np.ndarray  # How many rows of each block are asked for.
    request: Request  # Each section of a shuffle has its own seed.


def sections_of(
    index: Index, request: Request, place: Place, chunk_order: ChunkOrder
) -> Iterator[Section]:
    """The sections of a pass, from the one that holds `place` or shortly before it."""
    if not index.is_large:
        blocks = index.all_blocks()
        yield Section(0, 0, blocks, _rows_asked_for(index, blocks, request.chunks), request)
        return
    pages, chunks = _pages_with(index, request.chunks), request.chunks
    count = -(-len(pages) // SECTION_PAGES)

    def start_of(number: int) -> int:
        return number * len(pages) // count  # Equal sizes leave no small section at the end.

    def rows_before(number: int) -> int:
        return int(index.pages(np.array([start_of(number)]))["first_row"][0])

    first, first_row = place.section
    if request.shuffle_seed is None and chunks is None and place.row:
        first = bisect_right(range(count), place.row, key=rows_before) - 1
        first_row = rows_before(first)
    for number in range(first, count):
        request.workers.check()
        order = chunk_order(request._replace(chunks=pages), start_of(number))
        entries = index.pages(np.sort(_first(order, start_of(number + 1) - start_of(number))))
        rows = int(entries["rows"].sum())
        if chunks is not None or first_row + rows > place.row:
            blocks = index.blocks_of(entries)
            asked_for = _rows_asked_for(index, blocks, chunks)
            yield Section(number, first_row, blocks, asked_for, _reseeded(request, number))
            rows = int(asked_for.sum())
        first_row += rows


def _pages_with(index: Index, chunks: range | None) -> range:
    if chunks is None:
        return range(index.num_pages)
    if not chunks:
        return range(0)
    first, last = (index.page_with("first_chunk", chunks[end]) for end in (0, -1))
    return range(first, last + 1)


def _first(pieces: Iterator[np.ndarray], count: int) -> np.ndarray:
    numbers = next(pieces)
    while len(numbers) < count:
        numbers = np.concatenate([numbers, next(pieces)])
    return numbers[:count]


def _reseeded(request: Request, section: int) -> Request:
    if request.shuffle_seed is None:
        return request
    return request._replace(shuffle_seed=int(scramble(np.array(section), request.shuffle_seed)[0]))


def _rows_asked_for(index: Index, blocks: Blocks, chunks: range | None) -> np.ndarray:
    """How many rows of each block lie in these chunks."""
    rows = blocks.entries["rows"].astype(np.int64)
    if chunks is None:
        return rows

    def below(limits: np.ndarray) -> np.ndarray:
        return np.clip(-((chunks.start - limits) // chunks.step), 0, len(chunks))

    firsts, size = blocks.entries["first_chunk"], index.chunk_rows
    ends = firsts + index.chunks_in(rows)
    has_last = below(ends) - below(ends - 1)  # A block's last chunk may be short.
    return (below(ends) - below(firsts)) * size - has_last * (-rows % size)


def chosen_rows(index: Index, entries: np.ndarray, request: Request, group: int) -> np.ndarray:
    """Which rows of a group of blocks are asked for, in the order asked for."""
    counts, borders = index.chunks_in(entries["rows"]), offsets_of(entries["rows"])
    within = span_indices(0, counts)
    starts = np.repeat(borders[:-1], counts) + within * index.chunk_rows
    lengths, picks = np.diff(starts, append=borders[-1]), np.arange(len(starts))
    if request.shuffle_seed is not None:
        picks = permutation(len(starts), request.shuffle_seed, request.order_epoch, -1 - group)
    if (wanted := request.chunks) is not None:
        chunks = (np.repeat(entries["first_chunk"], counts) + within)[picks] - wanted.start
        inside = (chunks >= 0) & (chunks < len(wanted) * wanted.step)
        picks = picks[inside & (chunks % wanted.step == 0)]
    return span_indices(starts[picks], lengths[picks])
