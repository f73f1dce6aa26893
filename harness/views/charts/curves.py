"""Any figure against any key, with a line for each value of another key, and a panel for each of the rest."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.analysis import number_formats as formats
from harness.analysis.breakdown import (
    COMPRESSION_AXES,
    SETTING,
    Breakdown,
    Dimension,
    Group,
    are_numbers,
    break_down,
    facets_of,
    in_order,
    methods,
    swept_dimensions,
    unlike_between_tasks,
    usual_axis,
)
from harness.analysis.measures import Measure, is_outcome, main_measure
from harness.analysis.results import Results
from harness.analysis.timing import has_own_times, unlike_batch_limit
from harness.errors import InputError
from harness.tasks.speed import MEASURED
from harness.views.charts.base import (
    MOST_PANELS,
    NAMED,
    WIDTH,
    Chart,
    add_legend,
    axes_grid,
    facets_note,
    panel_axes,
    panels_height,
    short_labels,
    wrapped,
)
from harness.views.charts.plot_options import PlotOptions
from harness.views.charts.scales import (
    CLIPPED_BARS,
    SIDE_BY_SIDE,
    clip_bars,
    log_scale,
    scale_from_zero,
    scale_note,
    set_aside,
    tick_at,
)
from harness.views.charts.styles import PALETTE, RunStyles, Style
from harness.views.display import THROUGHPUT_NOTE, fastest_first, fills_memory, paragraph, rows_note
from harness.wording import listed

_MOST_LINES = 3 * len(PALETTE)
_MOST_NAMES = 60  # along the horizontal axis
_MOST_TICKS = 8
_SCALES: dict[formats.Show, float] = {
    formats.megabytes: 1e-6,
    formats.milliseconds: 1e3,
    formats.percent: 100,
    formats.points: 100,
}
_AXIS_TITLES = {"cache.ratio": "Share of the cache removed", "cache.budget": "Budget, tokens"}
_MEMORY = "allocated_cache_bytes"
_MEMORY_NOTE = (
    "The memory is the most that a conversation's cache occupied at an answer's end, with its unfilled pages. "
    "It is the tables' “allocated, MB”, whereas their first figure of memory counts only filled slots, at their peak."
)
_THROUGHPUT = "throughput_tokens_per_s"
_AS_USUAL = PlotOptions()


@dataclass(frozen=True)
class _Plan:
    breakdown: Breakdown
    x_title: str
    places: Sequence[Any]  # each group's place along the horizontal axis, or None where the key does not apply
    x: Dimension | None  # None where the axis is a figure of the runs
    hue: Dimension | None
    facets: Sequence[Dimension]
    options: PlotOptions = _AS_USUAL

    @property
    def values(self) -> "pd.Series[float]":
        """Each group's height, in the unit of the vertical axis."""
        return pd.Series([group.estimate.value for group in self.breakdown.groups]) * _scale(self.breakdown.measure)

    @property
    def is_kl(self) -> bool:
        return self.breakdown.measure.name in ("kl", "kl_worst_turn")

    @property
    def notes(self) -> list[str]:
        """The key to its marks."""
        groups = self.breakdown.groups
        has_bars = any(group.estimate.high > group.estimate.low for group in groups)
        notes = [CLIPPED_BARS if has_bars else "", SIDE_BY_SIDE if self.x and self.hue else ""]
        if self.x is not None and None in self.places:
            notes.append(f"A level line is a run to which {self.x.name} does not apply.")
            notes.append("The band around it is its interval." if has_bars else "")
        if self.is_kl and "y" not in self.options.log:
            notes.append(scale_note(self.values, self.values))
        return [*notes, facets_note(self.facets)]

    @property
    def names(self) -> list[Any]:
        """The values along the horizontal axis, unless they are numbers."""
        values = in_order(self.places)
        return [] if are_numbers(values) else values

    @property
    def tick_labels(self) -> list[str]:
        return short_labels(map(self.x.show, self.names)) if self.x else []

    @property
    def slant_height(self) -> float:
        """The room that the names take where they have to stand upright, and 0 where they do not."""
        longest = max(map(len, self.tick_labels), default=0)
        return 0.06 * longest if longest * len(self.names) > (24 if self.facets else 60) else 0.0


@dataclass(frozen=True)
class _ReferenceLine:
    label: str


def curves(
    results: Results,
    x: str,
    y: str,
    hue: str | None = None,
    facets: Sequence[str] = (),
    options: PlotOptions = _AS_USUAL,
    styles: RunStyles | None = None,
) -> Chart:
    """`styles` are those of the whole folder, where `results` has only some of its runs."""
    others = [name for name in (hue, *facets) if name]
    if is_outcome(results, x):
        plan, data = _against_outcome(results, x, y, others, hue is not None)
    else:
        plan = _against_key(break_down(results, y, [x, *others]), has_hue=bool(hue))
        data = plan.breakdown.table
    plan = replace(plan, options=options)
    panel_count = len(facets_of(plan.breakdown.groups, plan.facets))
    _require_readable(plan, panel_count)
    _require_logarithms(plan, x)
    title = f"{plan.breakdown.measure.name} against {x if plan.x is None else plan.x.name}"
    if plan.hue:
        title += f", by {plan.hue.name}"
    caption = paragraph(_MEMORY_NOTE if _MEMORY in (x, y) else "", plan.breakdown.caption, *plan.notes)
    height = panels_height(panel_count) + plan.slant_height
    return Chart("", title, caption, data, partial(_draw, results, styles or RunStyles(results.finished), plan), height)


def main_figures(results: Results) -> Iterator[Chart]:
    """What a paper would show first: the main metric against the swept key, and against real memory."""
    styles = RunStyles(results)
    results = results.of_quality
    name = main_measure(results)
    swept = swept_dimensions(results)
    axis = usual_axis(swept)
    if name is None or axis is None:
        return
    hue = next((one.name for one in swept if styles.colour_key and one.name == styles.colour_key.name), None)
    with suppress(InputError):  # too many panels; `plot` can show a part of such a sweep
        yield replace(curves(results, axis.name, name, hue, styles=styles), name="metric_by_key")
        if axis.name in COMPRESSION_AXES and name != "kl":
            chart = curves(results, _MEMORY, name, hue, styles=styles)
            yield replace(chart, name="metric_by_memory", title=f"{name} against cache memory")


def what_a_budget_buys(results: Results) -> Iterator[Chart]:
    """Quality, throughput and rows against the budget, side by side. Each may come from another task's runs."""
    axis = usual_axis(swept_dimensions(results))
    if axis is None or axis.name not in COMPRESSION_AXES:
        return
    by = [axis, methods(results, axis)]
    figures = list(_bought_figures(results))
    plans = []
    for part, name, _ in figures:
        with suppress(InputError):  # no run has this figure
            found = _at_one_length(part, break_down(part, name, by))
            if any(group.place[axis.name] is not None for group in found.groups):
                plans.append(_against_key(found, has_hue=True))
    panels = [(plan, *facet) for plan in plans for facet in facets_of(plan.breakdown.groups, plan.facets).items()]
    if len(plans) < 2 or len(panels) > MOST_PANELS or len(by[1].run_values) > _MOST_LINES:
        return
    names = {plan.breakdown.measure.name for plan in plans}
    notes = [note for _, name, note in figures if name in names]
    notes += [note for plan in plans for note in (*plan.breakdown.notes, *plan.notes)]
    unlike = unlike_between_tasks(results, by)
    if unlike:
        notes.append(f"The runs of task=speed differ from the others in {listed(unlike)}.")
    tables = [plan.breakdown.table for plan in plans]
    data = pd.concat(tables, ignore_index=True).groupby("run_ids", sort=False).first().reset_index()
    title = f"{listed([plan.breakdown.measure.title.partition(',')[0] for plan in plans])} against {axis.name}"
    draw = partial(_draw_side_by_side, results, panels)
    height = 0.4 + 2.1 * math.ceil(len(panels) / 3)
    yield Chart("what_a_budget_buys", title, paragraph(*dict.fromkeys(notes)), data, draw, height)


def _bought_figures(results: Results) -> Iterator[tuple[Results, str, str]]:
    """Yields the runs of each panel, its figure, and how that was measured."""
    answers = results.of_quality
    name = None if results.has_only_speed_runs else main_measure(answers)
    if name:
        yield answers, name, ""
    measured = results.speed[results.speed["status"] == MEASURED]
    if len(measured):
        timed = results.only(lambda run: run.task.measures_speed)
        length = fastest_first(measured)["context_tokens"].iloc[0]
        note = f"It is from task=speed, with prompts of {length:,} tokens, and its intervals are over repeats."
        yield timed, _THROUGHPUT, f"{THROUGHPUT_NOTE} {note}"
        if fills_memory(measured):
            yield timed, "batch_size", rows_note(measured)
    elif name in answers.metric_kinds and _were_timed_alike(answers):
        note = "The runs were timed one after another, each on its own answers and with the same limit to its batch."
        yield (
            answers,
            _THROUGHPUT,
            f"{THROUGHPUT_NOTE} {note} It leaves out the further rows that a smaller cache has room for.",
        )


def _were_timed_alike(results: Results) -> bool:
    runs = results.runs
    conditions = {(run.spec.runner.batch_size, run.used_prefix_cache, run.manifest.compute_path) for run in runs}
    return len(conditions) == 1 and all(map(has_own_times, runs)) and not unlike_batch_limit(runs)


def _at_one_length(results: Results, found: Breakdown) -> Breakdown:
    """Keeps a figure of `task=speed` to the length that the headline names."""
    if not any(one.name == "context_tokens" for one in found.added):
        return found
    length = fastest_first(results.speed[results.speed["status"] == MEASURED])["context_tokens"].iloc[0]
    groups = [group for group in found.groups if group.place["context_tokens"] == length]
    return replace(found, groups=groups, added=[one for one in found.added if one.name != "context_tokens"])


def _against_key(found: Breakdown, has_hue: bool) -> _Plan:
    axis, *others = found.asked
    places = [group.place[axis.name] for group in found.groups]
    hue = others.pop(0) if has_hue else None
    return _Plan(found, _AXIS_TITLES.get(axis.name, axis.name), places, axis, hue, [*others, *found.added])


def _against_outcome(
    results: Results, x: str, y: str, others: Sequence[str], has_hue: bool
) -> tuple[_Plan, pd.DataFrame]:
    """Plans a plot of one figure against another.

    Each setting is a point. A line joins those that differ only in the key that would usually be the axis.
    """
    if x == y:
        raise InputError(f"{x} is named twice. Give each axis a name of its own.")
    found = break_down(results, y, others)
    across = break_down(results, x, others)
    pairs = [(group, other) for group in found.groups for other in across.groups if _are_one_point(group, other)]
    if not pairs:
        raise InputError(f"No finished run has both {x} and {y}.")
    notes = list(dict.fromkeys([*found.notes, *across.notes]))
    along = usual_axis(found.added) or next((one for one in found.added if one.name == "context_tokens"), None)
    facets = [*found.asked[1 if has_hue else 0 :], *(one for one in found.added if one is not along)]
    if along is not None:
        notes.insert(0, f"Along a line, {along.name} changes.")
    points = [replace(group, place={**group.place, **other.place}) for group, other in pairs]
    found = replace(found, groups=points, notes=notes)
    places = [other.estimate.value * _scale(across.measure) for _, other in pairs]
    data = found.table
    data.insert(0, x, [other.estimate.value for _, other in pairs])
    return _Plan(found, _axis_title(across.measure), places, None, found.asked[0] if has_hue else None, facets), data


def _are_one_point(one: Group, other: Group) -> bool:
    """Tells whether two figures are of the same runs in the same place, such as at one context length."""
    if set(one.run_ids).isdisjoint(other.run_ids):
        return False
    return all(one.place[name] == other.place[name] for name in one.place.keys() & other.place.keys())


def _scale(measure: Measure) -> float:
    return _SCALES.get(measure.show, 1)


def _axis_title(measure: Measure) -> str:
    title = f"{measure.title}, %" if measure.show is formats.percent else measure.title
    return title if "_" in title else title[0].upper() + title[1:]


def _require_readable(plan: _Plan, panels: int) -> None:
    if panels > MOST_PANELS:
        names = listed([one.name for one in plan.facets])
        raise InputError(
            f"These runs differ in {names} too, which would take {panels} panels, and the limit is {MOST_PANELS}. "
            "Show one of those by --hue, or name fewer runs."
        )
    if plan.hue:
        lines = len({group.place[plan.hue.name] for group in plan.breakdown.groups})
        if lines > _MOST_LINES:
            raise InputError(f"{plan.hue.name} has {lines} values, and a plot has at most {_MOST_LINES} lines.")
    if len(plan.names) > _MOST_NAMES:
        raise InputError(f"{plan.x_title} has {len(plan.names)} values, and an axis has at most {_MOST_NAMES} names.")


def _require_logarithms(plan: _Plan, x: str) -> None:
    """A logarithmic axis would leave out, in silence, each point that it has no place for."""
    if "x" in plan.options.log and plan.names:
        raise InputError(f"--log x needs numbers, and {x} has names, such as {plan.tick_labels[-1]}.")
    figures = {"x": (x, in_order(plan.places)), "y": (plan.breakdown.measure.name, list(plan.values))}
    for axis in plan.options.log:
        name, values = figures[axis]
        if not values:
            raise InputError(f"--log {axis} needs numbers, and {name} applies to none of these runs.")
        if min(values) <= 0:
            raise InputError(f"--log {axis} needs values above 0, and {name} has {min(values):g}.")


def _draw(results: Results, run_styles: RunStyles, plan: _Plan, figure: Figure) -> None:
    options = plan.options
    panels = facets_of(plan.breakdown.groups, plan.facets)
    styles = _styles(run_styles, plan.hue, _lines(results, plan, plan.breakdown.groups))
    x_label = plan.x_title if options.xlabel is None else options.xlabel
    y_label = _axis_title(plan.breakdown.measure) if options.ylabel is None else options.ylabel
    grid = panel_axes(figure, list(panels), x_label, y_label)
    if options.title:
        figure.suptitle(wrapped(options.title, WIDTH - 0.2, 10), fontsize=10)
    for axes, groups in zip(grid, panels.values(), strict=True):
        _draw_panel(results, plan, groups, styles, axes)
    _set_horizontal_axis(grid, plan, is_narrow=bool(plan.facets))
    _set_vertical_axis(grid[0], plan)
    add_legend(figure, plan.hue.heading if plan.hue and plan.hue.name not in ("cache", SETTING) else None)


def _draw_side_by_side(results: Results, panels: Sequence[tuple[_Plan, str, list[Group]]], figure: Figure) -> None:
    """Each panel has a figure and a scale of its own. A method looks the same in all."""
    first, _, _ = panels[0]
    all_groups = [group for _, _, groups in panels for group in groups]
    styles = _styles(RunStyles(results), first.hue, _lines(results, first, all_groups))
    columns = 2 if len(panels) in (2, 4) else 3
    for axes, (plan, title, groups) in zip(axes_grid(figure, len(panels), columns), panels, strict=True):
        _draw_panel(results, plan, groups, styles, axes)
        axes.set(xlabel=plan.x_title, ylabel=_axis_title(plan.breakdown.measure))
        axes.set_title(textwrap.fill(title, 30), loc="left", fontsize=8)
        _set_horizontal_axis([axes], plan, is_narrow=True)
        _set_vertical_axis(axes, plan)
        if axes.get_yscale() == "linear" and not plan.breakdown.measure.is_metric:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])  # so that a gain is seen in proportion
            if plan.breakdown.measure.show is formats.count:
                axes.locator_params(axis="y", integer=True)
    add_legend(figure)


def _draw_panel(results: Results, plan: _Plan, groups: Sequence[Group], styles: dict[Any, Style], axes: Axes) -> None:
    names = plan.names
    place_of = {
        id(group): names.index(place) if names and place is not None else place
        for group, place in zip(plan.breakdown.groups, plan.places, strict=True)
    }
    scale = _scale(plan.breakdown.measure)
    for line, members in _lines(results, plan, groups).items():
        number = list(styles).index(line)
        # Names have no true place, so their points can stand side by side.
        shift = 0.6 * ((number + 0.5) / len(styles) - 0.5) if names else 0
        points = [(place_of[id(group)], *np.multiply(group.estimate, scale)) for group in members]
        style = styles[line] | ({"linestyle": "none"} if names else {})
        marks = _draw_line(axes, points, shift, style)
        if plan.x is not None and not names:
            set_aside(axes, marks, number, len(styles), step=2.5)


def _styles(run_styles: RunStyles, hue: Dimension | None, members: dict[Any, list[Group]]) -> dict[Any, Style]:
    lines = in_order(members)
    show = hue.show if hue else str
    labels = short_labels(line.label if isinstance(line, _ReferenceLine) else show(line) for line in lines)
    run_ids = {line: {run_id for group in members[line] for run_id in group.run_ids} for line in lines}
    # A greedy run is on every line, and has no say in how they look.
    uses = Counter(run_id for line in lines for run_id in run_ids[line])
    on_several_lines = {run_id for run_id, count in uses.items() if count > 1}
    deciding_runs = {line: (run_ids[line] - on_several_lines) or run_ids[line] for line in lines}
    styles = {line: run_styles.shared_by(deciding_runs[line]) for line in lines if isinstance(line, _ReferenceLine)}
    others = [line for line in lines if line not in styles]
    styles |= dict(zip(others, run_styles.of_lines([deciding_runs[line] for line in others]), strict=True))
    return {
        line: styles[line] | {"label": label, "gid": NAMED if label else None}
        for line, label in zip(lines, labels, strict=True)
    }


def _lines(results: Results, plan: _Plan, groups: Iterable[Group]) -> dict[Any, list[Group]]:
    """Sorts groups into lines, by their value of the hue.

    A group that has none, such as the full cache among budgets, gets a `_ReferenceLine`.
    """
    caches = {run.run_id: run.manifest.method for run in results.runs}
    hue = plan.hue
    values = in_order(group.place[hue.name] for group in plan.breakdown.groups) if hue else []
    lines: dict[Any, list[Group]] = defaultdict(list)
    for group in groups:
        value = group.place[hue.name] if hue else ""
        cache = caches[group.run_ids[0]]
        if plan.x is not None and group.place[plan.x.name] is None and value in (None, ""):
            lines[_ReferenceLine("greedy" if plan.x.is_moot_where_missing else cache)].append(group)
        elif value is None and hue and hue.is_moot_where_missing:
            for each in values:
                lines[each].append(group)
        else:
            lines[_ReferenceLine(cache) if value is None else value].append(group)
    return lines


def _draw_line(axes: Axes, points: Sequence[tuple[Any, ...]], shift: float, style: Style) -> list[Artist]:
    """Gives the marks that have a place along the horizontal axis."""
    colour = style["color"]
    for _, value, low, high in (point for point in points if point[0] is None):
        dashes = "-" if style["linestyle"] == "none" else style["linestyle"]
        level: Style = style | {"linestyle": dashes, "marker": ""}
        axes.axhline(value, linewidth=1.2, **level)
        if math.isfinite(high - low):
            axes.axhspan(low, high, color=colour, alpha=0.07, linewidth=0)
    placed = sorted(point for point in points if point[0] is not None)
    if not placed:
        return []
    places, values, lows, highs = np.array(placed, float).T
    bars = axes.vlines(places + shift, lows, highs, color=colour, linewidth=0.8, alpha=0.5)
    return [bars, *axes.plot(places + shift, values, linewidth=1.3, **style)]


def _set_horizontal_axis(grid: Sequence[Axes], plan: _Plan, is_narrow: bool) -> None:
    labels = plan.tick_labels
    if labels:
        for axes in grid:
            axes.set_xticks(range(len(labels)), labels, rotation=90 if plan.slant_height else 0)
            if plan.slant_height:  # so many names need smaller letters, and have room only below the last row
                points = 72 * WIDTH * axes.get_position().width / len(labels)
                axes.tick_params(
                    "x",
                    labelsize=np.clip(points, 5, 8),
                    labelbottom=axes.get_position().y0 == grid[-1].get_position().y0,
                )
            axes.set_xlim(-0.5, len(labels) - 0.5)
            axes.grid(False, axis="x")
        return
    values = pd.Series(in_order(plan.places), dtype=float)
    most_ticks = _MOST_TICKS // 2 if is_narrow else _MOST_TICKS
    is_geometric = len(values) > 2 and 0 < 8 * values.min() <= values.max() and values.median() < values.mean()
    if is_geometric or "x" in plan.options.log:
        log_scale(grid[0], "x", values)
    elif is_narrow:
        grid[0].locator_params(axis="x", nbins=most_ticks)
    for axes in grid:
        axes.margins(x=0.1 if is_narrow else 0.05)
    if plan.x is not None and 0 < len(values) <= most_ticks:
        tick_at(grid[0], values, most=2 * most_ticks)


def _set_vertical_axis(axes: Axes, plan: _Plan) -> None:
    measure = plan.breakdown.measure
    values = plan.values
    if "y" in plan.options.log:
        finite = values[np.isfinite(values)]
        log_scale(axes, "y", finite)
        axes.set_ylim(finite.min() / 1.5, finite.max() * 1.5)
    elif plan.is_kl:
        scale_from_zero(axes, values, values)
    elif measure.show is formats.percent:
        top = min(103, max(10, axes.get_ylim()[1]))
        axes.set_ylim(-0.03 * top, top)
    else:
        if 0 < 30 * values.min() < values.max():
            log_scale(axes, "y", values)
        if measure.name == _THROUGHPUT:
            clip_bars(axes, values)
