"""Charts of `task=speed`: time and memory against the context's length, the batch size and the budget."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.analysis.labels import pooled_labels
from harness.analysis.results import Results
from harness.analysis.tables import SPEED_COLUMNS
from harness.tasks.speed import MEASURED
from harness.views.charts.base import MARKERS, MOST_LINES, Chart, Style, labelled, line_styles, log_scale, short_labels
from harness.views.speed import common_length


class _Panel(NamedTuple):
    column: str
    title: str
    scale: float


class _Axis(NamedTuple):
    name: str
    column: str
    title: str
    label: str
    key: str | None = None  # the setting that varies along it


_PANELS = (
    _Panel("token_s", "Time per token, ms", 1e3),
    _Panel("ttft_s", "Time to first token, s", 1),
    _Panel("throughput_tokens_per_s", "Throughput, tokens a second", 1),
    _Panel("cache_bytes", "Cache of one row, MB", 1e-6),
    _Panel("peak_memory_bytes", "Peak memory, MB", 1e-6),
)
_AXES = (
    _Axis("speed_by_context", "context_tokens", "Speed and memory by context length", "Context, tokens"),
    _Axis("speed_by_batch_size", "batch_size", "Speed and memory by batch size", "Batch size", "runner.batch_size"),
    _Axis("speed_by_budget", "budget", "Speed and memory by budget", "Budget, tokens", "cache.budget"),
)


def speed_curves(results: Results) -> Iterator[Chart]:
    if not (results.speed["status"] == MEASURED).any():
        return
    table = labelled(results, results.speed[["run_id", *(column.name for column in SPEED_COLUMNS)]])
    table["budget"] = table["run_id"].map({run.run_id: run.spec.budget for run in results.runs})
    for axis in _AXES:
        labels = pooled_labels((run, [axis.key] if axis.key else []) for run in results.runs)
        line_of = {run.run_id: label for run, label in zip(results.runs, labels, strict=True)}
        data = table.assign(line=table["run_id"].map(line_of))
        drawn = data[data["status"] == MEASURED].dropna(subset=axis.column)
        caption = "Points are medians of the repeats, and bars are 95% intervals."
        if axis.key and drawn[axis.column].nunique() < 2:
            continue
        length = common_length(drawn)
        at_length = drawn[drawn["context_tokens"] == length]
        if axis.key:
            drawn = at_length
            caption += f" The context is {length:,} tokens."
        if (data["status"] != MEASURED).any():
            caption += " A case that did not fit has no point."
        # The headline names the fastest and the slowest.
        by_time = at_length.sort_values("token_s")
        lines = list(dict.fromkeys([*by_time["line"].iloc[[0, -1]], *drawn["line"]]))
        if len(lines) > MOST_LINES:
            caption += f" {MOST_LINES} of {len(lines)} lines are drawn, with the fastest and the slowest."
            caption += " The data file has them all."
        drawn = drawn[drawn["line"].isin(lines[:MOST_LINES])]
        yield Chart(axis.name, axis.title, caption, data, partial(_draw, results, axis, drawn), height=4.4)


def _draw(results: Results, axis: _Axis, data: pd.DataFrame, figure: Figure) -> None:
    *grid, spare = figure.subplots(2, 3).flat
    firsts = data.drop_duplicates("line")
    styles = line_styles(results, list(firsts["run_id"]))
    for panel, axes in zip(_PANELS, grid, strict=True):
        for number, (line, run_id) in enumerate(zip(firsts["line"], firsts["run_id"], strict=True)):
            style = styles[run_id] | {"marker": MARKERS[number % len(MARKERS)]}
            _draw_line(axes, data[data["line"] == line].sort_values(axis.column), axis, panel, style)
        _set_scales(axes, data, axis, panel)
    spare.axis("off")
    spare.legend(grid[0].get_lines(), short_labels(firsts["line"]), loc="center")


def _draw_line(axes: Axes, points: pd.DataFrame, axis: _Axis, panel: _Panel, style: Style) -> None:
    if f"{panel.column}_low" in points:
        low, high = (points[panel.column + end] * panel.scale for end in ("_low", "_high"))
        axes.vlines(points[axis.column], low, high, color=style["color"], linewidth=1, alpha=0.6)
    axes.plot(points[axis.column], points[panel.column].astype(float) * panel.scale, markersize=3.5, **style)


def _set_scales(axes: Axes, data: pd.DataFrame, axis: _Axis, panel: _Panel) -> None:
    places = sorted(data[axis.column].astype(int).unique())
    log_scale(axes, "x", data[axis.column])
    axes.set_xticks(places[:: (len(places) + 4) // 5])
    axes.set_xticks([], minor=True)
    axes.tick_params(labelsize=7)
    axes.set_xlabel(axis.label)
    axes.set_title(panel.title, loc="left", fontsize=8.5)
    values = data[panel.column].astype(float) * panel.scale
    if values.max() > 10 * values.min():
        log_scale(axes, "y", values)
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
