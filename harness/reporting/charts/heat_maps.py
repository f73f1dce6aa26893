"""Heat maps: two swept keys against each other, and each run by category and by turn."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from harness.reporting.charts.base import Chart, labelled, short, some_runs
from harness.results.collection import Results
from harness.results.labels import varying_keys
from harness.results.number_formats import Show, metric_format, nats, percent, significant
from harness.settings.keys import BEAMS_ONLY, FOLLOWER_KEYS, NO_EFFECT_KEYS, SAMPLING_ONLY

_MOST_ROWS = 24
_MOST_COLUMNS = 12
_IMPLIED = (*FOLLOWER_KEYS, "template.name", "template.date")
_NO_VALUE = "does not apply"
_OWN_LOSS = "Mean loss of each run's own answers, nats"


@dataclass(frozen=True)
class _Metric:
    column: str
    title: str
    show: Show


_KL = _Metric("kl", "KL from the baseline, nats", nats)


def two_keys(results: Results) -> Iterator[Chart]:
    rows, metric = _by_run(results)
    rows = rows.dropna(subset=metric.column)
    # A seed only repeats a setting, so it is the last choice.
    swept = [
        key
        for key in varying_keys([run.settings for run in results.runs])
        if key not in (*_IMPLIED, *NO_EFFECT_KEYS) or key == "prompts.format"
    ]
    keys = [
        key
        for key in ("cache", "template", *sorted(swept, key=lambda key: key == "seed"))
        if _values(rows, key).nunique() > 1
    ]
    crossed = (pair for pair in itertools.combinations(keys, 2) if _are_crossed(*(_values(rows, key) for key in pair)))
    pair = next(crossed, None)
    if pair is None:
        return
    data = pd.DataFrame(
        {"run_id": rows["run_id"], **{key: _values(rows, key) for key in pair}, metric.column: rows[metric.column]}
    )
    spread = data
    orders = []
    for key in pair:
        every = list(data[key].unique()) if key == "cache" else sorted(data[key].dropna().unique())
        # A greedy run is the same at each top_p. A cache that lacks a key is not at any of its values.
        lacking = every if key in (*SAMPLING_ONLY, *BEAMS_ONLY) else [_NO_VALUE]
        choices: Any = [[str(one) for one in (lacking if pd.isna(value) else [value])] for value in spread[key]]
        spread = spread.assign(**{key: choices}).explode(key)
        orders.append([name for name in (*map(str, every), _NO_VALUE) if name in set(spread[key])])
    grid = spread.pivot_table(metric.column, pair[0], pair[1], "mean").reindex(index=orders[0], columns=orders[1])
    caption = f"{metric.title}."
    if spread.duplicated(list(pair)).any():
        caption += " Runs that share a cell are averaged."
    yield _heat_map("two_keys", f"{pair[0]} against {pair[1]}", caption, labelled(results, data), grid, metric)


def _by_run(results: Results) -> tuple[pd.DataFrame, _Metric]:
    if len(results.recall):
        return results.summary, _Metric("accuracy", "Codes recalled", percent)
    if results.comparison["kl"].notna().sum() > 1:
        return results.comparison, _KL
    metric = _main(results)
    if metric:
        return results.summary, metric
    if results.summary["perplexity"].notna().any():
        return results.summary, _Metric("perplexity", "Perplexity", significant)
    return results.summary, _Metric("mean_nll", _OWN_LOSS, significant)


def _main(results: Results) -> _Metric | None:
    name = results.main_metric
    return None if name is None else _Metric(name, f"Mean {name}", metric_format(results.metric_kinds[name]))


def _values(rows: pd.DataFrame, key: str) -> "pd.Series[Any]":
    values = rows[key].astype(object)
    if key == "cache.bits":  # here, no value is a value
        return values.map(lambda bits: "none" if pd.isna(bits) else str(bits))
    return values


def _are_crossed(one: "pd.Series[Any]", other: "pd.Series[Any]") -> bool:
    """Tells whether two keys vary independently, and not only because one follows from the other."""
    return len(set(zip(one.astype(str).fillna(""), other.astype(str).fillna(""), strict=True))) > max(
        one.nunique(dropna=False), other.nunique(dropna=False)
    )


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
        shown, rest = some_runs(results, [run_id for run_id in results.labels if run_id in present], _MOST_ROWS)
        grid = data.pivot_table(metric.column, "run_id", column).reindex(shown).rename(index=results.labels)
        grid = grid.rename_axis(index=None, columns="turn within its prompt, from 0" if column == "turn" else column)
        caption = f"{metric.title}. A cell may rest on few turns; the data file counts them.{rest}"
        if streams:
            caption += " Runs that are one long conversation are left out."
        yield _heat_map(f"by_{column}", f"Results by {column}", caption, data, grid, metric)


def _by_turn(results: Results) -> tuple[pd.DataFrame, _Metric]:
    """Gives each turn's KL, or else its main metric, or else its loss. `tokens` is the turn's weight."""
    turns = results.paired_turns.dropna(subset="kl")
    if len(turns):
        return turns.assign(tokens=turns["paired_tokens"] - turns["past_context_tokens"]), _KL
    turns = results.turns[["run_id", "category", "turn"]]
    main = _main(results)
    if main is not None:
        values = results.turns["correct" if main.column == "accuracy" else main.column].astype(float)
        return turns.assign(**{main.column: values}, tokens=1).dropna(subset=main.column), main
    tokens = [turn.tokens for run in results.runs for turn in run.turns]
    finite_losses = ([nll for nll in columns.nll if not math.isnan(nll)] for columns in tokens)
    turns = turns.assign(nll=[fmean(losses or [math.nan]) for losses in finite_losses], tokens=list(map(len, tokens)))
    title = "Mean loss, nats" if results.summary["scored_tokens"].any() else _OWN_LOSS
    return turns[turns["tokens"] > 0], _Metric("nll", title, significant)


def _heat_map(name: str, title: str, caption: str, data: pd.DataFrame, grid: pd.DataFrame, metric: _Metric) -> Chart:
    if len(grid) > _MOST_ROWS or len(grid.columns) > _MOST_COLUMNS:
        caption += " Only the first rows and columns are drawn; the data file has them all."
    grid = grid.iloc[:_MOST_ROWS, :_MOST_COLUMNS]
    return Chart(name, title, caption, data, partial(_draw, grid, metric), height=1.3 + 0.28 * len(grid))


def _draw(grid: pd.DataFrame, metric: _Metric, figure: Figure) -> None:
    axes = figure.subplots()
    values = np.ma.masked_invalid(grid.to_numpy(dtype=float))
    low = min(0, values.min())
    high = values.max() + 1e-6
    axes.pcolormesh(values, cmap="Blues", vmin=low, vmax=high, edgecolors="white", linewidth=1)
    for (row, column), value in np.ndenumerate(values.filled(np.nan)):
        if np.isfinite(value):
            colour = "white" if value > low + 0.55 * (high - low) else "black"
            axes.text(column + 0.5, row + 0.5, metric.show(value), ha="center", va="center", color=colour, fontsize=7.5)
    names = [short(name) for name in grid.columns]
    slant: dict[str, Any] = (
        {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) * len(names) > 50 else {}
    )
    axes.set_xticks(np.arange(len(names)) + 0.5, names, **slant)
    axes.set_yticks(np.arange(len(grid)) + 0.5, [short(name) for name in grid.index])
    axes.set(xlabel=grid.columns.name, ylabel=grid.index.name, ylim=(len(grid), 0), frame_on=False)
    axes.set_title(metric.title, loc="left", fontsize=8.5)
    axes.tick_params(length=0)
    axes.grid(False)
