"""Pivoted tables: a row for each value of one key, a column for each value of another, and the best in bold."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from harness.analysis import number_formats as formats
from harness.analysis.breakdown import (
    COMPRESSION_AXES,
    SETTING,
    Breakdown,
    Dimension,
    Group,
    Place,
    benchmark_metrics,
    break_down,
    has_needles,
    place_of,
    places_in_order,
    swept_dimensions,
    usual_axis,
    values_of,
)
from harness.analysis.measures import main_measure
from harness.analysis.ranking import Order
from harness.analysis.results import Results
from harness.analysis.run_state import EVICTED_NOTHING, WITHIN_ROUNDING, evicted_nothing
from harness.analysis.standings import Contender, Verdict
from harness.errors import InputError
from harness.tasks.haystack import NOT_RULER
from harness.views.display import DisplayTable, Entry, run_by_id, value_entry
from harness.wording import listed

_MOST_COLUMNS = 60

# A column's heading, and its entry for each row's place.
_Column = tuple[str, dict[Place, Entry]]

# The page and the terminal both show these, and each column takes a ranking of its own.
_built: WeakKeyDictionary[Results, Sequence[DisplayTable]] = WeakKeyDictionary()


def pivot(
    results: Results, rows: Sequence[str], columns: str | None, metrics: Sequence[str], ascending: bool = False
) -> DisplayTable:
    """Without `columns`, there is a column for each metric. A swept key that is named by neither joins the rows."""
    by = [*rows, *([columns] if columns else [])]
    found = [break_down(results, name, by) for name in metrics]
    added = [dimension.name for one in found for dimension in one.added]
    names = list(dict.fromkeys([*rows, *added]))
    if added:
        found = [break_down(results, name, [*names, *by[len(rows) :]]) for name in metrics]
    down = found[0].asked[: len(names)]

    figures: list[_Column] = []
    remarks = []
    for one in found:
        lowest_first = ascending or one.measure.lowest_first
        for heading, groups, rivals in _columns(one, down, is_named=len(found) > 1 or not columns):
            entries = {place_of(group, down): _entry(results, one, group) for group in groups}
            verdict = _verdict(results.finished, one, rivals, lowest_first)
            best = _visible_winner(one, verdict, rivals, lowest_first)
            if best is not None:
                entries[place_of(best, down)] = replace(entries[place_of(best, down)], is_best=True)
            elif verdict and verdict.winner:
                remarks.append(
                    f"Under {heading}, {verdict.winner.label} is clear of every other setting when they are compared "
                    "turn by turn, though their intervals overlap."
                )
            elif verdict and verdict.objection:
                remarks.append(f"No setting is named the best by {one.measure.name} where {verdict.objection}.")
            figures.append((heading, entries))
    if len(figures) > _MOST_COLUMNS:
        raise InputError(f"The table would have {len(figures)} columns, and the limit is {_MOST_COLUMNS}.")

    body = [
        [*map(value_entry, down, place), *(entries.get(place, Entry("")) for _, entries in figures)]
        for place in places_in_order([group for one in found for group in one.groups], down)
    ]
    shown = [one.name for one in found[0].asked]
    title = f"{listed([one.measure.title for one in found])}, by {listed(shown)}"
    headings = [heading for heading, _ in figures]
    return DisplayTable(
        "pivot", title, [one.heading for one in down], headings, body, _caption(found, columns, body, remarks)
    )


def paper_tables(results: Results) -> Sequence[DisplayTable]:
    """The two tables of a cache paper: each method at each ratio, and each setting on each of a benchmark's tasks."""
    if results not in _built:
        _built[results] = tuple(_paper_tables(results))
    return _built[results]


def _paper_tables(results: Results) -> Iterator[DisplayTable]:
    if not results.finished.runs:
        return
    for tables in (_by_compression(results), _by_task(results)):
        with suppress(InputError):  # it would have too many columns
            for table in tables:
                yield replace(table, caption=f"{table.caption} {NOT_RULER}") if has_needles(results.runs) else table


def _columns(found: Breakdown, down: Sequence[Dimension], is_named: bool) -> list[tuple[str, list[Group], list[Group]]]:
    """Each column's heading, the groups that it shows, and those of them that compete."""
    across = found.asked[len(down) :]
    places = places_in_order(found.groups, across)
    columns = []
    for place in [place for place in places if None not in place] or places:
        in_column = [group for group in found.groups if place_of(group, across) == place]
        everywhere = [group for group in found.groups if None in place_of(group, across)]
        words = [found.measure.title] if is_named else []
        for one, value in zip(across, place, strict=True):
            words.append(one.show(value) if one.name == "category" else one.words(value))
        # A greedy run competes at each top_p. The full cache is shown at each budget, but does not compete there.
        rivals = [*in_column, *everywhere] if all(one.is_moot_where_missing for one in across) else in_column
        columns.append((", ".join(words), [*everywhere, *in_column], rivals))
    return columns


def _entry(results: Results, found: Breakdown, group: Group) -> Entry:
    measure = found.measure
    show = formats.fine_percent if measure.show is formats.percent else measure.show
    value = group.estimate.value
    below = [formats.interval(group.estimate.as_row("mean"), "mean", show)]
    if all(evicted_nothing(run_by_id(results, run_id)) for run_id in group.run_ids):
        below.append(EVICTED_NOTHING)
    if results.standings.is_within_rounding(measure.name, group.run_ids, value):
        below.append(WITHIN_ROUNDING)
    return Entry(show(value), value, " · ".join(filter(None, below)))


def _verdict(results: Results, found: Breakdown, rivals: Sequence[Group], lowest_first: bool) -> Verdict | None:
    """None where the rows are not settings that compete, as when they are categories of one run."""
    name = found.measure.name
    standings = results.standings
    run_ids = [run_id for group in rivals for run_id in group.run_ids]
    if len(rivals) < 2 or len(set(run_ids)) < len(run_ids):
        return None
    if not found.measure.is_metric:
        contenders = [Contender(standings.settings[one.run_ids[0]], one.run_ids, one.estimate) for one in rivals]
        return standings.verdict_by_intervals(name, contenders, lowest_first)
    is_in_column = np.ones(len(found.measure.rows), bool)
    for field in (one.name for one in found.asked if one.is_of_turns):
        values = {group.place[field] for group in rivals}
        is_in_column &= np.array([value in values for value in values_of(Dimension(field), found.measure.rows)])
    try:
        return standings.verdict(standings.rank(Order(name, lowest_first), run_ids, is_in_column))
    except InputError:  # the rows are seeds of one setting, or have no prompt in common
        return None


def _visible_winner(
    found: Breakdown, verdict: Verdict | None, rivals: Sequence[Group], lowest_first: bool
) -> Group | None:
    """The winner's group, if its lead shows in the figures. A metric's pairing can find one that they hide."""
    winner = verdict.winner if verdict else None
    best = next((group for group in rivals if winner and set(winner.run_ids) <= set(group.run_ids)), None)
    if best is None or not found.measure.is_metric:
        return best
    _, low, high = best.estimate
    others = [group.estimate for group in rivals if group is not best]
    return best if all(high < other.low if lowest_first else low > other.high for other in others) else None


def _caption(
    found: Sequence[Breakdown], columns: str | None, body: Sequence[Sequence[Entry]], remarks: Sequence[str]
) -> str:
    sentences = [f"The figures are {found[0].measure.method}."]
    if len({one.measure.method for one in found}) > 1:
        sentences = [f"The figures of {one.measure.name} are {one.measure.method}." for one in found]
    if any(entry.is_best for row in body for entry in row):
        sentences.append("A bold figure is the best of its column, and its interval overlaps no rival's.")
    sentences += remarks
    across = found[0].asked[-1]
    if columns and any(group.place[across.name] is None for one in found for group in one.groups):
        sentences.append(f"A run to which {across.name} does not apply is repeated in each column.")
    return " ".join(dict.fromkeys([*sentences, *(note for one in found for note in one.notes)]))


def _by_compression(results: Results) -> Iterator[DisplayTable]:
    results = results.of_quality
    name = main_measure(results.finished)
    swept = swept_dimensions(results.finished)
    axis = usual_axis(swept)
    if name and axis and axis.name in COMPRESSION_AXES and swept[0].name == "cache":
        table = pivot(results, ["cache"], axis.name, [name])
        meaning = "the share of the cache that is removed" if axis.name == "cache.ratio" else "the tokens that stay"
        yield replace(table, name="compression", caption=f"The {axis.heading} is {meaning}. {table.caption}")


def _by_task(results: Results) -> Iterator[DisplayTable]:
    for name in benchmark_metrics(results):
        table = pivot(results, [SETTING], "category", [name])
        if len(table.headings) > 1:
            means = pivot(results, [SETTING], None, [name])
            rows = [[*row, mean[-1]] for row, mean in zip(table.rows, means.rows, strict=True)]
            table = replace(table, headings=[*table.headings, "mean"], rows=rows)
        elif name == "accuracy":  # one task of the needles says no more than the metrics do
            continue
        yield replace(table, name=f"{name}_by_task", title=f"{name} by task")
