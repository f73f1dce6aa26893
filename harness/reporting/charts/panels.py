"""Lays a chart out as panels with common axes, and shares runs out among them where one would be too crowded."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.reporting.charts.base import BLACK, HEIGHT, MOST_LINES, PALETTE, Style, line_styles, nth_style, some_runs
from harness.reporting.charts.labels import short_labels
from harness.results.breakdown.dimensions import Dimension, swept_dimensions
from harness.results.collection import Results

MOST_PANELS = 24
_ROW_HEIGHT = 1.75
_TITLE_CHARACTERS = 84  # across the whole figure


@dataclass(frozen=True)
class Panel:
    title: str
    styles: Mapping[str, Style]  # of each run's line, by run_id


def _shape(count: int) -> tuple[int, int]:
    columns = min(count, 2 if count == 4 else 3)
    return math.ceil(count / columns), columns


def panels_height(count: int) -> float:
    return HEIGHT if count == 1 else 1.2 + _ROW_HEIGHT * _shape(count)[0]


def panel_axes(figure: Figure, titles: Sequence[str], x_label: str, y_label: str) -> list[Axes]:
    rows, columns = _shape(len(titles))
    grid = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flat)
    for spare in grid[len(titles) :]:
        spare.remove()
    for number, (axes, title) in enumerate(zip(grid, short_labels(titles), strict=False)):
        axes.set_title(textwrap.fill(title, _TITLE_CHARACTERS // columns), loc="left", fontsize=8)
        if number + columns >= len(titles):
            axes.tick_params(labelbottom=True)
    if columns == 1:
        grid[0].set_xlabel(x_label)
    else:
        figure.supxlabel(x_label, fontsize="medium")
    if rows == 1:
        grid[0].set_ylabel(y_label)
    else:
        figure.supylabel(y_label, fontsize="medium")
    return grid[: len(titles)]


def run_panels(results: Results, run_ids: Sequence[str]) -> tuple[list[Panel], str]:
    """Gives each run a line in some panel, and a sentence about any that are left out."""
    if len(run_ids) <= MOST_LINES:
        return [Panel("", line_styles(results, run_ids))], ""
    baseline_of = {pair.run.run_id: pair.baseline.run_id for pair in results.pairs}
    baselines = set(baseline_of.values()) & set(run_ids)
    others = [run_id for run_id in run_ids if run_id not in baselines]
    swept = swept_dimensions(results, with_seeds=True)
    # The last keys tell lines apart, as many of them as the colours allow, and the first ones the panels.
    split = next(at for at in range(len(swept) + 1) if len({_words(swept[at:], one) for one in others}) <= len(PALETTE))
    members = defaultdict(list)
    for run_id in others:
        members[_words(swept[:split], run_id)].append(run_id)
    lines = {run_id: _words(swept[split:], run_id) for run_id in others}
    are_told_apart = all(len({lines[one] for one in group}) == len(group) for group in members.values())
    if len(members) > MOST_PANELS or not are_told_apart:
        shown, rest = some_runs(results, run_ids, MOST_LINES)
        return [Panel("", line_styles(results, shown))], rest

    names = list(dict.fromkeys(lines.values()))
    looks = {names[number]: nth_style(number, label) for number, label in enumerate(short_labels(names))}
    panels = []
    for title, group in members.items():
        panel_baselines = dict.fromkeys(baseline_of[one] for one in group if baseline_of.get(one) in baselines)
        styles = {one: {"color": BLACK, "linestyle": "-", "label": "baseline"} for one in panel_baselines}
        panels.append(Panel(title, styles | {one: looks[lines[one]] for one in group}))
    return panels, ""


def _words(dimensions: Sequence[Dimension], run_id: str) -> str:
    return " ".join(one.words(one.of_run(run_id)) for one in dimensions if one.of_run(run_id) is not None)
