"""Heat maps: two swept keys, a needle's length and depth, and each run by category and by turn."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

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
    MOST_HEIGHT,
    MOST_PANELS,
    MOST_ROWS,
    WIDTH,
    Chart,
    axes_grid,
    facets_note,
    labelled,
    overflow_note,
    short_labels,
    some_runs,
)
from harness.views.display import paragraph

_MOST_SIDE_BY_SIDE = 6
# Inches. A cell that is too small for its figure still has room for its row's and its column's name.
_ROW_HEIGHT = 0.24
_CELL_WITH_FIGURE = (0.34, 0.15)
_SMALLEST_CELL = 0.105
_LETTER = 0.058
_TITLE_LINE = 0.13
_PANEL_GAP = 0.12
_KEY_WIDTH = 0.7
_NARROWEST_PANEL = 1.0

_ANSWER_LOSS = "Mean loss of each run's own answers, nats"
_NO_VALUE = "does not apply"


@dataclass(frozen=True)
class _Metric:
    column: str
    title: str
    show: Show


@dataclass(frozen=True)
class _Layout:
    """Where the panels of a heat map stand. They have the same rows and columns, which are named once."""

    grids: Mapping[str, pd.DataFrame]
    across: int
    has_figures: bool  # in its cells, or else a colour bar

    @property
    def first(self) -> pd.DataFrame:
        return next(iter(self.grids.values()))

    @cached_property
    def panel_width(self) -> float:
        margins = (
            0.45 + _LETTER * max(map(len, short_labels(self.first.index))) + (0 if self.has_figures else _KEY_WIDTH)
        )
        return (WIDTH - margins) / self.across - _PANEL_GAP

    @property
    def titles(self) -> list[str]:
        return [
            textwrap.fill(title, int(self.panel_width / _LETTER), break_long_words=False)
            for title in short_labels(self.grids)
        ]

    @property
    def upright_height(self) -> float:
        """The room that the columns' names take where they have to stand upright, and 0 where they do not."""
        longest = _LETTER * max(map(len, short_labels(self.first.columns)))
        return longest if longest + 0.06 > self.panel_width / len(self.first.columns) else 0.0

    @property
    def fits(self) -> bool:
        width, height = _CELL_WITH_FIGURE if self.has_figures else (_SMALLEST_CELL, _SMALLEST_CELL)
        longest_word = max((len(word) for title in short_labels(self.grids) for word in title.split()), default=0)
        for_title = max(_LETTER * longest_word, _NARROWEST_PANEL) if self.across > 1 else 0
        is_wide_enough = self.panel_width >= max(width * len(self.first.columns), for_title)
        return is_wide_enough and self.height(height) <= MOST_HEIGHT

    def height(self, row_height: float) -> float:
        title_lines = max(len(title.splitlines()) for title in self.titles)
        panel = row_height * len(self.first) + _TITLE_LINE * title_lines + _PANEL_GAP
        return 0.8 + self.upright_height + math.ceil(len(self.grids) / self.across) * panel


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
        )
        # Many long names read better down the side.
        is_turned = column == "category" and len(grid.columns) > max(len(grid), 6)
        grids = {"": grid.T if is_turned else grid}
        yield heat_map(f"by_{column}", f"Results by {column}", caption, data, grids, metric.show, metric.title)


def heat_map(
    name: str, title: str, caption: str, data: pd.DataFrame, grids: Mapping[str, pd.DataFrame], show: Show, unit: str
) -> Chart:
    """`grids` are the panels by their titles, all on one colour scale. `unit` says what their figures are."""
    layout = _fit_to_page(grids)
    drawn, whole = (sum(grid.size for grid in part.values()) for part in (layout.grids, grids))
    rest = f"{drawn:,} of {whole:,} cells fit on a page; the data file has them all." if drawn < whole else ""
    has_blanks = any(grid.isna().to_numpy().any() for grid in layout.grids.values())
    caption = paragraph(caption, "Darker is higher.", "A white cell has no value." if has_blanks else "", rest)
    return Chart(name, title, caption, data, partial(_draw, layout, show, unit), layout.height(_ROW_HEIGHT))


def _fit_to_page(grids: Mapping[str, pd.DataFrame]) -> _Layout:
    """Gives up the figures in the cells first, and then the last columns, panels or rows."""
    most = int(MOST_HEIGHT / _SMALLEST_CELL)
    grids = {title: grid.iloc[:most, :most] for title, grid in grids.items()}
    while True:
        for has_figures in (True, False):
            layouts = (
                _Layout(grids, across, has_figures) for across in range(1, min(len(grids), _MOST_SIDE_BY_SIDE) + 1)
            )
            fitting = [layout for layout in layouts if layout.fits]
            if fitting:
                return min(fitting, key=lambda layout: (math.ceil(len(grids) / layout.across), layout.across))
        smallest = _Layout(grids, 1, has_figures=False)
        if smallest.panel_width < _SMALLEST_CELL * len(smallest.first.columns):
            grids = {title: grid.iloc[:, :-1] for title, grid in grids.items()}
        elif len(grids) > 1:
            grids = dict(list(grids.items())[:-1])
        else:
            grids = {title: grid.iloc[:-1] for title, grid in grids.items()}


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


def _draw(layout: _Layout, show: Show, unit: str, figure: Figure) -> None:
    values = np.ma.masked_invalid(np.concatenate([grid.to_numpy(float).ravel() for grid in layout.grids.values()]))
    low, high = min(0, values.min()), values.max() + 1e-6
    shades = Normalize(low - 0.06 * (high - low), high)  # the lowest is not white, as a cell without a value is
    places = axes_grid(figure, len(layout.grids), layout.across)
    for number, (axes, title, grid) in enumerate(zip(places, layout.titles, layout.grids.values(), strict=True)):
        cells = np.ma.masked_invalid(grid.to_numpy(dtype=float))
        mesh = axes.pcolormesh(
            cells, cmap="Blues", norm=shades, edgecolors="white", linewidth=1 if layout.has_figures else 0
        )
        if layout.has_figures:
            _write_figures(axes, grid, shades, show)
        axes.set(xticks=[], yticks=[], ylim=(len(grid), 0), frame_on=False)
        if number + layout.across >= len(places):
            axes.set_xticks(
                np.arange(len(grid.columns)) + 0.5,
                short_labels(grid.columns),
                rotation=90 if layout.upright_height else 0,
            )
        if number % layout.across == 0:
            axes.set_yticks(np.arange(len(grid)) + 0.5, short_labels(grid.index))
        axes.tick_params(length=0, labelsize=7)
        axes.set_title(title, loc="left", fontsize=7.5, pad=3)
        axes.grid(False)
    if not layout.has_figures:
        key = figure.colorbar(
            mesh, ax=places, format=FuncFormatter(lambda value, _: show(value)), shrink=0.6, aspect=30
        )
        key.ax.set_ylim(low, high)
    figure.suptitle(unit, fontsize=8.5)
    for write, name in ((figure.supxlabel, layout.first.columns.name), (figure.supylabel, layout.first.index.name)):
        if name:
            write(str(name), fontsize="medium")


def _write_figures(axes: Axes, grid: pd.DataFrame, shades: Normalize, show: Show) -> None:
    for (row, column), value in np.ndenumerate(grid.to_numpy(dtype=float)):
        if np.isfinite(value):
            colour = "white" if shades(value) > 0.58 else "black"
            text = axes.text(column + 0.5, row + 0.5, show(value), ha="center", va="center", color=colour, fontsize=7)
            text.set_in_layout(False)
