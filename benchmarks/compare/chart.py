"""Draws the drain rates and the effects applied twice."""

import statistics

from matplotlib import rcParams
from matplotlib.figure import Figure

from .sections import DRAIN

PANELS = (DRAIN, "Effects applied twice")


def draw(figures, path):
    panels = [measure for measure in PANELS if measure in figures.samples]
    if not panels:
        return False
    rcParams["font.size"] = 9
    figure = Figure(figsize=(4.8 * len(panels), 2.6), layout="constrained")
    for axes, measure in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        rows = sorted(figures.samples[measure].items(), key=lambda row: statistics.median(row[1]))
        medians = [statistics.median(samples) for _, samples in rows]
        ranges = [
            [median - min(samples) for median, (_, samples) in zip(medians, rows, strict=True)],
            [max(samples) - median for median, (_, samples) in zip(medians, rows, strict=True)],
        ]
        colours = ["#2a7f62" if who.startswith("Onceproof") else "#9aa5b1" for who, _ in rows]
        bars = axes.barh([who for who, _ in rows], medians, xerr=ranges, color=colours)
        axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
        axes.set_title(measure if measure == DRAIN else f"{measure} under SIGKILL", loc="left")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
    return True
