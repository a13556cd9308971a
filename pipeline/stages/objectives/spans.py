"""T5's span corruption (arXiv:1910.10683).

ids:     a b c d e f g EOS
inputs:  a b <0> e <1> EOS
targets: <0> c d <1> f g EOS
"""

from dataclasses import dataclass

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.hashing import scramble, token_keys
from pipeline.columns.layout.gather import SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.segments import Segments
from pipeline.columns.spans import copy_spans, offsets_of, span_indices
from pipeline.columns.values import Column
from pipeline.stages.objectives.base import Blame, Objective


@dataclass(frozen=True, eq=False, repr=False)
class CorruptSpans(Objective):
    name = "corrupt_spans"
    adds = ("inputs", "targets")
    keeps_column = False
    noise_density: float
    mean_noise_span_length: float
    sentinel_ids: tuple[int, ...]
    eos_id: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.noise_density < 1:
            raise ValueError(f"noise_density must lie between 0 and 1, not {self.noise_density}")
        if not 1 <= (length := self.mean_noise_span_length) < np.inf:
            raise ValueError(f"mean_noise_span_length must be at least 1, not {length}")

    def noised(self, name: str, ids: Ragged, seeds: np.ndarray, blame: Blame) -> dict[str, Ragged]:
        lengths, filled = ids.lengths.copy(), ids.lengths > 0
        if self.eos_id is not None:  # EOS is never hidden. Both results get one afterwards.
            lengths[filled] -= ids.buffer[(ids.starts + lengths - 1)[filled]] == self.eos_id
        hidden, spans = self._amounts(lengths)
        if len(over := np.flatnonzero(spans > len(self.sentinel_ids))):
            at = int(over[0])
            raise blame(
                at,
                f"the {lengths[at]} tokens of {name!r} make {spans[at]} spans, and there are only"
                f" {len(self.sentinel_ids)} sentinels. Cut long texts before corrupt_spans, as"
                f" pack({{{name!r}: 568}}, strategy='concat') does",
            )
        # Kept and hidden spans take turns, starting with a kept one.
        kept_sizes = _random_parts(lengths - hidden, spans, scramble(seeds, 1))
        hidden_sizes = np.zeros_like(kept_sizes)
        hidden_sizes[np.repeat(hidden > 0, spans)] = _random_parts(
            hidden, spans * (hidden > 0), scramble(seeds, 2)
        )
        kept_starts = offsets_of(kept_sizes + hidden_sizes)[:-1]
        kept_starts += np.repeat(ids.starts - offsets_of(lengths)[:-1], spans)
        inputs = self._joined(ids, kept_starts, kept_sizes, spans, after=hidden_sizes > 0)
        targets = self._joined(ids, kept_starts + kept_sizes, hidden_sizes, spans, before=True)
        return {"inputs": inputs, "targets": targets}

    def _amounts(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many tokens of each sequence are hidden, and in how many spans.

        As in T5, a single token is kept, and its targets are a sentinel alone.
        """
        # T5 computes in float32, which decides how a product near one half is rounded.
        hidden = np.rint(lengths.astype(np.float32) * np.float32(self.noise_density))
        hidden = np.minimum(np.maximum(hidden.astype(np.int64), 1), np.maximum(lengths - 1, 0))
        spans = np.rint(hidden.astype(np.float32) / np.float32(self.mean_noise_span_length))
        return hidden, np.minimum(np.maximum(spans.astype(np.int64), 1), lengths - hidden)

    def _joined(
        self,
        ids: Ragged,
        starts: np.ndarray,
        sizes: np.ndarray,
        spans: np.ndarray,
        *,
        before: bool = False,
        after: np.ndarray | bool = False,
    ) -> Ragged:
        """Each sequence's spans of `ids`, with a sentinel `before` or `after` them, and EOS."""
        has_eos = self.eos_id is not None
        ends, rows = offsets_of(sizes + before + after), np.arange(len(spans) + 1)
        offsets = ends[offsets_of(spans)] + has_eos * rows
        places = ends[:-1] + has_eos * np.repeat(rows[:-1], spans)
        values = np.empty(offsets[-1], np.int64 if ids.dtype == np.int64 else np.int32)
        copy_spans(ids.buffer, starts, values, places + before, sizes)
        sentinels = np.array(self.sentinel_ids)[span_indices(0, spans)]
        if before:
            values[places] = sentinels
        else:
            values[(places + sizes)[after]] = sentinels[after]
        if has_eos:
            values[offsets[1:] - 1] = self.eos_id
        return Ragged(values, offsets)

    def in_rows(
        self, name: str, new: Ragged, rows: Column, segments: Segments
    ) -> dict[str, Column]:
        """The results lie end to end with no padding, so the rows now differ in length."""
        offsets = new.offsets[np.searchsorted(segments.rows, np.arange(len(rows) + 1))]
        columns = {
            name: new.values,
            name + SEGMENT_IDS: np.repeat(segments.numbers.astype(np.int32), new.lengths),
            name + SEGMENT_POS: span_indices(0, new.lengths).astype(np.int32),
        }
        return {each: Ragged(values, offsets) for each, values in columns.items()}


def _random_parts(totals: np.ndarray, parts: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Cuts each total into so many sizes of at least 1. All ways to do so are equally likely."""
    offsets, cuts = offsets_of(totals), np.maximum(parts - 1, 0)
    begins_part = np.zeros(offsets[-1] + 1, bool)
    begins_part[offsets] = True
    # Floyd's sampling picks the cuts with one draw each, where a shuffle needs one for each token:
    # cut k lands anywhere up to its own limit, or on that limit if the place is taken already.
    limits = span_indices(totals - cuts, cuts)
    drawn = (scramble(token_keys(seeds, cuts)) % limits.view(np.uint64)).view(np.int64) + 1
    bases = np.repeat(offsets[:-1], cuts)
    drawn, limits, firsts = drawn + bases, limits + bases, offsets_of(cuts)[:-1]
    for number in range(cuts.max(initial=0)):
        at = firsts[cuts > number] + number
        begins_part[np.where(begins_part[drawn[at]], limits[at], drawn[at])] = True
    return np.diff(np.flatnonzero(begins_part))
