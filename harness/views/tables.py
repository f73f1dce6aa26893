"""The tables as people read them. The page, the terminal and a paper's exports all show these."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import pandas as pd

from harness.analysis import number_formats as formats
from harness.analysis.columns import ENDS, SUMMARY_COLUMNS, Column
from harness.analysis.comparison import COMPARISON_COLUMNS
from harness.analysis.results import Results
from harness.analysis.run_metrics import truncation_note, unanswered_note
from harness.analysis.run_state import WITHIN_ROUNDING
from harness.analysis.tables import SPEED_COLUMNS
from harness.analysis.timing import has_own_times, took_turns, why_untimed
from harness.analysis.turn_metrics import references_are_hints
from harness.metrics import BUILT_IN
from harness.metrics.requested import ACCURACY, ANSWERED, MAJORITY
from harness.tasks.speed import MEASURED
from harness.views import memory
from harness.views.display import (
    THROUGHPUT_NOTE,
    DisplayTable,
    Entry,
    Rows,
    batch_remarks,
    busy_remark,
    comparison_remark,
    fills_memory,
    flaws_of,
    listed_bounds,
    number_column,
    own_turns_note,
    paragraph,
    rows_note,
    run_by_id,
    run_entry,
    shown_columns,
    table_of,
)
from harness.views.judged import judge_displays
from harness.views.pivot import paper_tables
from harness.wording import with_brackets

_ANSWERED_NOTE = "A turn is answered if exactly one answer could be taken from it. The others count as wrong."
_SUMMARY_NOTES = {
    "latency_s_p50": "Seconds are medians, and decoding speed is that of one conversation.",
    "evicted_tokens": "Evicted tokens are summed over the conversations.",
    "throughput_tokens_per_s": THROUGHPUT_NOTE,
    ACCURACY: _ANSWERED_NOTE,
}
# These columns decide between runs, so they come first in their tables.
_DECIDING = (ACCURACY, ANSWERED, "perplexity", "decode_speed_ratio", "accuracy_delta", "kl", "top1_agreement")
_LOSS_NOTE = (
    "Mean NLL is the loss of a run's own answers, in nats. An answer that repeats itself has a low loss, "
    "so it is no mark of quality."
)


def display_tables(results: Results) -> list[DisplayTable]:
    """The tables that have something to show."""
    rows, summary_columns = shown_summary(results)
    summary = list(map(memory.with_leading_size, rows, results.runs))
    tables = (
        decision_display(results),
        speed_display(results),
        recall_display(results),
        *paper_tables(results),
        ranking_display(results),
        *judge_displays(results),
        _comparison_display(results),
        _summary_display(results, summary, summary_columns),
        memory.memory_display(results, summary),
        metrics_display(results),
    )
    return [table for table in tables if table is not None and table.rows and table.headings]


def decision_display(results: Results) -> DisplayTable | None:
    if results.decision.empty:
        return None
    rows = results.decision.to_dict("records")
    figures = [
        number_column("cache_bytes", "cache, MB", formats.megabytes),
        number_column("decode_speed_ratio", "speed ratio", formats.ratio),
    ]
    has_several_baselines = results.decision["baseline"].nunique() > 1
    labels: dict[str, list[Entry]] = {"setting": [], "within": []}
    for row in rows:
        name = f"{row['setting']} against {row['baseline']}" if has_several_baselines else row["setting"]
        verdict = "yes, and the smallest" if row["is_chosen"] else "yes"
        labels["setting"].append(Entry(name))
        labels["within"].append(Entry(verdict if row["is_within"] else f"no: {row['reason']}"))
    caption = "A setting is within a bound if its whole 95% interval is, under each of its seeds."
    if any(aligned.compresses for aligned in results.aligned_pairs):
        caption += " A cache that compresses its prompt is counted at its size after that, and not at its peak."
    title = f"Settings within {listed_bounds(results)}"
    return table_of("decision", title, labels, rows, shown_columns(rows, figures), caption)


def speed_display(results: Results) -> DisplayTable | None:
    if results.speed.empty:
        return None
    rows = results.speed.to_dict("records")
    labels = []
    for row in rows:
        remark = busy_remark(run_by_id(results, row["run_id"])) if row["status"] == MEASURED else row["status"]
        labels.append(run_entry(results, row["run_id"], remark))

    repeats = results.speed["repeats"].max()
    sentences = [f"Times are medians of {repeats} repeats, with 95% intervals."]
    if repeats < 2:
        sentences = ["Times are from one trial each."]
    if results.speed["run_id"].nunique() > 1:
        sentences.append("The runs took turns." if took_turns(results.runs) else "The runs were not timed together.")
    columns = shown_columns(rows, SPEED_COLUMNS)
    if fills_memory(results.speed):
        sentences += [rows_note(results.speed), "A token's time is that of a step of all the rows."]
        if results.speed["throughput_ratio"].notna().any():
            sentences.append("The ratio is to the full cache's throughput, repeat by repeat.")
    else:  # the runs' names say the rows, and the times compare as they are
        columns = [column for column in columns if column.name not in ("batch_size", "throughput_ratio")]
    sentences += [THROUGHPUT_NOTE, "The cache is that of one row, and the peak is the whole process's."]
    if any(run.spec.model.random_weights for run in results.runs):
        sentences.append("The weights are random.")
    title = "Speed by context length"
    return table_of("speed", title, {"run": labels}, rows, columns, paragraph(*sentences), results.speed["run_id"])


def metrics_display(results: Results, most: int | None = None) -> DisplayTable | None:
    if not results.answering_runs:
        return None
    results = results.of_quality
    kinds = results.metric_kinds
    left_out = _left_out_metrics(results, has_little_room=most is not None)
    names = [name for name in kinds if name not in left_out or name == results.main_metric][:most]
    if results.main_metric == ACCURACY:  # what it stands for comes last, since a wide table scrolls
        names.sort(key=lambda name: name in BUILT_IN and BUILT_IN[name].needs_references)
    if names[-1:] == ["length"] and "truncated" in kinds:  # a length says little without the share that was cut short
        names.append("truncated")
    means = results.summary.to_dict("records")
    columns = shown_columns(means, [number_column(name, name, formats.metric_format(kinds[name])) for name in names])
    labels = [run_entry(results, run_id) for run_id in results.labels]
    caption = _metrics_caption(results, names)
    return table_of("metrics", "Metrics", {"run": labels}, means, columns, caption, results.labels)


def ranking_display(results: Results) -> DisplayTable | None:
    ranking = results.main_ranking
    if ranking is None:
        return None
    against = ranking.table["against"].iloc[0]
    is_reference = ranking.table["setting"] == against
    table = ranking.table.assign(
        difference=ranking.table["difference"].mask(is_reference),
        told_apart=ranking.table["told_apart"].map({True: "yes", False: "no"}).mask(is_reference, ""),
    )
    is_pooled = (table["runs"] > 1).any()

    columns = [number_column("rank", "rank", formats.count)]
    if is_pooled:
        columns.append(number_column("runs", "runs", formats.count))
    columns.append(number_column("mean", ranking.metric, formats.metric_format(ranking.kind)))
    if ANSWERED in table:
        columns.append(number_column(ANSWERED, ANSWERED, formats.percent))
    heading = "difference, points" if ranking.kind.is_share else "difference"
    columns.append(number_column("difference", heading, formats.difference_format(ranking.kind)))
    columns.append(Column("told_apart", "str", heading="told apart"))

    sentences = [f"Differences are from {against}, paired over {ranking.units}.", "Intervals are 95%."]
    if not ranking.is_paired:
        sentences[0] = f"Differences are from {against}, over {ranking.units}."
        sentences.append("Two settings are told apart where theirs do not overlap.")
    elif len(table) > 2:
        sentences.append("Those of the differences are widened for the number of settings.")
    if is_pooled:
        sentences.append("Runs that differ only in their seed or choice of prompts are pooled.")
    rounding = results.standings.rounding_note(ranking.metric)
    caption = paragraph(*sentences, rounding, truncation_note(results.run_metrics))

    rows = table.to_dict("records")
    labels = []
    for row in rows:
        seeds = [run_by_id(results, run_id) for run_id in row["run_ids"].split()]
        remarks = [*flaws_of(seeds), *([WITHIN_ROUNDING] if pd.isna(row["rank"]) else [])]
        labels.append(Entry(row["setting"], below=" · ".join(remarks)))
    run_ids = () if is_pooled else table["run_ids"]
    return table_of("ranking", f"Settings by {ranking.metric}", {"setting": labels}, rows, columns, caption, run_ids)


def recall_display(results: Results) -> DisplayTable | None:
    if results.recall.empty:
        return None
    grid = results.recall.pivot_table([ACCURACY + end for end in ENDS], "run_id", "distance", sort=False)
    grid.columns = grid.columns.map(lambda column: column[0].replace(ACCURACY, str(column[1])))
    distances = sorted(results.recall["distance"].unique())
    columns = [number_column(str(distance), f"{distance:,}", formats.percent) for distance in distances]
    labels = [run_entry(results, run_id) for run_id in grid.index]
    title = "Facts recalled, by their distance in tokens"
    rows = grid.to_dict("records")
    return table_of("recall", title, {"run": labels}, rows, columns, "Intervals are 95%.", grid.index)


def shown_summary(results: Results) -> tuple[Rows, list[Column]]:
    """The summary without the figures that would mislead, and its columns to show."""
    summary = results.summary.copy()
    has_times = pd.Series(list(map(has_own_times, results.runs)))
    for column in SUMMARY_COLUMNS:
        if column.is_per_batch:
            summary[column.name] = summary[column.name].where(has_times)
    if all(run.largest_batch == 1 for run in results.runs):
        summary["throughput_tokens_per_s"] = None
    summary["mean_nll"] = summary["mean_nll"].mask(summary["perplexity"].notna() | summary["accuracy"].notna())
    rows = summary.to_dict("records")
    marks = [number_column(name, name, formats.percent) for name in (ACCURACY, ANSWERED)]
    return rows, shown_columns(rows, [*SUMMARY_COLUMNS, *marks])


def comparison_notes(results: Results, shown: Collection[str] | None = None) -> list[str]:
    """Explains the columns that do not explain themselves, and says why a speed ratio is missing."""
    by_column = {
        "kl": "KL says how far a run's probabilities for the next token lie from the baseline's. 0 means not at all.",
        "kl_floor": results.standings.rounding_note(),
        "accuracy_delta": unanswered_note(ACCURACY, results.run_metrics),
        "cache_bytes_ratio": "The cache ratio is the run's peak cache size over the baseline's. Below 1 is smaller.",
        "compressed_bytes_ratio": (
            "The compressed ratio goes by each cache's largest size while answering, "
            "so it is not the quotient of the sizes just after a compression."
        ),
        "decode_speed_ratio": "The speed ratio is from steps taken in turns on one stream. Above 1 is faster.",
        "compression_s": (
            "Compression is the mean time for one prompt, and comes on top of the steps in the speed ratio."
        ),
    }
    if shown is not None:
        by_column = {name: note for name, note in by_column.items() if name in shown}
    notes = [note for name, note in by_column.items() if note and results.comparison[name].notna().any()]
    if results.comparison["decode_speed_ratio"].dropna().duplicated().any():
        notes.append("Runs whose decode steps do the same work share one timing, and so have the same speed ratio.")
    return notes + [f"No speed ratio is given for runs with {reason}." for reason in why_untimed(results.pairs)]


def _deciding_first(of_memory: Column, columns: Sequence[Column]) -> list[Column]:
    """One figure of memory stands for all, since the table of memory has the others."""
    by_name = {column.name: column for column in columns if not memory.is_of_memory(column)}
    deciding = [by_name.pop(name) for name in _DECIDING if name in by_name]
    return [of_memory, *deciding, *by_name.values()]


def _summary_display(results: Results, rows: Rows, columns: Sequence[Column]) -> DisplayTable:
    size = memory.leading_size(results)
    columns = shown_columns(rows, _deciding_first(size, columns))
    names = {column.name for column in columns}
    batches = batch_remarks(results.runs)
    labels = [
        run_entry(results, run.run_id, run.run_id, busy_remark(run), batches.get(run.run_id, ""))
        for run in results.runs
    ]
    caption = paragraph(
        memory.size_note(results) if size.name in names else "",
        *(note for name, note in _SUMMARY_NOTES.items() if name in names),
        truncation_note(results.run_metrics) if ACCURACY in names else "",
        own_turns_note(results, names),
        _LOSS_NOTE if "mean_nll" in names else "",
    )
    return table_of("summary", "Runs", {"run": labels}, rows, columns, caption, results.labels)


def _comparison_display(results: Results) -> DisplayTable:
    comparison = results.comparison
    tasks = [pair.run.task for pair in results.pairs]
    fitting = [column for column in COMPARISON_COLUMNS if all(task.has_column(column.name) for task in tasks)]
    pairs = list(map(memory.with_leading_ratio, comparison.to_dict("records")))
    if not results.standings.rounding_note():  # the floor would read 0
        fitting = [column for column in fitting if column.name != "kl_floor"]
    ratio = memory.leading_ratio(results)
    columns = shown_columns(pairs, _deciding_first(ratio, fitting))
    labels = {
        "run": [run_entry(results, row["run_id"], comparison_remark(row)) for row in pairs],
        "baseline": [run_entry(results, row["baseline_run_id"]) for row in pairs],
    }
    baselines = set(labels["baseline"])
    caption = (
        "KL, top token and loss come from teacher forcing: the baseline's tokens are fed through both runs, "
        "within the trained context."
    )
    if len(baselines) == 1:  # a column of one name would only take room
        (baseline,) = baselines
        del labels["baseline"]
        caption = f"The baseline is {with_brackets(baseline.text, baseline.below)}. {caption}"
    units = " or ".join(comparison["resampled"].dropna().unique())
    if units:
        caption += f" Intervals are 95%, from resampling {units.replace('blocks', 'blocks of the stream')}."
    if any(column.name == "first_divergence_p50" for column in columns):
        caption += " The first other token counts from 0, and is a median over only the answers that differ."
    notes = comparison_notes(results, [column.name for column in columns])
    caption = paragraph(caption, memory.ratio_note(results) if ratio in columns else "", *notes)
    return table_of("comparison", "Against the baseline", labels, pairs, columns, caption, comparison["run_id"])


def _left_out_metrics(results: Results, has_little_room: bool) -> set[str]:
    """The metrics that would mislead, or that accuracy repeats."""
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
    if "truncated" in names:
        caption += " truncated is the share of answers that a limit or the context cut short."
    counts = results.metrics.merge(results.summary[["run_id", "turns"]], on="run_id", suffixes=("", "_run"))
    partial_metrics = defaultdict(list)
    for name in names:
        runs = counts[counts["metric"] == name]
        if (runs["turns"] < runs["turns_run"]).any():
            partial_metrics[f"{runs['turns'].sum():,} of {runs['turns_run'].sum():,}"].append(name)
    for share, metrics in partial_metrics.items():
        caption += f" Only {share} turns have {', '.join(metrics)}."
    return paragraph(caption, own_turns_note(results, names))
