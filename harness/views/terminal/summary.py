"""Prints a sweep's results in full: some answers side by side, its tables and its headline."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd
from rich.console import RenderableType

from harness.analysis.comparison import COMPARISON_COLUMNS
from harness.analysis.results import Results
from harness.analysis.run_state import EVICTED_NOTHING, evicted_nothing, is_finished
from harness.store.layout import REPORT
from harness.views.display import (
    THROUGHPUT_NOTE,
    Rows,
    batch_remarks,
    busy_remark,
    comparison_remark,
    entries,
    flaws_of,
    headings_of,
    run_by_id,
    shown_columns,
)
from harness.views.headline import finding, headline
from harness.views.judged import judge_displays
from harness.views.pivot import paper_tables
from harness.views.tables import comparison_notes, metrics_display, recall_display, shown_summary, speed_display
from harness.views.terminal.featured import print_side_by_side
from harness.views.terminal.tables import (
    fitting_columns,
    label_with,
    number_table,
    print_display,
    say,
    show,
    without_intervals,
)
from harness.wording import counted, listed

_MOST_METRICS = 5
_SPARE_COLUMNS = ("evicted_tokens", "response_tokens", "latency_s_p50", "reasoning_tokens", "throughput_tokens_per_s")


def print_results(results: Results, with_answers: bool) -> None:
    if with_answers and results.speed.empty:
        print_side_by_side(results)
    say("\n" + " · ".join(shared_facts(results)), "bold")
    if not (results.has_only_speed_runs and all(run.is_done for run in results.runs)):
        summarised = results.of_quality if results.finished is results else results  # task=speed has its own table
        show(_summary(summarised))
        say("\n".join(_summary_notes(summarised)), "dim")
    print_display(speed_display(results))
    if results.main_metric is not None or (len(results.runs) > 1 and not results.pairs):
        print_metrics(results)
    _print_comparison(results)
    if results.main_metric is not None:
        for table in paper_tables(results):
            if len(table.headings) <= _MOST_METRICS:  # the page has the wider ones
                print_display(table)
    if len(results.runs) > 1:
        say(f"\n{headline(results)}")


def _print_comparison(results: Results) -> None:
    """Prints what each run gave up against its baseline."""
    comparison = results.comparison
    print_display(recall_display(results))
    for baseline, pairs in comparison.groupby("baseline_run_id", sort=False):
        say(f"\nAgainst {results.labels[str(baseline)]}", "bold")
        show(_estimates(pairs.to_dict("records"), results))
    if comparison["kl"].notna().any():
        say("KL, top token and loss are on the baseline's tokens. Ranges are 95% intervals.", "dim")
    elif len(comparison):
        say("Ranges are 95% intervals, each for its own pair alone.", "dim")
    for note in comparison_notes(results):
        say(note, "dim")


def print_best(trials: Sequence[str]) -> None:
    for trial in trials:
        say(f"Best: {trial}", "bold", wrap=False)


def print_metrics(results: Results) -> None:
    print_display(metrics_display(results, _MOST_METRICS))


def print_headline(results: Results) -> None:
    say(f"\n{finding(results).verdict}")


def print_places(results: Results) -> None:
    say(f"Results: {results.path}", wrap=False)
    if (results.path / REPORT).is_file():
        say(f"Report: {results.path / REPORT}", wrap=False)


def print_judged(results: Results, metric: str | None = None) -> None:
    """Prints the tables of one metric, or of all judges."""
    for table in judge_displays(results, metric):
        print_display(table)


def shared_facts(results: Results) -> list[str]:
    summary = results.summary
    facts = [summary[name].iloc[0] for name in ("model", "template", "dtype", "device") if summary[name].nunique() == 1]
    batch = results.brief_turns["batch_size"].max()
    if _are_all_served(results):
        servers = dict.fromkeys(str(run.spec.model.server) for run in results.runs)
        facts = [fact for fact in facts if fact != "server"]
        facts.append(f"served by {listed(list(servers))}")
        if pd.notna(batch):
            facts.append(f"up to {counted(math.ceil(batch), 'request')} at once")
    elif pd.notna(batch):
        facts.append("batch 1" if batch == 1 else f"batches of up to {math.ceil(batch)}")
    return facts


def _are_all_served(results: Results) -> bool:
    return not any(run.capabilities.has_cache for run in results.runs)


def _summary(results: Results) -> RenderableType:
    summary, columns = shown_summary(results)
    # These make way where the table would not fit, or where another table of the terminal has them.
    left_out = {"response_tokens", "answered"} if len(results.recall) else {"accuracy", "answered"}
    if any(column.is_per_batch for column in columns):
        left_out.add("mean_nll")
    columns = [column for column in columns if column.in_terminal and column.name not in left_out]
    batches = batch_remarks(results.runs)
    labels = []
    for row in summary:
        name = results.labels[row["run_id"]]
        run = run_by_id(results, row["run_id"])
        if not is_finished(run):
            label = label_with(name, "turns missing" if run.is_done else row["status"], style="red")
        elif row["overflow_turns"]:
            label = label_with(name, "overflow", style="red")
        else:
            label = label_with(name, EVICTED_NOTHING if evicted_nothing(run) else "")
        labels.append(label + label_with("", busy_remark(run), batches.get(run.run_id, "")))
    columns = fitting_columns(summary, columns, labels, _SPARE_COLUMNS)
    rows = [without_intervals(row) for row in entries(summary, columns)]
    return number_table(["run"], headings_of(columns), labels, rows)


def _summary_notes(results: Results) -> Iterator[str]:
    summary = results.summary
    if _are_all_served(results):
        yield "Seconds are medians, taken at this end, so they include the network and the server's queue."
        return
    if summary["shared_batch"].all():
        yield "The runs shared batches, so they have no times. Cache MB is a conversation's peak."
        return
    yield "Seconds are medians, MB are peaks; decode and cache MB are per conversation."
    if any(run.largest_batch > 1 for run in results.runs) and summary["throughput_tokens_per_s"].notna().any():
        yield THROUGHPUT_NOTE
    if results.comparison["decode_speed_ratio"].notna().any():
        yield "These times were taken one run after another. Compare speeds by the ratio below."
    elif len(summary) > 1:
        yield "These times were taken one run after another. task=speed times runs in turns."


def _estimates(pairs: Rows, results: Results) -> RenderableType:
    columns = [column for column in shown_columns(pairs, COMPARISON_COLUMNS) if column.in_terminal]
    if any(column.name == "accuracy_delta" for column in columns):  # for want of room
        columns = [column for column in columns if column.name not in ("same_response", "nll_delta")]
    labels = []
    rows = entries(pairs, columns)
    for number, pair in enumerate(pairs):
        flaws = [] if pair["tells_nothing"] else flaws_of([run_by_id(results, pair["run_id"])])
        labels.append(label_with(results.labels[pair["run_id"]], *flaws, comparison_remark(pair)))
        if pair["tells_nothing"]:
            # Its speed is measured all the same, and that ratio must not stand without its interval.
            bare = zip(columns, rows[number], without_intervals(rows[number]), strict=True)
            rows[number] = [entry if column.name == "decode_speed_ratio" else plain for column, entry, plain in bare]
    return number_table(["run"], headings_of(columns), labels, rows)
