"""What undoing escapes takes in CSV and in JSON: finding runs of them, and closing their gaps."""

import numpy as np

GAP = 0xFF  # UTF-8 has no such byte.


def closed(marked: bytearray, count: int) -> np.ndarray:
    """The bytes that are not `GAP`, of which there are about `count`."""
    # With few gaps, `replace` is three times quicker than a mask.
    if count < len(marked) // 128:
        return np.frombuffer(marked.replace(b"\xff", b""), np.uint8)
    buffer = np.frombuffer(marked, np.uint8)
    return buffer[buffer != GAP]


def runs_of(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of the runs of consecutive numbers in sorted `places`."""
    is_border = np.ones(len(places) + 1, bool)
    is_border[1:-1] = places[1:] - places[:-1] != 1
    borders = np.flatnonzero(is_border)
    return places[borders[:-1]], borders[1:] - borders[:-1]
