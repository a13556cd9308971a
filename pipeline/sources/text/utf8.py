"""Which rows of a column of bytes are not text."""

from collections.abc import Callable

import numpy as np

from pipeline.columns import Bytes


def _decodes(buffer: np.ndarray) -> bool:
    if buffer[:4096].max(initial=0) < 0x80 and buffer.max(initial=0) < 0x80:
        return True
    # Decoding holds the GIL, and most text is mostly ASCII. The groups of eight bytes that are
    # not, each with the group after it, give the same verdict.
    size = len(buffer) // 8 * 8
    groups = buffer[:size].view(np.uint64)
    kept = np.empty(len(groups), bool)
    np.bitwise_and(groups, np.uint64(0x8080808080808080), out=kept, casting="unsafe")
    kept[1:] |= kept[:-1].copy()
    if np.count_nonzero(kept) < len(kept) // 2:
        buffer = np.append(groups.take(np.flatnonzero(kept)).view(np.uint8), buffer[size:])
    try:
        str(buffer.data, "utf-8")
    except UnicodeDecodeError:
        return False
    return True


def invalid_utf8_rows(column: Bytes, decodes: Callable[[np.ndarray], bool] = _decodes) -> list[int]:
    """For rows that lie end to end, or with ASCII between them. `decodes` checks their buffer."""
    if not len(buffer := column.buffer):
        return []
    # If the whole is valid and no row starts inside a character, with 10xxxxxx, each row is valid.
    if decodes(buffer) and (buffer.view(np.int8).take(column.starts, mode="wrap") >= -0x40).all():
        return []
    rows = enumerate(Bytes.tolist(column))
    return [row for row, data in rows if data.decode(errors="ignore").encode() != data]
