"""Pivoted tables: a row for each value of one key, a column for each value of another, and the best in bold."""

from collections.abc import Sequence
from dataclasses import replace

from harness.errors import InputError
from harness.reporting.display import DisplayTable, Entry, value_entry
from harness.results import number_formats as formats
from harness.results.breakdown.dimensions import Dimension
from harness.results.breakdown.facets import Place, place_of, places_in_order
from harness.results.breakdown.grouping import Breakdown, Group, break_down
from harness.results.collection import Results
from harness.results.metrics.fit import why_unfit
from harness.wording import listed

_MOST_COLUMNS = 60

# A column's heading, and its entry for each row's place.
_Column = tuple[str, dict[Place, Entry]]


def pivot(
    results: Results, rows: Sequence[str], columns: str | None, metrics: Sequence[str], ascending: bool = False
) -> DisplayTable:
    """Makes a pivoted table.

    Without `columns`, there is a column for each metric. A swept key that is named by neither joins the rows.
    """
    by = [*rows, *([columns] if columns else [])]
    added = [one.name for name in metrics for one in break_down(results, name, by).added]
    names = list(dict.fromkeys([*rows, *added]))
    found = [break_down(results, name, [*names, *by[len(rows) :]]) for name in metrics]
    down = found[0].asked[: len(names)]

    figures: list[_Column] = []
    for one in found:
        is_ranked = not why_unfit(one.measure.name, results.finished.measured)
        lowest_first = ascending or one.measure.lowest_first
        for heading, entries, rivals in _columns(one, down, is_named=len(found) > 1 or not columns):
            figures.append((heading, _with_best(entries, rivals, lowest_first) if is_ranked else entries))
    if len(figures) > _MOST_COLUMNS:
        raise InputError(f"The table would have {len(figures)} columns, and the limit is {_MOST_COLUMNS}.")

    body = [
        [*map(value_entry, down, place), *(entries.get(place, Entry("")) for _, entries in figures)]
        for place in places_in_order([group for one in found for group in one.groups], down)
    ]
    shown = [one.name for one in found[0].asked]
    title = f"{listed([one.measure.title for one in found])}, by {listed(shown)}"
    headings = [heading for heading, _ in figures]
    return DisplayTable("pivot", title, [one.heading for one in down], headings, body, _caption(found, columns, body))


def _columns(
    found: Breakdown, down: Sequence[Dimension], is_named: bool
) -> list[tuple[str, dict[Place, Entry], list[Place]]]:
    """Gives each column's heading and entries, and the rows that compete in it."""
    across = found.asked[len(down) :]
    places = places_in_order(found.groups, across)
    columns = []
    for place in [place for place in places if None not in place] or places:
        in_column = [group for group in found.groups if place_of(group, across) == place]
        everywhere = [group for group in found.groups if None in place_of(group, across)]
        entries = {place_of(group, down): _entry(found, group) for group in (*everywhere, *in_column)}
        words = [found.measure.title] if is_named else []
        for one, value in zip(across, place, strict=True):
            words.append(one.show(value) if one.name == "category" else one.words(value))
        # A greedy run competes at each top_p. The full cache is shown at each budget, but does not compete there.
        rivals = [*in_column, *everywhere] if all(one.is_moot_where_missing for one in across) else in_column
        columns.append((", ".join(words), entries, [place_of(group, down) for group in rivals]))
    return columns


def _entry(found: Breakdown, group: Group) -> Entry:
    measure = found.measure
    show = formats.fine_percent if measure.show is formats.percent else measure.show
    value = group.estimate.value
    return Entry(show(value), value, formats.interval(group.estimate.as_row("mean"), "mean", show))


def _with_best(entries: dict[Place, Entry], rivals: Sequence[Place], lowest_first: bool) -> dict[Place, Entry]:
    ordered = sorted((entries[place] for place in rivals), key=lambda entry: entry.value or 0, reverse=not lowest_first)
    best = [place for place in rivals if entries[place].text == ordered[0].text]
    if len(best) == len(rivals):
        return entries
    return entries | {place: replace(entries[place], is_best=True) for place in best}


def _caption(found: Sequence[Breakdown], columns: str | None, body: Sequence[Sequence[Entry]]) -> str:
    sentences = [f"The figures are {found[0].measure.method}."]
    if len({one.measure.method for one in found}) > 1:
        sentences = [f"The figures of {one.measure.name} are {one.measure.method}." for one in found]
    if any(entry.is_best for row in body for entry in row):
        sentences.append("The best of each column is bold, even where the intervals overlap.")
    across = found[0].asked[-1]
    if columns and any(group.place[across.name] is None for one in found for group in one.groups):
        sentences.append(f"A run to which {across.name} does not apply is repeated in each column.")
    return " ".join(dict.fromkeys([*sentences, *(note for one in found for note in one.notes)]))
