"""Prints what each run gave up against its baseline."""

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.reporting.display_tables import entries, recall_display, shown_columns
from harness.results.collection import Results
from harness.results.compare.estimates import COMPARISON_COLUMNS
from harness.results.compare.fairness import why_untimed
from harness.terminal.escaping import printable
from harness.terminal.tables import number_table, print_display, without_intervals


def print_comparison(results: Results) -> None:
    console = Console(highlight=False)
    comparison = results.comparison
    print_display(recall_display(results))
    for baseline, rows in comparison.groupby("baseline_run_id", sort=False):
        console.print(Text(printable(f"\nAgainst {results.labels[str(baseline)]}"), "bold"), _estimates(rows, results))
    if comparison["kl"].notna().any():
        console.print(Text("KL, top token and loss are on the baseline's tokens. Ranges are 95% intervals.", "dim"))
    elif len(comparison):
        console.print(Text("Ranges are 95% intervals, each for its own pair alone.", "dim"))
    for reason in why_untimed(results.pairs):
        console.print(Text(f"No speed ratio is given for runs with {reason}.", "dim"))


def _estimates(pairs: pd.DataFrame, results: Results) -> Table:
    columns = [column for column in shown_columns(pairs, COMPARISON_COLUMNS) if column.in_terminal]
    if pairs["accuracy_delta"].notna().any():  # for want of room
        columns = [column for column in columns if column.name not in ("same_response", "nll_delta")]
    labels = [Text(printable(results.labels[run_id])) for run_id in pairs["run_id"]]
    rows = entries(pairs, columns)
    for number, tells_nothing in enumerate(pairs["tells_nothing"]):
        if tells_nothing:
            labels[number].append(" (tells nothing)", "yellow")
            rows[number] = without_intervals(rows[number])
    return number_table("run", [str(column.heading) for column in columns], labels, rows)
