"""The tables as people read them. The page, the terminal and a paper's exports all show these."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from harness.analysis import number_formats as formats
from harness.analysis.breakdown import SETTING, benchmark_metrics, has_needles, swept_dimensions, usual_axis
from harness.analysis.columns import ENDS, SUMMARY_COLUMNS, Column
from harness.analysis.comparison import COMPARISON_COLUMNS
from harness.analysis.measures import main_measure
from harness.analysis.results import Results
from harness.analysis.run_metrics import truncation_note, unanswered_note
from harness.analysis.timing import disturbance_of, has_own_times, why_untimed
from harness.analysis.turn_metrics import references_are_hints
from harness.errors import InputError
from harness.metrics import BUILT_IN
from harness.metrics.requested import ACCURACY, ANSWERED, MAJORITY
from harness.tasks.haystack import NOT_RULER
from harness.views.decision import decision_display
from harness.views.display import (
    BUSY,
    THROUGHPUT_NOTE,
    DisplayTable,
    Entry,
    Rows,
    entries,
    flaws_of,
    headings_of,
    number_column,
    run_by_id,
    run_entry,
    shown_columns,
    side_by_side,
)
from harness.views.judged import judge_displays
from harness.views.pivot import pivot
from harness.views.speed import speed_display

# ~ The two tables of a cache paper: each method at each ratio, and each setting on each of a benchmark's tasks.


def paper_tables(results: Results) -> Iterator[DisplayTable]:
    if not results.finished.runs:
        return
    for tables in (_by_compression(results), _by_task(results)):
        with suppress(InputError):  # it would have too many columns
            for table in tables:
                yield replace(table, caption=f"{table.caption} {NOT_RULER}") if has_needles(results.runs) else table


def _by_compression(results: Results) -> Iterator[DisplayTable]:
    name = main_measure(results.finished)
    swept = swept_dimensions(results.finished)
    axis = usual_axis(swept)
    if name and axis and axis.name in ("cache.ratio", "cache.budget") and swept[0].name == "cache":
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


_ANSWERED_NOTE = "A turn is answered if exactly one answer could be taken from it. The others count as wrong."


def comparison_notes(results: Results) -> list[str]:
    """Explains the columns that do not explain themselves, and says why a speed ratio is missing."""
    comparison = results.comparison
    notes = []
    if comparison["kl"].notna().any():
        notes.append(
            "KL says how far a run's probabilities for the next token lie from the baseline's. 0 means not at all."
        )
    if comparison["accuracy_delta"].notna().any():
        notes += filter(None, [unanswered_note(ACCURACY, results.run_metrics)])
    if comparison["cache_bytes_ratio"].notna().any():
        notes.append("The cache ratio is the run's peak cache size over the baseline's. Below 1 is smaller.")
    if comparison["compressed_bytes_ratio"].notna().any():
        notes.append("The compressed ratio is the same for the sizes while answering, after the prompt's compression.")
    if comparison["decode_speed_ratio"].notna().any():
        notes.append("The speed ratio is from steps taken in turns on one stream. Above 1 is faster.")
    if comparison["compression_s"].notna().any():
        notes.append("Compression is the mean time for one prompt, and comes on top of the steps in the speed ratio.")
    return notes + [f"No speed ratio is given for runs with {reason}." for reason in why_untimed(results.pairs)]


def display_tables(results: Results) -> list[DisplayTable]:
    """Gives the tables that have something to show."""
    tables = (
        decision_display(results),
        speed_display(results),
        *paper_tables(results),
        *judge_displays(results),
        ranking_display(results),
        _summary_display(results),
        metrics_display(results),
        _comparison_display(results),
        recall_display(results),
    )
    return [table for table in tables if table is not None and table.rows and table.headings]


def shown_summary(results: Results) -> tuple[Rows, list[Column]]:
    """Gives the summary without the figures that would mislead, and its columns to show."""
    summary = results.summary.copy()
    has_times = pd.Series(list(map(has_own_times, results.runs)))
    for column in SUMMARY_COLUMNS:
        if column.is_per_batch:
            summary[column.name] = summary[column.name].where(has_times)
    if all(run.largest_batch == 1 for run in results.runs):
        summary["throughput_tokens_per_s"] = None
    summary["remark"] = [BUSY if disturbance_of(run) and not run.shared_batches else "" for run in results.runs]
    summary["mean_nll"] = summary["mean_nll"].mask(summary["perplexity"].notna() | summary["accuracy"].notna())
    rows = summary.to_dict("records")
    marks = [number_column(name, name, formats.percent) for name in (ACCURACY, ANSWERED)]
    return rows, shown_columns(rows, [*SUMMARY_COLUMNS, *marks])


def _summary_display(results: Results) -> DisplayTable:
    summary, columns = shown_summary(results)
    names = {column.name for column in columns}
    labels = [[run_entry(results, row["run_id"], row["run_id"], row["remark"])] for row in summary]
    sentences = ["MB are peaks, and the cache is that of one conversation."]
    if "latency_s_p50" in names:
        sentences = ["Seconds are medians and MB are peaks. Decoding speed and cache are those of one conversation."]
    if "compressed_cache_bytes" in names:
        sentences.append("Compressed MB is the cache's size just after its prompt was compressed.")
    if "removed_share" in names:
        sentences.append("Removed is the mean share of the full cache's tokens that were gone as an answer began.")
    if "throughput_tokens_per_s" in names:
        sentences.append(THROUGHPUT_NOTE)
    if ACCURACY in names:
        sentences.append(_ANSWERED_NOTE)
        sentences.append(truncation_note(results.run_metrics) or "")
    if "mean_nll" in names:
        sentences.append(
            "Mean NLL is the loss of a run's own answers, in nats. An answer that repeats itself has a low loss, "
            "so it is no mark of quality."
        )
    rows = side_by_side(labels, entries(summary, columns))
    caption = " ".join(filter(None, sentences))
    return DisplayTable("summary", "Runs", ["run"], headings_of(columns), rows, caption, list(results.labels))


def _left_out_metrics(results: Results, has_little_room: bool) -> set[str]:
    """Gives the metrics that would mislead, or that accuracy repeats."""
    against_references = {name for name, metric in BUILT_IN.items() if metric.needs_references}
    if references_are_hints(turn for run in results.runs for turn in run.turns):
        return against_references - results.run_metrics[0].replaced
    if ACCURACY not in results.metric_kinds:
        return set()
    if not has_little_room:
        return {"final_number", "pass_at_1"}
    # Accuracy then stands for every metric that needs references, and only the largest k is shown.
    pass_at_k = [name for name in results.metric_kinds if name.startswith("pass_at_")]
    return {*against_references, "pass_at_1", *pass_at_k[:-1]}


def metrics_display(results: Results, most: int | None = None) -> DisplayTable | None:
    if not results.answering_runs:
        return None
    kinds = results.metric_kinds
    left_out = _left_out_metrics(results, has_little_room=most is not None)
    names = [name for name in kinds if name not in left_out or name == results.main_metric][:most]
    means = results.summary.to_dict("records")
    columns = shown_columns(means, [number_column(name, name, formats.metric_format(kinds[name])) for name in names])
    labels = [[run_entry(results, run_id)] for run_id in results.labels]
    rows = side_by_side(labels, entries(means, columns))
    caption = _metrics_caption(results, names)
    return DisplayTable("metrics", "Metrics", ["run"], headings_of(columns), rows, caption, list(results.labels))


def _metrics_caption(results: Results, names: Sequence[str]) -> str:
    caption = "These are means over turns, with 95% intervals."
    for name in filter(results.run_metrics[0].is_by_task, names):
        caption += f" {name} is the mean of its tasks' means."
    if ACCURACY in names:
        caption += " accuracy is the share of answers that are marked right."
    if ANSWERED in names:
        caption += f" {_ANSWERED_NOTE}"
    if any(name.startswith("pass_at_") for name in names):
        caption += " pass_at_k is the chance that k samples hold a right answer."
    if MAJORITY in names:
        caption += f" {MAJORITY} marks the commonest answer of a prompt's samples."
    counts = results.metrics.merge(results.summary[["run_id", "turns"]], on="run_id", suffixes=("", "_run"))
    partial_metrics = defaultdict(list)
    for name in names:
        runs = counts[counts["metric"] == name]
        if (runs["turns"] < runs["turns_run"]).any():
            partial_metrics[f"{runs['turns'].sum():,} of {runs['turns_run'].sum():,}"].append(name)
    for share, metrics in partial_metrics.items():
        caption += f" Only {share} turns have {', '.join(metrics)}."
    return caption


def ranking_display(results: Results) -> DisplayTable | None:
    ranking = results.main_ranking
    if ranking is None:
        return None
    against = ranking.table["against"].iloc[0]
    is_reference = ranking.table["setting"] == against
    table = ranking.table.assign(difference=ranking.table["difference"].mask(is_reference))
    is_pooled = (table["runs"] > 1).any()

    columns = [number_column("rank", "rank", formats.count)]
    if is_pooled:
        columns.append(number_column("runs", "runs", formats.count))
    columns.append(number_column("mean", ranking.metric, formats.metric_format(ranking.kind)))
    if ANSWERED in table:
        columns.append(number_column(ANSWERED, ANSWERED, formats.percent))
    heading = "difference, points" if ranking.kind.is_share else "difference"
    columns.append(number_column("difference", heading, formats.difference_format(ranking.kind)))

    sentences = [f"Differences are from {against}, paired over {ranking.units}.", "Intervals are 95%."]
    if not ranking.is_paired:
        sentences[0] = f"Differences are from {against}, over {ranking.units}."
        sentences.append("Two settings are told apart where theirs do not overlap.")
    elif len(table) > 2:
        sentences.append("Those of the differences are widened for the number of settings.")
    if is_pooled:
        sentences.append("Runs that differ only in their seed or choice of prompts are pooled.")
    sentences.append(truncation_note(results.run_metrics) or "")

    pools = [[run_by_id(results, run_id) for run_id in run_ids.split()] for run_ids in table["run_ids"]]
    labels = [
        [Entry(label, below=" · ".join(flaws_of(seeds)))] for label, seeds in zip(table["setting"], pools, strict=True)
    ]
    verdicts = table["told_apart"].map({True: "yes", False: "no"}).mask(is_reference, "")
    rows = side_by_side(labels, entries(table.to_dict("records"), columns), [[Entry(verdict)] for verdict in verdicts])
    headings = [*headings_of(columns), "told apart"]
    caption = " ".join(filter(None, sentences))
    firsts = [run_ids.split()[0] for run_ids in table["run_ids"]]
    title = f"Settings by {ranking.metric}"
    return DisplayTable("ranking", title, ["setting"], headings, rows, caption, () if is_pooled else firsts)


def _comparison_display(results: Results) -> DisplayTable:
    comparison = results.comparison
    tasks = [pair.run.task for pair in results.pairs]
    fitting = [column for column in COMPARISON_COLUMNS if all(task.has_column(column.name) for task in tasks)]
    pairs = comparison.to_dict("records")
    columns = shown_columns(pairs, fitting)
    names = {column.name for column in columns}
    labels = [
        [
            run_entry(results, row["run_id"], "tells nothing" if row["tells_nothing"] else ""),
            run_entry(results, row["baseline_run_id"]),
        ]
        for row in pairs
    ]
    caption = (
        "KL, top token and loss come from teacher forcing: the baseline's tokens are fed through both runs, "
        "within the trained context."
    )
    units = " or ".join(comparison["resampled"].dropna().unique())
    if units:
        caption += f" Intervals are 95%, from resampling {units.replace('blocks', 'blocks of the stream')}."
    if "first_divergence_p50" in names:
        caption += " The first other token counts from 0, and is a median over only the answers that differ."
    caption = " ".join([caption, *comparison_notes(results)])
    rows = side_by_side(labels, entries(pairs, columns))
    title = "Against the baseline"
    run_ids = list(comparison["run_id"])
    return DisplayTable("comparison", title, ["run", "baseline"], headings_of(columns), rows, caption, run_ids)


def recall_display(results: Results) -> DisplayTable | None:
    if results.recall.empty:
        return None
    grid = results.recall.pivot_table([ACCURACY + end for end in ENDS], "run_id", "distance", sort=False)
    grid.columns = grid.columns.map(lambda column: column[0].replace(ACCURACY, str(column[1])))
    distances = sorted(results.recall["distance"].unique())
    columns = [number_column(str(distance), f"{distance:,}", formats.percent) for distance in distances]
    rows = side_by_side(
        [[run_entry(results, run_id)] for run_id in grid.index], entries(grid.to_dict("records"), columns)
    )
    title = "Codes recalled, by their distance in tokens"
    return DisplayTable("recall", title, ["run"], headings_of(columns), rows, "Intervals are 95%.", list(grid.index))
