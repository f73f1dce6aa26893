"""Prints what the runs gave up against their baselines, and where the results are."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.reporting.headline import finding
from harness.results import number_formats as numbers
from harness.results.collection import Results
from harness.results.compare.estimates import why_untimed
from harness.store.layout import REPORT
from harness.terminal.escaping import printable


def plain_table(first: str = "run") -> Table:
    """With a first column for the runs' labels."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    return table


def compact(interval: str) -> str:
    return interval.replace("% to ", "…").replace(" to ", "…")


def print_comparison(results: Results) -> None:
    console, comparison = Console(highlight=False), results.comparison
    if len(results.recall):
        console.print(Text("\nCodes recalled, by their distance in tokens", "bold"), _recall(results))
    for baseline, rows in comparison.groupby("baseline_run_id", sort=False):
        console.print(Text(printable(f"\nAgainst {results.labels[str(baseline)]}"), "bold"), _estimates(rows, results))
    if comparison["kl"].notna().any():
        console.print(Text("KL, top token and loss are on the baseline's tokens. Ranges are 95% intervals.", "dim"))
    elif len(comparison):
        console.print(Text("Ranges are 95% intervals, each for its own pair alone.", "dim"))
    for reason in why_untimed(results.pairs):
        console.print(Text(f"No speed ratio is given for runs with {reason}.", "dim"))


def print_finding(results: Results) -> None:
    console = Console(highlight=False)
    console.print(Text(printable(f"\n{finding(results)}")))


def print_places(results: Results) -> None:
    page = results.path / REPORT
    lines = [f"Results: {results.path}", *[f"Report: {page}"] * page.is_file()]
    Console(highlight=False).print(Text(printable("\n".join(lines))), soft_wrap=True)


def _estimates(rows: pd.DataFrame, results: Results) -> Table:
    table, columns = plain_table(), [column for column in numbers.ESTIMATES if rows[column[0]].notna().any()]
    if rows["accuracy_delta"].notna().any():  # for want of room
        columns = [column for column in columns if column[0] not in ("same_response", "nll_delta")]
    for _, heading, _ in columns:
        table.add_column("\n".join(heading.replace(",", "").rsplit(" ", 1)), justify="right", no_wrap=True)
    for row in rows.to_dict("records"):
        label = Text(printable(results.labels[row["run_id"]])).append(
            " (tells nothing)" * row["tells_nothing"], "yellow"
        )
        table.add_row(label, *("-" if pd.isna(row[name]) else show(row[name]) for name, _, show in columns))
        ranges = [compact(numbers.interval(row, name, show)) for name, _, show in columns]
        if any(ranges) and not row["tells_nothing"]:
            table.add_row("", *ranges, style="dim")
    return table


def _recall(results: Results) -> Table:
    table, grid = (
        plain_table(),
        results.recall.pivot_table("accuracy", "run_id", "distance", sort=False).sort_index(axis=1),
    )
    for distance in grid:
        table.add_column(f"{distance:,}", justify="right")
    for run_id, shares in grid.iterrows():
        table.add_row(
            Text(printable(results.labels[str(run_id)])),
            *("-" if pd.isna(share) else numbers.percent(share) for share in shares),
        )
    return table
