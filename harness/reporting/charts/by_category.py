"""Heat maps of each run by category and by turn."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import pandas as pd

from harness.reporting.charts.base import Chart, labelled, some_runs
from harness.reporting.charts.crossed_keys import ANSWER_LOSS
from harness.reporting.charts.heat_map import heat_map
from harness.results.benchmarks import benchmark_metrics
from harness.results.collection import Results
from harness.results.number_formats import Show, metric_format, nats, significant

_MOST_RUNS = 36
_MOST_GROUPS = 72  # MMLU has 57 subjects


@dataclass(frozen=True)
class _Metric:
    column: str
    title: str
    show: Show


_KL = _Metric("kl", "KL from the baseline, nats", nats)


def by_category_and_turn(results: Results) -> Iterator[Chart]:
    turns, metric = _by_turn(results)
    # Within one long conversation, a turn's place in it would pass for its category's doing.
    streams = [run.run_id for run in results.runs if run.settings.get("prompts.conversation") == "continuous"]
    turns = turns[~turns["run_id"].isin(streams)]
    turns = turns.assign(total=turns[metric.column] * turns["tokens"])
    for column in ("category", "turn"):
        if turns[column].nunique() < 2:
            continue
        groups = turns.assign(category=turns["category"].fillna("(none)")).groupby(["run_id", column])
        data = groups.agg(turns=("total", "size"), tokens=("tokens", "sum"), total=("total", "sum"))
        data[metric.column] = data.pop("total") / data["tokens"]
        data = labelled(results, data.reset_index())
        if metric.column not in ("kl", "nll"):  # each turn counts once
            data = data.drop(columns="tokens")
        present = set(data["run_id"])
        shown, rest = some_runs(results, [run_id for run_id in results.labels if run_id in present], _MOST_RUNS)
        grid = data.pivot_table(metric.column, "run_id", column).reindex(shown).rename(index=results.labels)
        grid = grid.rename_axis(index=None, columns="turn within its prompt, from 0" if column == "turn" else column)
        caption = f"{metric.title}. A cell may rest on few turns; the data file counts them.{rest}"
        if streams:
            caption += " Runs that are one long conversation are left out."
        if len(grid.columns) > _MOST_GROUPS:
            caption += f" The first {_MOST_GROUPS} of {len(grid.columns)} are drawn; the data file has them all."
        grid = grid.iloc[:, :_MOST_GROUPS]
        # Many long names read better down the side.
        is_turned = column == "category" and len(grid.columns) > max(len(grid), 6)
        grids = {"": grid.T if is_turned else grid}
        yield heat_map(f"by_{column}", f"Results by {column}", caption, data, grids, metric.show, metric.title)


def _by_turn(results: Results) -> tuple[pd.DataFrame, _Metric]:
    """Gives each turn's KL, or else its main metric, or else its loss. `tokens` is the turn's weight."""
    turns = results.paired_turns.dropna(subset="kl")
    if len(turns) and not benchmark_metrics(results):
        return turns.assign(tokens=turns["paired_tokens"] - turns["past_context_tokens"]), _KL
    turns = results.turns[["run_id", "category", "turn"]]
    name = results.main_metric
    if name is not None:
        values = np.concatenate([metrics.column(name) for metrics in results.measured])
        metric = _Metric(name, f"Mean {name}", metric_format(results.metric_kinds[name]))
        return turns.assign(**{name: values}, tokens=1).dropna(subset=name), metric
    tokens = [turn.tokens for run in results.runs for turn in run.turns]
    finite_losses = ([nll for nll in columns.nll if not math.isnan(nll)] for columns in tokens)
    turns = turns.assign(nll=[fmean(losses or [math.nan]) for losses in finite_losses], tokens=list(map(len, tokens)))
    title = "Mean loss, nats" if results.summary["scored_tokens"].any() else ANSWER_LOSS
    return turns[turns["tokens"] > 0], _Metric("nll", title, significant)
