"""Results as a bar chart: one panel per scenario, each model scaled to its fastest engine."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from compare.lib.results import Row, engines, sections

_COLOURS = ("#1f6feb", "#b8c0c9", "#6e7781")


def draw(rows: list[Row], path: Path) -> None:
    colours = dict(zip(engines(rows), _COLOURS, strict=False))
    panels = sections(rows)
    heights = [len(section) for section in panels.values()]
    figure = Figure((7.5, 0.7 + 0.55 * (len(rows) + len(panels))), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, ((scenario, conditions), section) in zip(grid.flat, panels.items(), strict=True):
        unit = "seconds, less is better" if scenario.is_duration else "tokens/s"
        axes.set_title(f"{scenario.title} ({unit})", loc="left", fontsize=10, weight="bold")
        axes.set_xlabel(conditions, loc="right", fontsize=7, color="#57606a")
        _draw_panel(axes, section, colours)
    legend = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=3, frameon=False)
    # Text stays text and ids are fixed, so the file is small and changes only with the results.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, rows: list[Row], colours: dict[str, str]) -> None:
    thickness = 0.8 / len(colours)
    for index, row in enumerate(rows):
        best = row.best()
        longest = max(sample.value for sample in best.values())
        for slot, (name, colour) in enumerate(colours.items()):
            if name in best:
                value = best[name].value
                centre = index - 0.4 + (slot + 0.5) * thickness
                bar = axes.barh(centre, value / longest, thickness, color=colour)
                axes.bar_label(bar, [f"{value:,.1f}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.model for row in rows], fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.1), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
