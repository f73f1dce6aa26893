"""Heat maps: two swept keys, a needle's length and depth, and each run by category and by turn."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.analysis.breakdown import (
    Breakdown,
    Dimension,
    benchmark_metrics,
    break_down,
    facets_of,
    has_needles,
    in_order,
    swept_dimensions,
)
from harness.analysis.measures import main_measure
from harness.analysis.number_formats import Show, metric_format, nats, significant
from harness.analysis.results import Results
from harness.tasks.haystack import DEPTH, LENGTH, NOT_RULER
from harness.views.charts.base import (
    KL_LABEL,
    MOST_PANELS,
    MOST_ROWS,
    Chart,
    Style,
    axes_grid,
    facets_note,
    labelled,
    overflow_note,
    short_labels,
    some_runs,
)
from harness.views.display import paragraph

_MOST_COLUMNS = 12  # of one panel; further ones go into another below it
_MOST_SIDE_BY_SIDE = 3
_ROW_HEIGHT = 0.24
_TITLE_LINE_HEIGHT = 0.13
_LINE_CHARACTERS = 60

_Panels = list[tuple[str, pd.DataFrame]]
_ANSWER_LOSS = "Mean loss of each run's own answers, nats"
_NO_VALUE = "does not apply"
_MOST_GROUPS = 72  # MMLU has 57 subjects


@dataclass(frozen=True)
class _Metric:
    column: str
    title: str
    show: Show


def two_keys(results: Results) -> Iterator[Chart]:
    name = main_measure(results) or "mean_nll"
    if results.comparison["kl"].notna().sum() > 1 and results.recall.empty and not has_needles(results.runs):
        name = "kl"
    table = results.standings.comparison if name == "kl" else results.summary
    rows = table.dropna(subset=name)
    run_ids = list(rows["run_id"])
    # A seed only repeats a setting, so it is the last choice.
    pairs = itertools.combinations(swept_dimensions(results, with_seeds=True), 2)
    pair = next((pair for pair in pairs if _are_crossed(*pair, run_ids)), None)
    if pair is None or len(results.speed):
        return
    found = break_down(results, name, [one.name for one in pair])
    keys = {one.name: [one.of_run(run_id) for run_id in run_ids] for one in (*pair, *found.added)}
    data = labelled(results, rows[["run_id"]].assign(**keys, **{name: rows[name]}))
    unit = _ANSWER_LOSS if name == "mean_nll" else f"Mean {found.measure.title}"
    grids, rest = _grids(found)
    caption = paragraph(f"{unit}.", *found.notes, rest)
    title = f"{pair[0].name} against {pair[1].name}"
    yield heat_map("two_keys", title, caption, data, grids, found.measure.show, unit)


def needles_by_depth(results: Results) -> Iterator[Chart]:
    if not has_needles(results.runs) or "accuracy" not in results.metric_kinds:
        return
    found = break_down(results, "accuracy", [f"meta.{DEPTH}", f"meta.{LENGTH}"])
    grids, rest = _grids(found)
    grids = {title: grid.rename_axis(index="Depth", columns="Length, tokens") for title, grid in grids.items()}
    counts = sorted({group.count for group in found.groups})
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    basis = f"The number of answers behind a cell is {span}."
    tasks = results.brief_turns["category"].nunique()
    pooled = f"Each cell pools the {tasks} tasks." if tasks > 1 else ""
    caption = paragraph(
        "Depth 0 is the start of the text, and 1 its end.", basis, pooled, *found.notes, rest, NOT_RULER
    )
    title = "Needles found, by length and depth"
    yield heat_map("needles_by_depth", title, caption, found.table, grids, found.measure.show, "Needles found")


def by_category_and_turn(results: Results) -> Iterator[Chart]:
    turns, metric = _by_turn(results)
    # Within one long conversation, a turn's place in it would pass for its category's doing.
    streams = [run.run_id for run in results.runs if run.spec.prompts.conversation == "continuous"]
    turns = turns[~turns["run_id"].isin(streams)]
    turns = turns.assign(total=turns[metric.column] * turns["tokens"])
    for column in ("category", "turn"):
        if turns[column].nunique() < 2:
            continue
        groups = turns.assign(category=turns["category"].fillna("(none)")).groupby(["run_id", column])
        data = groups.agg(turns=("total", "size"), tokens=("tokens", "sum"), total=("total", "sum"))
        data[metric.column] = data.pop("total") / data["tokens"]
        data = labelled(results, data.reset_index())
        if metric.column not in ("kl", "nll"):  # each turn counts once
            data = data.drop(columns="tokens")
        shown, rest = some_runs(results, data, MOST_ROWS)
        grid = data.pivot_table(metric.column, "run_id", column).reindex(shown).rename(index=results.labels)
        grid = grid.rename_axis(index=None, columns="turn within its prompt, from 0" if column == "turn" else column)
        caption = paragraph(
            f"{metric.title}. A cell may rest on few turns; the data file counts them.",
            rest,
            results.standings.rounding_note(metric.column),
            "Runs that are one long conversation are left out." if streams else "",
            overflow_note(len(grid.columns), _MOST_GROUPS),
        )
        grid = grid.iloc[:, :_MOST_GROUPS]
        # Many long names read better down the side.
        is_turned = column == "category" and len(grid.columns) > max(len(grid), 6)
        grids = {"": grid.T if is_turned else grid}
        yield heat_map(f"by_{column}", f"Results by {column}", caption, data, grids, metric.show, metric.title)


def heat_map(
    name: str, title: str, caption: str, data: pd.DataFrame, grids: Mapping[str, pd.DataFrame], show: Show, unit: str
) -> Chart:
    """`grids` are the panels by their titles, all on one colour scale. `unit` says what their figures are."""
    panels = [
        (heading, grid.iloc[:, start : start + _MOST_COLUMNS])
        for heading, grid in grids.items()
        for start in range(0, len(grid.columns), _MOST_COLUMNS)
    ]
    widest = max(len(grid.columns) for _, grid in panels)
    across = max(1, min(len(panels), _MOST_SIDE_BY_SIDE, _MOST_COLUMNS // widest))
    tallest = max(_ROW_HEIGHT * len(grid) + _slant_height(grid, across) for _, grid in panels)
    title_breaks = max(heading.count("\n") for heading in _titles(panels, across))
    height = 0.4 + math.ceil(len(panels) / across) * (0.75 + tallest + _TITLE_LINE_HEIGHT * title_breaks)
    return Chart(name, title, caption, data, partial(_draw, panels, across, show, unit), height)


def _are_crossed(one: Dimension, other: Dimension, run_ids: Sequence[str]) -> bool:
    """Tells whether two keys vary independently, and not only because one follows from the other."""
    firsts, seconds = (list(map(dimension.of_run, run_ids)) for dimension in (one, other))
    has_values = min(len(set(values) - {None}) for values in (firsts, seconds)) > 1
    return has_values and len(set(zip(firsts, seconds, strict=True))) > max(len(set(firsts)), len(set(seconds)))


def _grids(found: Breakdown) -> tuple[Mapping[str, pd.DataFrame], str]:
    """A grid for each value of the keys that are on neither axis, and what the caption must say of these panels."""
    orders = []
    for one in found.asked:
        values = [group.place[one.name] for group in found.groups]
        is_lacking = None in values and not one.is_moot_where_missing
        orders.append([*in_order(values), *([None] if is_lacking else [])])
    rows, columns = (
        pd.Index([_NO_VALUE if value is None else one.show(value) for value in order], name=one.name)
        for one, order in zip(found.asked, orders, strict=True)
    )
    grids = {}
    for title, groups in facets_of(found.groups, found.added).items():
        grid = pd.DataFrame(index=rows, columns=columns, dtype=float)
        for group in groups:
            places = [group.place[one.name] for one in found.asked]
            spans = [
                [order.index(place)] if place in order else range(len(order))
                for place, order in zip(places, orders, strict=True)
            ]
            for row, column in itertools.product(*spans):
                grid.iat[row, column] = group.estimate.value
        grids[title] = grid
    note = paragraph(facets_note(found.added), overflow_note(len(grids), MOST_PANELS))
    return dict(itertools.islice(grids.items(), MOST_PANELS)), note


def _by_turn(results: Results) -> tuple[pd.DataFrame, _Metric]:
    """Each turn's KL, or else its main metric, or else its loss. `tokens` is the turn's weight."""
    turns = results.paired_turns.dropna(subset="kl")
    if len(turns) and not benchmark_metrics(results):
        weights = turns["paired_tokens"] - turns["past_context_tokens"]
        return turns.assign(tokens=weights), _Metric("kl", KL_LABEL, nats)
    turns = results.brief_turns[["run_id", "category", "turn"]]
    name = results.main_metric
    if name is not None:
        values = np.concatenate([metrics.column(name) for metrics in results.run_metrics])
        metric = _Metric(name, f"Mean {name}", metric_format(results.metric_kinds[name]))
        return turns.assign(**{name: values}, tokens=1).dropna(subset=name), metric
    tokens = [turn.tokens for run in results.runs for turn in run.turns]
    finite_losses = ([nll for nll in columns.nll if not math.isnan(nll)] for columns in tokens)
    turns = turns.assign(nll=[fmean(losses or [math.nan]) for losses in finite_losses], tokens=list(map(len, tokens)))
    title = "Mean loss, nats" if results.summary["scored_tokens"].any() else _ANSWER_LOSS
    return turns[turns["tokens"] > 0], _Metric("nll", title, significant)


def _slant_height(grid: pd.DataFrame, across: int) -> float:
    """The room that the columns' names take where they have to be slanted, and 0 where they do not."""
    longest = max(map(len, short_labels(grid.columns)))
    return 0.048 * longest if longest * len(grid.columns) * across > _LINE_CHARACTERS else 0.0


def _titles(panels: _Panels, across: int) -> list[str]:
    titles = short_labels(title for title, _ in panels)
    return [textwrap.fill(title, _LINE_CHARACTERS // across, break_long_words=False) for title in titles]


def _draw(panels: _Panels, across: int, show: Show, unit: str, figure: Figure) -> None:
    values = np.ma.masked_invalid(np.concatenate([grid.to_numpy(float).ravel() for _, grid in panels]))
    limits = (min(0, values.min()), values.max() + 1e-6)
    places = axes_grid(figure, len(panels), across)
    titles = _titles(panels, across)
    for number, (axes, (_, grid)) in enumerate(zip(places, panels, strict=True)):
        _draw_cells(axes, grid, limits, show)
        slant: Style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        names = short_labels(grid.columns)
        axes.set_xticks(np.arange(len(names)) + 0.5, names, **(slant if _slant_height(grid, across) else {}))
        axes.set_yticks(np.arange(len(grid)) + 0.5, short_labels(grid.index))
        axes.set(xlabel=grid.columns.name, ylabel=None if number % across else grid.index.name)
        axes.set(ylim=(len(grid), 0), frame_on=False)
        axes.tick_params(length=0, labelleft=number % across == 0)
        axes.set_title(titles[number], loc="left", fontsize=8)
        axes.grid(False)
    figure.suptitle(unit, fontsize=8.5)


def _draw_cells(axes: Axes, grid: pd.DataFrame, limits: tuple[float, float], show: Show) -> None:
    low, high = limits
    values = np.ma.masked_invalid(grid.to_numpy(dtype=float))
    axes.pcolormesh(values, cmap="Blues", vmin=low, vmax=high, edgecolors="white", linewidth=1)
    for (row, column), value in np.ndenumerate(values.filled(np.nan)):
        if np.isfinite(value):
            colour = "white" if value > low + 0.55 * (high - low) else "black"
            text = axes.text(column + 0.5, row + 0.5, show(value), ha="center", va="center", color=colour, fontsize=7.5)
            text.set_in_layout(False)
