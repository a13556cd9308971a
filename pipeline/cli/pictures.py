"""A histogram of lengths and a packed batch, for the terminal and as an image."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import numpy as np

from pipeline.cli.terminal import has_colour, has_unicode

_BAR_CELLS = 48
_ROW_CELLS = 64
_SHADES = "█▓▒"
_COLOURS = (33, 208, 35, 170, 220, 44)  # Of the 256 that terminals have.


def histogram_lines(lengths: np.ndarray) -> list[str]:
    """A bar for each doubling of the length."""
    powers = np.frexp(np.maximum(lengths, 1) - 1)[1]
    counts, first = np.bincount(powers), int(powers.min())
    block = "█" if has_unicode() else "#"
    lines = []
    for power, count in enumerate(counts.tolist()[first:], first):
        bar = block * int(np.ceil(_BAR_CELLS * count / counts.max()))
        lines.append(f"  to {1 << power:>9,}  {bar:{_BAR_CELLS}}  {count:,}")
    return lines


def row_lines(segment_ids: np.ndarray) -> list[str]:
    """Each row as a strip in which neighbouring segments differ, and padding is dots."""
    width = segment_ids.shape[1]
    cells = segment_ids[:, ((np.arange(_ROW_CELLS) + 0.5) * width / _ROW_CELLS).astype(int)]
    shades = _SHADES if has_unicode() else "#=+"

    def strip(turn: int, segment: int, size: int) -> str:
        if segment == 0:
            return "." * size
        if has_colour():
            return f"\x1b[38;5;{_COLOURS[turn % len(_COLOURS)]}m{shades[0] * size}\x1b[0m"
        return shades[turn % len(shades)] * size

    runs = (enumerate(groupby(row)) for row in cells.tolist())
    return [
        "  " + "".join(strip(i, segment, len(list(run))) for i, (segment, run) in row)
        for row in runs
    ]


def save_image(
    path: Path,
    lengths: Mapping[str, np.ndarray],
    widths: Mapping[str, int],
    segment_ids: Mapping[str, np.ndarray],
) -> None:
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--image needs matplotlib: install the `plot` extra") from None
    figure = Figure(figsize=(11, 2.8 * len(lengths)), layout="constrained")
    grid = figure.subplots(len(lengths), 2, squeeze=False, width_ratios=(2, 3))
    colours = colormaps["tab10"].with_extremes(bad="white")
    for (histogram, rows), (name, each) in zip(grid, lengths.items(), strict=True):
        # Whole-number borders, so that no bin covers one length more than its neighbour by chance.
        top = max(int(each.max()), widths[name]) + 1
        borders = np.unique(np.geomspace(max(1, min(each.min(), top // 4)), top, 40).round())
        counts = np.histogram(np.maximum(each, 1), borders)[0]
        histogram.stairs(counts / np.diff(np.log2(borders)), borders, fill=True)
        histogram.axvline(
            widths[name], color="black", linestyle="--", label=f"rows of {widths[name]:,}"
        )
        histogram.set_xscale("log", base=2)
        histogram.locator_params("x", numticks=6)  # More would overlap.
        for axis in (histogram.xaxis, histogram.yaxis, rows.xaxis):
            axis.set_major_formatter("{x:,.7g}")
        histogram.set(xlabel="tokens", ylabel="examples per doubling")
        histogram.set_title(f"{name}: lengths", parse_math=False)
        histogram.margins(y=0.2)  # Room for the legend.
        histogram.legend(loc="upper left")
        ids = segment_ids[name]
        shown = np.ma.masked_where(ids == 0, (ids - 1) % 10)
        rows.imshow(
            shown, cmap=colours, vmin=-0.5, vmax=9.5, aspect="auto", interpolation="nearest"
        )
        rows.hlines(
            np.arange(len(ids) - 1) + 0.5, -0.5, ids.shape[1] - 0.5, color="white", linewidth=2
        )
        rows.set(xlabel="position", ylabel="row", yticks=[])
        rows.set_title(
            f"{name}: packed rows, coloured by segment; padding is white", parse_math=False
        )
    figure.savefig(path, dpi=110)
