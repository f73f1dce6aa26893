"""Prints a judge's tables."""

from dataclasses import replace

from harness.reporting.judged import judge_displays
from harness.results.collection import Results
from harness.terminal.tables import print_display

_MOST_CATEGORIES_ACROSS = 4


def print_judged(results: Results, metric: str | None = None) -> None:
    """Prints the tables of one metric, or of all judges."""
    for table in judge_displays(results, metric):
        step = _MOST_CATEGORIES_ACROSS if table.name.endswith("_by_category") else len(table.headings) or 1
        for start in range(0, len(table.headings), step):
            part = replace(
                table,
                title=f"{table.title}, continued" if start else table.title,
                headings=table.headings[start : start + step],
                rows=[[row[0], *row[1 + start : 1 + start + step]] for row in table.rows],
                caption=table.caption if start + step >= len(table.headings) else "",
            )
            print_display(part)
