"""Prints the metrics and the ranking."""

from rich.console import Console
from rich.text import Text

from harness.reporting.display_tables import Sheet, metrics_sheet, ranking_sheet
from harness.results.collection import Results
from harness.terminal.comparison import compact, plain_table
from harness.terminal.escaping import printable

_MOST_METRICS = 5  # fit in 80 columns


def print_metrics(results: Results) -> None:
    _print(metrics_sheet(results, _MOST_METRICS))


def print_ranking(results: Results) -> None:
    _print(ranking_sheet(results))


def _print(sheet: Sheet | None) -> None:
    if sheet is None or not sheet.headings:
        return
    table = plain_table(sheet.names[0])
    for heading in sheet.headings:
        table.add_column(
            Text(printable(heading.replace(", ", "\n").replace("_", "\n", 1))), justify="right", no_wrap=True
        )
    for label, *cells in sheet.rows:
        table.add_row(Text(printable(label.text)), *(cell.text or "-" for cell in cells))
        if any(cell.below for cell in cells):
            table.add_row("", *(compact(cell.below) for cell in cells), style="dim")
    console = Console(highlight=False)
    console.print(Text(printable(f"\n{sheet.title}"), "bold"), table, Text(printable(sheet.caption), "dim"))
