"""The two kinds of source: chunks that can be read in any order, and chunks that are streams."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.hashing import permutation, scramble
from pipeline.columns.table import SALT, Columns
from pipeline.engine.block import BLOCK_BYTES, NO_COUNTS, Counts, HeldError, Step, Steps, add_counts
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.fields import SETTING
from pipeline.engine.needs import had_misfits, without_misfits
from pipeline.engine.stage import Evidence, Request, Stage

_STRATA = 4096
INTERLEAVED_STREAMS = 16
# On less, a parser's many NumPy calls spend more time handing over the GIL than working.
_JOINED_BYTES, _JOINED_PIECES = 7 * BLOCK_BYTES // 4, 32


class Piece(NamedTuple):
    """Examples read from a source, with fresh keys from `make_keys`."""

    table: Columns
    counts: Counts = NO_COUNTS
    error: Exception | None = None  # Raised after these examples, which came before it.


Parser = Callable[[], Piece]


class Joinable:
    """A parser that may take over the part of the next, if that has the same `parse` and `shared`.

    `size` is about the bytes of the part.
    """

    def __init__(
        self, parse: Callable[[Any, list[Any]], Piece], shared: Any, part: Any, size: int
    ) -> None:
        self._parse, self._shared, self._parts, self._size = parse, shared, [part], size

    def __call__(self) -> Piece:
        return self._parse(self._shared, self._parts)

    @property
    def has_room(self) -> bool:
        return self._size < _JOINED_BYTES and len(self._parts) < _JOINED_PIECES

    def take_over(self, other: Parser) -> bool:
        mine = self._parse, self._shared
        if not isinstance(other, Joinable) or (other._parse, other._shared) != mine:
            return False
        self._parts, self._size = self._parts + other._parts, self._size + other._size
        return True


def chunk_size(total: int, least: int, most: int) -> int:
    """Small enough that even a small shuffle window holds many chunks."""
    return min(max(total // 2048, least), most)


@dataclass(frozen=True, eq=False, repr=False)
class Source(Stage):
    # Release 0.3.0 took a record with a null, another type or a late key for a bad one.
    skips_misfits: bool = field(default=False, kw_only=True, repr=False, metadata=SETTING)

    @property
    @abstractmethod
    def num_chunks(self) -> int: ...

    @abstractmethod
    def locate(self, key: np.ndarray) -> str: ...

    @property
    def kinds(self) -> Kinds | None:
        """The columns, if they are known without reading."""
        return None

    def describe(self) -> Facts:
        skips_bad = getattr(self, "skip_bad", False)
        return Facts(kinds=self.kinds, skips_bad=skips_bad, input_order="any", keys_in_order=True)

    def unrevised(self) -> Stage:
        return replace(self, skips_misfits=True) if self.facts.skips_bad else self

    def has_changed(self, evidence: Evidence) -> bool:
        return had_misfits(self, evidence)

    @property
    def chunks(self) -> range:
        return range(self.num_chunks)

    def count_rows(self, chunks: range) -> int | None:
        """How many examples these chunks hold, if that is known without reading them."""
        return None

    def chunk_order(self, request: Request, done: int) -> Iterator[np.ndarray]:
        """The chunks to read after the first `done`, some thousands at a time."""
        chunks = self.chunks if request.chunks is None else request.chunks
        # A shuffle takes one chunk a round from each of many strata. Every window then spans the
        # whole source, and starting costs the same at any size.
        rounds = -(-len(chunks) // _STRATA)
        strata = -(-len(chunks) // max(rounds, 1))
        for turn in range(rounds):
            # Stratum s holds `rounds` chunks, or one fewer if it is among the last.
            whole = len(chunks) - (rounds - 1) * strata
            count = strata if turn < rounds - 1 else whole
            if done >= count:
                done -= count
                continue
            if request.shuffle_seed is None:
                picks = turn * strata + np.arange(count)
            else:
                stratum = permutation(count, request.shuffle_seed, request.order_epoch, turn)
                shift = scramble(stratum, request.shuffle_seed, request.order_epoch) >> np.uint64(2)
                first = stratum * (rounds - 1) + np.minimum(stratum, whole)
                picks = first + (shift.view(np.int64) + turn) % (rounds - (stratum >= whole))
            yield chunks.start + chunks.step * picks[done:]
            done = 0

    def deliver(self, piece: Piece, request: Request, state: Any) -> Steps:
        if self.skips_misfits:
            piece = Piece(*without_misfits(piece.table, piece.counts), piece.error)
        piece.table.keys[:, SALT] = request.epoch
        counts = add_counts(piece.counts, {"examples_read": len(piece.table)})
        table = piece.table.trimmed(counts.get("bytes_read", 0))
        yield Step(table, None if piece.error else state, counts)
        if piece.error:
            raise piece.error


class SeekableSource(Source):
    """Its state is the number of chunks read."""

    @property
    @abstractmethod
    def chunks_per_block(self) -> int:
        """How many chunks make about `BLOCK_BYTES`."""

    @abstractmethod
    def read(self, chunks: np.ndarray) -> Piece:
        """The examples of these chunks, in the order given. Runs on any thread."""

    def steps(self, request: Request, state: int | None) -> Steps:
        done, size = state or 0, self.chunks_per_block
        groups = (
            order[start : start + size]
            for order in self.chunk_order(request, done)
            for start in range(0, len(order), size)
        )
        for count, piece in request.workers.map(
            lambda group: (len(group), self.read(group)), groups, self.name
        ):
            done += count
            yield from self.deliver(piece, request, done)


class SequentialSource(Source):
    """Its state is the number of chunks opened, and the pieces read from those still open."""

    def describe(self) -> Facts:
        return super().describe()._replace(streams=True)

    @property
    def seekable(self) -> Source:
        """A seekable source of the same examples if there is one, and otherwise this source."""
        return self

    @abstractmethod
    def stream(self, request: Request, chunk: int) -> Generator[Parser, None, None]:
        """The chunk's pieces, cut at places that depend on the data alone.

        Each comes as a function that parses it, on any thread. Resuming skips them uncalled.
        """

    def steps(self, request: Request, state: Any) -> Steps:
        with closing(self._interleave(request, *(state or (0, ())))) as parsers:
            for piece, after in request.workers.map(
                lambda item: (item[0](), item[1]), _joined(parsers), self.name
            ):
                yield from self.deliver(piece, request, after)

    def _interleave(
        self, request: Request, opened: int, progress: Any
    ) -> Generator[tuple[Parser, Any], None, None]:
        width = 1 if request.shuffle_seed is None else INTERLEAVED_STREAMS
        waiting = (int(chunk) for order in self.chunk_order(request, opened) for chunk in order)
        turns = deque((chunk, read) for chunk, read in progress)
        streams: dict[int, Generator[Parser, None, None]] = {}
        try:
            while True:
                for chunk in islice(waiting, width - len(turns)):
                    turns.append((chunk, 0))
                    opened += 1
                if not turns:
                    return
                chunk, read = turns.popleft()
                if chunk not in streams:
                    streams[chunk] = self.stream(request, chunk)
                    for _ in islice(streams[chunk], read):
                        request.workers.check()
                if parser := next(streams[chunk], None):
                    turns.append((chunk, read + 1))
                    yield parser, (opened, tuple(turns))
                else:
                    del streams[chunk]
        finally:
            for stream in streams.values():
                stream.close()


def _joined(parsers: Iterator[tuple[Parser, Any]]) -> Iterator[tuple[Parser, Any]]:
    """Makes blocks of neighbouring pieces. Each parser comes with the state after it."""
    held: Joinable | None = None
    state = None
    with HeldError() as error:
        for parser, after in parsers:
            if held and held.take_over(parser):
                parser = held
            elif held:
                yield held, state
            held = parser if isinstance(parser, Joinable) and parser.has_room else None
            state = after
            if not held:
                yield parser, state
    if held:
        yield held, state
    error.release()
