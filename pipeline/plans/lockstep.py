"""Lingvo's packing: a few examples open a row each, and the rest go by first fit."""

import numpy as np

from pipeline.columns.spans import offsets_of, span_indices

_STRIDE = 16  # Steps between looks at how many rows are open.


def spread_first_fit(
    lengths: np.ndarray, widths: tuple[int, int], sizes: np.ndarray, spread: int
) -> np.ndarray:
    """The row of each example within its group, where group g is the next `sizes[g]` examples.

    The first `spread` of a group open a row each. Every later one goes to the lowest row with
    room for both of its `lengths[example]`, which must fit an empty row.
    """
    # Within a group each choice depends on the last, so the groups advance side by side instead.
    steps, groups = int(sizes.max(initial=0)), len(sizes)
    spread = min(spread, steps)
    # One integer holds the room of both columns, each under a bit that going below 0 clears.
    shift = max(widths).bit_length() + 1
    dtype = np.int32 if 2 * shift < 32 else np.int64
    guards = (1 << shift - 1) * ((1 << shift) + 1)
    places = span_indices(0, sizes) * groups + np.repeat(np.arange(groups), sizes)
    needs = np.zeros((steps, groups), dtype)
    needs.reshape(-1)[places] = lengths[:, 0] << shift | lengths[:, 1]
    room = np.full((groups, steps), guards | widths[0] << shift | widths[1], dtype)
    room[:, :spread] -= needs[:spread].T
    rows = np.empty((steps, groups), np.intp)
    rows[:spread] = np.arange(spread)[:, None]

    flat_room, firsts, opened = room.reshape(-1), offsets_of(np.full(groups, steps))[:-1], spread
    for start in range(spread, steps, _STRIDE):
        stop = min(start + _STRIDE, steps)
        reachable = room[:, : opened + stop - start]
        left = np.empty_like(reachable)
        for need, chosen in zip(needs[start:stop], rows[start:stop], strict=True):
            np.subtract(reachable, need[:, None], out=left)
            left &= guards
            left.argmax(axis=1, out=chosen)  # There is always an empty row, which fits.
            flat_room[firsts + chosen] -= need
        opened = max(opened, int(rows[start:stop].max()) + 1)
    return rows.reshape(-1)[places]
