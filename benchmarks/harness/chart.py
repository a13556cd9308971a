"""A bar for each timed comparison: how many times quicker than the peer we are."""

from pathlib import Path

from benchmarks.harness.report import Comparison, times

_AHEAD, _BEHIND, _INK = "#2f6fb0", "#c8553d", "#222222"


def draw(comparisons: list[Comparison], path: Path) -> None:
    # Rates only: fill and memory differ by percents, which this scale would not show.
    bars = [(line, line.ratio) for line in comparisons if line.ratio and "/s" in line.job.unit]
    if not bars:
        return
    from matplotlib.figure import Figure

    labels: dict[int, str] = {}
    headings: list[int] = []
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    previous = None
    for line, ratio in bars:
        heading = f"{line.job.title}: {line.input}"
        if heading != previous:
            headings.append(len(labels))
            labels[len(labels)] = previous = heading
        place = len(labels)
        labels[place] = f"{line.peer}, {line.figure}"
        axes.barh(place, ratio - 1, left=1, color=_AHEAD if ratio >= 1 else _BEHIND, height=0.7)
        axes.annotate(times(ratio), (1, place), xycoords=("axes fraction", "data"), va="center")
        if line.target:
            axes.plot(line.target, place, "D", color="white", markeredgecolor=_INK, markersize=5)

    figure.set_size_inches(10, 0.9 + 0.23 * len(labels))
    axes.set_yticks([*labels], [*labels.values()], fontsize=9)
    for place in headings:
        axes.get_yticklabels()[place].set_fontweight("bold")
    axes.set_ylim(len(labels) - 0.3, -0.7)
    axes.set_xscale("log")
    ends = [end for line, ratio in bars for end in (ratio, line.target or 1, 1)]
    axes.set_xlim(min(ends) / 1.2, max(ends) * 1.2)
    axes.xaxis.set_major_formatter("{x:,g}x")
    axes.minorticks_off()
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_xlabel("Times quicker than the peer (◇ is the target)")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=130)
