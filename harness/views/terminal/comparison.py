"""Prints a comparison on one screen: its verdict, one table, and the turn on which the runs differ most."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd
from rich.text import Text

from harness.analysis import number_formats as formats
from harness.analysis.columns import Column
from harness.analysis.comparison import COMPARISON_COLUMNS
from harness.analysis.results import Results
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import EVICTED_NOTHING
from harness.metrics.requested import ACCURACY
from harness.views.display import (
    TELLS_NOTHING,
    Row,
    Rows,
    comparison_remark,
    entries,
    flaws_of,
    headings_of,
    number_column,
    own_turns_note,
    paragraph,
    run_by_id,
    shown_columns,
)
from harness.views.headline import finding
from harness.views.terminal.featured import print_most_different
from harness.views.terminal.summary import shared_facts
from harness.views.terminal.tables import label_with, number_table, say, show, without_intervals
from harness.wording import counted

_MOST_ROWS = 16
_MOST_ROWS_WITH_INTERVALS = 6  # each takes two lines
_MOST_DISTANCES = 6
_OF_COMPARISON = {column.name: column for column in COMPARISON_COLUMNS}
_CACHE = number_column("cache_bytes", "cache, MB", formats.megabytes)


def print_verdict(results: Results, with_answers: bool = True) -> None:
    verdict = finding(results).verdict
    say(verdict, "bold")
    _print_table(results.of_quality, verdict)
    if with_answers:
        print_most_different(results.of_quality)


def _print_table(results: Results, verdict: str) -> None:
    all_rows = _rows(results)
    named = {run_id for run_id, setting in results.standings.settings.items() if setting in verdict}
    named_first = sorted(all_rows, key=lambda row: row["run_id"] not in named)
    shown = {row["run_id"] for row in named_first[:_MOST_ROWS]}
    rows = [row for row in all_rows if row["run_id"] in shown]
    columns = shown_columns(rows, _columns(results))
    cells = entries(rows, columns)
    if len(rows) > _MOST_ROWS_WITH_INTERVALS:
        cells = list(map(without_intervals, cells))
    say(f"\n{' · '.join(shared_facts(results))}")
    show(number_table(["run"], headings_of(columns), [_label(row, results) for row in rows], cells))
    notes = list(_key(results, {column.name for column in columns}))
    if any(entry.below for row in cells for entry in row):
        notes.append("Ranges are 95% intervals.")
    if len(all_rows) > len(rows):
        notes.append(f"This leaves out {counted(len(all_rows) - len(rows), 'run')}.")
    say(paragraph(*notes, "--verbose prints more."), "dim")


def _rows(results: Results) -> Rows:
    """Each baseline, followed by the runs that are compared with it. Any other runs come last."""
    rows: dict[str, dict[Any, Any]] = {
        row["run_id"]: defaultdict(lambda: None, row) for row in results.summary.to_dict("records")
    }
    for row in results.recall.to_dict("records"):
        rows[row["run_id"]][_recall_name(row["distance"])] = f"{row['accuracy'] * row['trials']:.4g}/{row['trials']}"
    figures = results.comparison.set_index("run_id").to_dict("index")
    against = defaultdict(list)
    sizes = defaultdict(list)
    for aligned in results.aligned_pairs:
        run_id = aligned.pair.run.run_id
        baseline_id = aligned.pair.baseline.run_id
        against[baseline_id].append(run_id)
        rows[run_id].update(figures[run_id])
        if aligned.turns:
            size, baseline_size = (
                aligned.decoding_caches_within() if _goes_by_kl(results) else aligned.decoding_caches()
            )
            sizes[run_id].append(size)
            sizes[baseline_id].append(baseline_size)
    for run_id, row in rows.items():
        size = max(sizes[run_id], default=row[_CACHE.name])
        row[_CACHE.name] = size if pd.notna(size) and size else None  # a server tells none
    in_order = [run_id for baseline_id, run_ids in against.items() for run_id in (baseline_id, *run_ids)]
    return [rows[run_id] for run_id in dict.fromkeys([*in_order, *rows])]


def _goes_by_kl(results: Results) -> bool:
    return results.main_metric is None and results.recall.empty


def _label(row: Row, results: Results) -> Text:
    remark = comparison_remark(row)
    flaws = flaws_of([run_by_id(results, row["run_id"])])
    unsaid = (flaw for flaw in flaws if (flaw, remark) != (EVICTED_NOTHING, TELLS_NOTHING))
    return label_with(results.labels[row["run_id"]], *unsaid, remark)


def _columns(results: Results) -> list[Column]:
    costs = [_CACHE, _OF_COMPARISON["decode_speed_ratio"], _OF_COMPARISON["compression_s"]]
    distances = [] if results.main_metric else sorted(set(results.recall["distance"]))
    if 0 < len(distances) <= _MOST_DISTANCES:
        recalled = [Column(_recall_name(distance), "str", heading=f"recall {distance:,}") for distance in distances]
        return [*costs, *recalled, _OF_COMPARISON["kl"]]
    metric = ACCURACY if distances else results.main_metric
    if metric is not None:
        quality = number_column(metric, metric, formats.metric_format(results.metric_kinds[metric]))
        return [*costs, quality, _OF_COMPARISON["kl"]]
    scored_tokens = results.summary["scored_tokens"]
    if not scored_tokens.any():
        quality = _OF_COMPARISON["same_response"]
    elif scored_tokens.nunique() == 1:
        quality = number_column("perplexity", "perplexity", formats.significant)
    else:  # perplexities over other tokens do not compare
        quality = _OF_COMPARISON["nll_delta"]
    return [*costs, quality, _OF_COMPARISON["kl"], _OF_COMPARISON["top1_agreement"]]


def _recall_name(distance: int) -> str:
    return f"recall at {distance}"


def _key(results: Results, names: set[str]) -> Iterator[str]:
    if any(aligned.compresses for aligned in results.aligned_pairs):
        yield "A cache that compresses its prompt counts at its size after that."
    if results.comparison["past_context_tokens"].any():
        yield f"{'The cache sizes and KL cover' if _goes_by_kl(results) else 'KL covers'} only the trained context."
    if names.intersection(map(_recall_name, results.recall["distance"])):
        yield "Recall is of the facts stated so many tokens earlier."
    if "kl" in names:
        yield "A KL of 0 means the same predictions."
    yield own_turns_note(results, names)
    if ACCURACY in names:
        yield unanswered_note(ACCURACY, results.run_metrics)
