"""The chart of what a cache forgot: facts recalled, by how far back they lay."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from harness.analysis.columns import ENDS
from harness.analysis.results import Results
from harness.views.charts.base import (
    NAMED,
    SHADING,
    WIDTH,
    Chart,
    RunPanels,
    add_legend,
    labelled,
    panel_axes,
    panels_height,
    run_panels,
)
from harness.views.charts.scales import SIDE_BY_SIDE, budgets_of, log_scale, mark_limits, set_aside, tick_at
from harness.views.charts.styles import GREY, Style
from harness.views.display import paragraph
from harness.wording import counted

RECALL_LABEL = "Facts recalled"
# A few runs get a small figure, whose letters stay legible on a phone.
_FEW_RUNS = 4
_SMALL = {"width": 4.2, "height": 2.5}
_MARGIN = 1.25  # of the distances, at each end of the axis


def recall_by_distance(results: Results) -> Iterator[Chart]:
    if results.recall.empty:
        return
    data = labelled(results, results.recall[["run_id", "distance", "trials", *(f"accuracy{end}" for end in ENDS)]])
    panels, rest = run_panels(results, data)
    fewest, most = data["trials"].min(), data["trials"].max()
    trials = counted(most, "fact") if fewest == most else f"{fewest:,} to {most:,} facts"
    caption = paragraph(
        "The share of facts that each run recalled, by how far back they lay.",
        "The budget is how many tokens a cache may keep." if budgets_of(results, set(data["run_id"])) else "",
        f"Each point rests on {trials}, and its bar is a 95% interval.",
        SIDE_BY_SIDE,
        rest,
    )
    is_small = data["run_id"].nunique() <= _FEW_RUNS
    size = _SMALL if is_small else {"width": WIDTH, "height": panels_height(len(panels))}
    draw = partial(_draw, results, data, panels)
    yield Chart("recall_by_distance", "Facts recalled, by distance", caption, data, draw, **size)


def _draw(results: Results, data: pd.DataFrame, panels: RunPanels, figure: Figure) -> None:
    grid = panel_axes(figure, list(panels), "Tokens from the fact to the answer", RECALL_LABEL)
    distances = data["distance"]
    budgets = budgets_of(results, set(data["run_id"]))
    # A budget near the distances is in view, so that one sees on which side of it they lie.
    places = [*distances, *(size for size in budgets if distances.min() / 2 <= size <= 2 * distances.max())]
    log_scale(grid[0], "x", distances)
    grid[0].set(xlim=(min(places) / _MARGIN, max(places) * _MARGIN), ylim=(-0.06, 1.06), yticks=[0, 0.25, 0.5, 0.75, 1])
    grid[0].yaxis.set_major_formatter(PercentFormatter(1))
    is_wide = len(panels) == 1
    tick_at(grid[0], distances, most=11 if is_wide else 5)
    for axes, styles in zip(grid, panels.values(), strict=True):
        for number, (run_id, style) in enumerate(styles.items()):
            points = data[data["run_id"] == run_id]
            ends = (points["accuracy_low"], points["accuracy_high"])
            bars = axes.vlines(points["distance"], *ends, color=style["color"], linewidth=0.8, alpha=0.3)
            # Each line is thinner than the last, and all markers lie above them, so that equal runs all show.
            width = 1.1 + (3.6 if is_wide and len(styles) <= _FEW_RUNS else 0.8) * (1 - (number + 1) / len(styles))
            marks: Style = {"markersize": 6.5 if is_wide else 4.5, "markeredgecolor": "white", "markeredgewidth": 0.5}
            place = (points["distance"], points["accuracy"])
            line = axes.plot(*place, linewidth=width, gid=NAMED, **marks, **style)
            markers = axes.plot(*place, zorder=3, linewidth=0, **marks, **style)
            set_aside(axes, [bars, *line, *markers], number, len(styles), step=5.5 if is_wide else 3)
        axes.grid(False, axis="x")
        _shade_beyond_budget(axes, budgets_of(results, styles), is_named=is_wide)
    mark_limits(results, list(zip(grid, panels.values(), strict=True)))
    add_legend(figure)


def _shade_beyond_budget(axes: Axes, budgets: list[int], is_named: bool) -> None:
    """Where a panel's runs have one budget. A wide panel names both sides of it, and else the legend does."""
    left, right = axes.get_xlim()
    if len(budgets) != 1 or budgets[0] >= right:
        return
    edge = max(budgets[0], left)
    key: Style = {} if is_named else {"label": "beyond the budget", "gid": SHADING}
    axes.axvspan(edge, right, color=GREY, alpha=0.12, linewidth=0, **key)
    if is_named:
        axes.set_title("beyond the budget", loc="right", fontsize=8.5, pad=4)
        axes.set_title("within the budget" if edge > left else "", loc="left", fontsize=8.5, pad=4)
