"""Prints a judge's tables."""

from harness.reporting.judged import judge_displays
from harness.results.collection import Results
from harness.terminal.tables import print_display


def print_judged(results: Results, metric: str | None = None) -> None:
    """Prints the tables of one metric, or of all judges."""
    for table in judge_displays(results, metric):
        print_display(table)
