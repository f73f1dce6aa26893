"""A judge's tables as people read them: by turn, by category, and for win rates the games behind them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from harness.analysis import number_formats as formats
from harness.analysis.judged import DELTA, WHOLE, judged_runs
from harness.analysis.results import Results
from harness.views.display import (
    DisplayTable,
    Entry,
    Row,
    Rows,
    entry_of,
    labels_by_saved_id,
    own_turns_note,
    paragraph,
    run_entry,
)

# A column's heading, and its entry for each run's id.
_Column = tuple[str, Mapping[str, Entry]]

_MOST_CATEGORIES = 20
_ORDINALS = ("first", "second", "third", "fourth")
_rating = "{:.2f}".format


def judge_displays(results: Results, metric: str | None = None) -> Iterator[DisplayTable]:
    judges = {one.name: one.judging for one in judged_runs(results.run_metrics) if metric in (None, one.name)}
    for name, judging in judges.items():
        rows = results.judge[results.judge["metric"] == name].to_dict("records")
        if not rows:
            continue
        if judging.is_pairwise:
            yield _win_rates(results, name, rows, judging.judge)
            yield _biases(results, name, rows)
        else:
            yield _ratings(results, name, rows, judging.judge)
        categories = _parts(rows, "category", formats.percent if judging.is_pairwise else _rating)
        if 1 < len(categories) <= _MOST_CATEGORIES:
            caption = "Intervals are 95%, and a category has few prompts."
            yield _table(results, f"{name}_by_category", f"{name} by category", categories, caption)


def _win_rates(results: Results, name: str, rows: Rows, judge: str) -> DisplayTable:
    whole = _whole(rows)
    columns = [("win rate", _estimates(whole, "mean", formats.fine_percent)), *_turns(rows, formats.fine_percent)]
    columns += _counts(whole, "wins", "ties", "losses", "failed")
    labels = labels_by_saved_id(results)
    named = {
        one.metrics.run.run_id: one.judging.opponents for one in judged_runs(results.run_metrics) if one.name == name
    }
    opponents = {row["run_id"]: ", ".join(labels.get(one, one) for one in named[row["run_id"]]) for row in whole}
    against = set(opponents.values())
    caption = (
        f"Each pair was judged by {judge or 'a judge'} in both orders. A win needs both games, and a tie counts half. "
        "A pair with a failed verdict is left out. Intervals are 95%, over prompts."
    )
    caption = paragraph(caption, own_turns_note(results, [name]))
    if len(against) == 1:
        return _table(results, name, f"{name} against {against.pop()}", columns, caption)
    return _table(results, name, name, columns, caption, opponents)


def _whole(rows: Rows) -> list[Row]:
    return [row for row in rows if row["by"] == WHOLE]


def _estimates(rows: Rows, name: str, show: formats.Show) -> dict[str, Entry]:
    return {row["run_id"]: entry_of(row, name, show) for row in rows if pd.notna(row[name])}


def _turns(rows: Rows, show: formats.Show) -> list[_Column]:
    turns = _parts(rows, "turn", show)
    if len(turns) < 2 or max(int(turn) for turn, _ in turns) >= len(_ORDINALS):
        return []
    return [(f"{_ORDINALS[int(turn)]} turn", entries) for turn, entries in sorted(turns, key=lambda part: part[0])]


def _parts(rows: Rows, field: str, show: formats.Show) -> list[_Column]:
    parts = [row for row in rows if row["by"] == field]
    values = dict.fromkeys(row[field] for row in parts)
    return [(str(value), _estimates([row for row in parts if row[field] == value], "mean", show)) for value in values]


def _counts(rows: Rows, *names: str) -> list[_Column]:
    return [(name, _estimates(rows, name, formats.count)) for name in names]


def _table(
    results: Results,
    name: str,
    title: str,
    columns: Sequence[_Column],
    caption: str,
    opponents: Mapping[str, str] | None = None,
) -> DisplayTable:
    columns = [(heading, entries) for heading, entries in columns if any(entry.text for entry in entries.values())]
    run_ids = [run_id for run_id in results.labels if any(run_id in entries for _, entries in columns)]
    rows = [
        [
            run_entry(results, run_id, f"against {opponents[run_id]}" if opponents else ""),
            *(entries.get(run_id, Entry("")) for _, entries in columns),
        ]
        for run_id in run_ids
    ]
    file_name = re.sub(r"\W", "_", name)  # an export names a file after it, and the folder may be someone else's
    return DisplayTable(file_name, title, ["run"], [heading for heading, _ in columns], rows, caption, run_ids)


def _biases(results: Results, name: str, rows: Rows) -> DisplayTable:
    whole = _whole(rows)
    swaps = {row["run_id"]: _share(row["swap_changed"], row["judged"]) for row in whole}
    longer = {row["run_id"]: _share(row["longer_wins"], row["wins"] + row["losses"]) for row in whole}
    columns = [
        ("swap changed the verdict", swaps),
        ("longer by, characters", _estimates(whole, "length_delta", "{:+,.0f}".format)),
        ("longer answer won", longer),
    ]
    caption = (
        "A pair whose verdict changed with the order is a tie. The length is the run's less its opponent's, with a "
        "95% interval. The longer answer's wins are among the pairs that were no tie."
    )
    return _table(results, f"{name}_biases", f"Order and length in {name}", columns, caption)


def _share(count: Any, total: int) -> Entry:
    if pd.isna(count) or not total:
        return Entry("")
    return Entry(formats.percent(count / total), count / total, f"{count:,} of {total:,}")


def _ratings(results: Results, name: str, rows: Rows, judge: str) -> DisplayTable:
    whole = _whole(rows)
    note = own_turns_note(results, [name])
    columns = [("own mean" if note else "mean", _estimates(whole, "mean", _rating)), *_turns(rows, _rating)]
    sentences = [f"These are ratings by {judge or 'a judge'}, with 95% intervals over prompts."]
    if name + DELTA in results.comparison:
        changes = _estimates(results.comparison.to_dict("records"), name + DELTA, "{:+.2f}".format)
        columns.append(("against baseline", changes))
        sentences.append("The change against a run's baseline is paired by turn.")
    columns += [("mean length", _estimates(whole, "characters", formats.count)), *_counts(whole, "judged", "failed")]
    sentences.append("Length is in characters. Failed verdicts are left out.")
    return _table(results, name, f"{name} by turn", columns, paragraph(*sentences, note))
