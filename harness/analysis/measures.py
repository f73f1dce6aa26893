"""What can be measured: a metric, or a column of the summary, the comparison, the speed table or the turns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis import intervals
from harness.analysis import number_formats as formats
from harness.analysis.columns import ENDS, PER_BATCH, SUMMARY_COLUMNS, TURN_KEY_COLUMNS, Column
from harness.analysis.comparison import COMPARISON_COLUMNS, LESS_IS_BETTER, SHARES
from harness.analysis.intervals import Estimate, mean_estimate, numbered, task_balanced, units_of
from harness.analysis.results import Results
from harness.analysis.run_state import is_one_stream
from harness.analysis.standings import mean_of_seeds
from harness.analysis.tables import SPEED_COLUMNS
from harness.errors import InputError
from harness.metrics import Kind
from harness.metrics.builtin import SHARE
from harness.store.scores import TIE
from harness.tasks.speed import MEASURED
from harness.wording import listed, suggest

_TURN_KEY = ["run_id", *(column.name for column in TURN_KEY_COLUMNS)]
_LOSSES = ("mean_nll", "perplexity")
_BY_TOKEN = {"kl": intervals.positive_mean_interval, "top1_agreement": intervals.share_interval}
_TITLES = {
    "kl": "KL divergence, nats",
    "mean_nll": "mean loss, nats",
    "allocated_cache_bytes": "cache memory at the answer's end, MB",
}
_OVER_PROMPTS = "with 95% intervals over prompts"


@dataclass(frozen=True, eq=False)
class Measure:
    name: str
    title: str
    show: formats.Show
    # The observations: each has a `run_id`, a `value`, and the fields of the turn that were asked for.
    rows: pd.DataFrame
    estimate: Callable[[pd.DataFrame], Estimate]  # from the rows of one group
    method: str  # what the figures are, as in "means with 95% intervals"
    lowest_first: bool
    is_share: bool = False
    is_metric: bool = False
    is_of_comparison: bool = False  # its rows are the runs' figures against their baselines


def find_measure(results: Results, name: str, fields: Sequence[str]) -> Measure:
    """Where a name is in several tables, the run's own figure is taken, unless `fields` tell turns apart."""
    if name in results.metric_kinds or name == "correct":
        return _of_metric(results, "accuracy" if name == "correct" else name, fields)
    if len(results.speed) and _column(name, SPEED_COLUMNS):
        return _of_speed(results, name, fields)
    if len(results.speed) and name in PER_BATCH and "context_tokens" not in fields:
        raise InputError(
            f"Under task=speed, {name} mixes the context lengths. Use ttft_s, token_s or throughput_tokens_per_s."
        )
    if name in _LOSSES:
        return _of_losses(results, name, fields)
    if not fields:
        if _column(name, COMPARISON_COLUMNS) and (results.pairs or not _column(name, SUMMARY_COLUMNS)):
            return replace(_of_runs(results.standings.comparison, name, COMPARISON_COLUMNS, []), is_of_comparison=True)
        if _column(name, SUMMARY_COLUMNS):
            return _of_runs(results.summary, name, SUMMARY_COLUMNS, [])
    if _column(name, COMPARISON_COLUMNS) and name in results.paired_turns:
        return _of_paired_turns(results, name, fields)
    if name in results.brief_turns:
        return _of_turns(results, name, fields)
    if _column(name, (*COMPARISON_COLUMNS, *SUMMARY_COLUMNS)):
        raise InputError(f"{name} has one value for each run, so it cannot be shown by {listed(fields)}.")
    known = [column.name for column in (*SUMMARY_COLUMNS, *COMPARISON_COLUMNS) if column.is_number]
    raise InputError(f"These runs have no metric or column {name}. {suggest(name, [*results.metric_kinds, *known])}")


def main_measure(results: Results) -> str | None:
    """The figure that says most about the quality of these runs, if any does."""
    if len(results.recall):
        return "accuracy"
    if results.main_metric is not None:
        return results.main_metric
    if results.comparison["kl"].notna().sum() > 1:
        return "kl"
    return "perplexity" if results.summary["perplexity"].notna().any() else None


def is_outcome(results: Results, name: str) -> bool:
    """Whether the name is of a figure that each run came out with, and not of something to group by."""
    if len(results.speed) and f"{name}_low" in results.speed:
        return True
    return name in results.metric_kinds or bool(_column(name, (*SUMMARY_COLUMNS, *COMPARISON_COLUMNS)))


def _column(name: str, columns: Sequence[Column]) -> Column | None:
    return next((column for column in columns if column.name == name and column.is_number), None)


def _title_and_format(name: str, columns: Sequence[Column]) -> tuple[str, formats.Show]:
    column = _column(name, columns) or Column(name, "float64")
    return _TITLES.get(name) or column.heading or name, column.show


def _is_cost(name: str) -> bool:
    is_time_or_size = name.endswith(("_s", "_bytes", "_p50", "_p95")) and not name.endswith("_per_s")
    return name in (*LESS_IS_BETTER, *_LOSSES) or is_time_or_size


def _turn_rows(results: Results, values: Any, fields: Sequence[str]) -> pd.DataFrame:
    turns = results.brief_turns
    keys = (run.task.prompt_key(turn.prompt_id, turn.prompt_text) for run in results.runs for turn in run.turns)
    prompts = numbered(keys)
    rows = turns[list(dict.fromkeys([*_TURN_KEY, "category", *fields]))]
    return rows.assign(value=values, prompt_number=prompts)


def _units(results: Results, prompt_numbers: "pd.Series[int]") -> np.ndarray:
    return units_of(pd.factorize(prompt_numbers)[0], any(map(is_one_stream, results.runs)))


def _mean_over_turns(results: Results, kind: Kind, by_task: bool, rows: pd.DataFrame) -> Estimate:
    """Averages over each turn's samples and seeds first, so that every turn counts once."""
    turns = rows.groupby(["prompt_number", "turn"], sort=False)
    means = turns["value"].mean()
    values = task_balanced(means.to_numpy(), list(turns["category"].first())) if by_task else means.to_numpy()
    return mean_estimate(values, _units(results, means.reset_index()["prompt_number"]), kind)


def _of_metric(results: Results, name: str, fields: Sequence[str]) -> Measure:
    kind = results.metric_kinds.get(name, SHARE)
    rows = _turn_rows(results, np.concatenate([metrics.column(name) for metrics in results.run_metrics]), fields)
    by_task = results.run_metrics[0].is_by_task(name)
    means = "means of the tasks" if by_task and "category" not in fields else "means"
    method = f"{means}, {_OVER_PROMPTS}"
    baselines = {metrics.run.run_id for metrics in results.run_metrics if metrics.is_baseline_in(name)}

    def estimate(group: pd.DataFrame) -> Estimate:
        if baselines.issuperset(group["run_id"]):  # a baseline's own win rate is exact
            return Estimate(TIE, TIE, TIE)
        return _mean_over_turns(results, kind, by_task, group)

    show = formats.metric_format(kind)
    return Measure(name, name, show, rows, estimate, method, kind.lowest_first, kind.is_share, is_metric=True)


def _of_turns(results: Results, name: str, fields: Sequence[str]) -> Measure:
    turns = results.brief_turns
    if not pd.api.types.is_numeric_dtype(turns[name]):
        raise InputError(f"{name} does not hold numbers, so it has no mean.")
    rows = _turn_rows(results, _own_values(turns, name), fields)
    kind = SHARE if pd.api.types.is_bool_dtype(turns[name]) else Kind()
    title, show = (name, formats.percent) if kind.is_share else _title_and_format(name, SUMMARY_COLUMNS)
    estimate = partial(_mean_over_turns, results, kind, False)
    return Measure(name, title, show, rows, estimate, f"means of turns, {_OVER_PROMPTS}", _is_cost(name), kind.is_share)


def _own_values(table: pd.DataFrame, name: str) -> "pd.Series[float]":
    if name in PER_BATCH and "shared_batch" in table and table["shared_batch"].all():
        raise InputError(
            f"These runs shared batches, so they have no {name} of their own. "
            "To time each run alone, give runner.batch_size a number."
        )
    return table[name].astype(float)


def _mean_over_tokens(results: Results, name: str, rows: pd.DataFrame) -> Estimate:
    units = _units(results, rows["prompt_number"])
    totals = np.bincount(units, rows["value"] * rows["weight"])
    found = _BY_TOKEN.get(name, intervals.mean_interval)(totals, np.bincount(units, rows["weight"]))
    return Estimate(*map(float, np.exp(found))) if name == "perplexity" else found


def _of_losses(results: Results, name: str, fields: Sequence[str]) -> Measure:
    losses = [
        turn.tokens.nll if name == "mean_nll" else run.task.scored_losses(turn)
        for run in results.runs
        for turn in run.turns
    ]
    # A loss that was not finite spoils its whole group, since a mean over the others would flatter the run.
    means = [np.nan_to_num(np.mean(nll), nan=math.inf) if len(nll) else math.nan for nll in losses]
    rows = _turn_rows(results, means, fields).assign(weight=list(map(len, losses)))
    estimate = partial(_mean_over_tokens, results, name)
    title, show = _title_and_format(name, SUMMARY_COLUMNS)
    return Measure(name, title, show, rows, estimate, f"taken over tokens, {_OVER_PROMPTS}", lowest_first=True)


def _of_paired_turns(results: Results, name: str, fields: Sequence[str]) -> Measure:
    paired = results.paired_turns
    weights = 1 if name == "same_response" else paired["paired_tokens"] - paired["past_context_tokens"]
    observed = paired[_TURN_KEY].assign(value=paired[name].astype(float), weight=weights)
    rows = _turn_rows(results, math.nan, fields).drop(columns="value").merge(observed, "left", on=_TURN_KEY)
    estimate = partial(_mean_over_tokens, results, "top1_agreement" if name in SHARES else name)
    method = f"means against each run's baseline, {_OVER_PROMPTS}"
    title, show = _title_and_format(name, COMPARISON_COLUMNS)
    return Measure(name, title, show, rows, estimate, method, _is_cost(name), name in SHARES)


def _of_speed(results: Results, name: str, fields: Sequence[str]) -> Measure:
    others = [field for field in fields if field not in results.speed]
    if others:
        raise InputError(f"Under task=speed, {name} can be shown by keys and context_tokens, and not by {others[0]}.")
    fitting = results.speed[results.speed["status"] == MEASURED]
    return _of_runs(fitting, name, SPEED_COLUMNS, ["context_tokens", *fields])


def _of_runs(table: pd.DataFrame, name: str, columns: Sequence[Column], fields: Sequence[str]) -> Measure:
    has_intervals = f"{name}_low" in table
    rows = table[list(dict.fromkeys(["run_id", *fields]))].assign(value=_own_values(table, name))
    method = "each run's own, with 95% intervals where there are several seeds"
    if has_intervals:
        rows = rows.assign(**{f"value{end}": table[name + end] for end in ENDS[1:]})
        method = "each run's own, with their 95% intervals"
    estimate = partial(mean_of_seeds, name="value") if has_intervals else _mean_of_runs
    title, show = _title_and_format(name, columns)
    return Measure(name, title, show, rows, estimate, method, _is_cost(name), name in SHARES)


def _mean_of_runs(rows: pd.DataFrame) -> Estimate:
    return intervals.mean_interval(rows["value"], np.ones(len(rows)))
