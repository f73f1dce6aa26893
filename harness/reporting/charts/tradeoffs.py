"""Charts of what a cache gives for its memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from harness.reporting.charts import base as chart
from harness.reporting.charts.base import GREY, Chart
from harness.results.collection import Results
from harness.results.compare.estimates import comparable
from harness.results.intervals import wilson

_POINT = ("run_id", "baseline_run_id", "cache", "cache_bytes")
_MARKERS = "osD^vP<>"


def quality_against_memory(results: Results) -> Iterator[Chart]:
    recalls = len(results.recall) > 0
    metric = "accuracy" if recalls else "kl"
    points = pd.DataFrame(_points(results, recalls), columns=[*_POINT, metric, f"{metric}_low", f"{metric}_high"])
    if points.empty:
        return
    data = chart.labelled(results, points.drop_duplicates("run_id"))
    data["on_frontier"] = _frontier(data, -data[metric] if recalls else data[metric])

    def draw(figure: Figure) -> None:
        axes, colours, size = figure.subplots(), chart.cache_colours(results), data["cache_bytes"] / 1e6
        for number, (cache, own) in enumerate(data.groupby("cache", sort=False)):
            bars = np.abs(own[[f"{metric}_low", f"{metric}_high"]].to_numpy().T - own[metric].to_numpy())
            style: dict[str, Any] = {"color": colours[str(cache)], "linestyle": "none"}
            axes.errorbar(size[own.index], own[metric], np.nan_to_num(bars), linewidth=1, capsize=2, **style)
            marker = _MARKERS[number % len(_MARKERS)]
            axes.plot(
                size[own.index], own[metric], marker=marker, label=chart.short(cache), gid="named", zorder=3, **style
            )
        for number, (_, own) in enumerate(data[data["on_frontier"]].groupby("baseline_run_id")):
            own = own.sort_values("cache_bytes")
            gid = None if number else "named"
            axes.plot(
                size[own.index],
                own[metric],
                drawstyle="steps-post",
                color=GREY,
                ls="--",
                lw=1,
                label="frontier",
                gid=gid,
            )
        for row in data[data["on_frontier"]].to_dict("records") if data["baseline_run_id"].nunique() == 1 else ():
            if words := row["run"].removeprefix(row["cache"]).strip():
                place = (row["cache_bytes"] / 1e6, row[metric])
                axes.annotate(
                    chart.short(words).replace(" ", "\n"),
                    place,
                    (4, 4),
                    textcoords="offset points",
                    fontsize=6.5,
                    color=GREY,
                )
        chart.log_scale(axes, "x", size)
        axes.set(xlim=(size.min() / 1.6, size.max() * 1.6), xlabel="Peak cache memory of a conversation, MB")
        axes.set_ylabel("Codes recalled" if recalls else "KL from the baseline, nats")
        if recalls:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif (highest := data["kl"].max()) > 20 * (lowest := data.loc[data["kl"] > 0, "kl"].min()):
            # Or the best runs would all lie on the axis. It is linear near 0, where the baseline is.
            linear = 10 ** np.floor(np.log10(max(lowest, highest / 300)))
            axes.set_yscale("symlog", linthresh=linear, linscale=0.5)
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.set_ylim(-linear / 4, 1.3 * max(highest, data["kl_high"].max()))
        chart.add_legend(figure, axes)

    caption = (
        f"{'Higher' if recalls else 'Lower'} and further left is better. Bars are 95% intervals. No other run of the "
        "same baseline beats one on the frontier in both. Both axes end with the trained context, and a run that was "
        "measured on other tokens than the rest is left out."
    )
    yield Chart("quality_against_memory", "Quality against cache memory", caption, data, draw)


def _points(results: Results, recalls: bool) -> Iterator[tuple[Any, ...]]:
    """Each baseline and its runs, with size and quality over the same tokens."""
    rows = comparable(results.comparison).set_index("run_id")
    for paired in (paired for paired in results.paired if paired.pair.run.manifest["run_id"] in rows.index):
        run, baseline = paired.pair.run.manifest, paired.pair.baseline.manifest
        qualities: list[Any] = [rows.loc[run["run_id"], ["kl", "kl_low", "kl_high"]].tolist(), [0.0, np.nan, np.nan]]
        if recalls:
            marked = paired.turns.dropna(subset="accuracy_delta")
            if marked.empty:
                continue
            qualities = [wilson(float(marked[name].mean()), len(marked)) for name in ("correct", "baseline_correct")]
        for side, size, quality in reversed(list(zip((run, baseline), paired.sizes_within(), qualities, strict=True))):
            yield side["run_id"], baseline["run_id"], side["cache"], size, *quality


def _frontier(data: pd.DataFrame, cost: "pd.Series[float]") -> "pd.Series[bool]":
    size, own, group = (column.to_numpy()[:, None] for column in (data["cache_bytes"], cost, data["baseline_run_id"]))
    beaten = (group == group.T) & (size >= size.T) & (own >= own.T) & ((size > size.T) | (own > own.T))
    return pd.Series(~beaten.any(axis=1), index=data.index)


def recall_by_distance(results: Results) -> Iterator[Chart]:
    if results.recall.empty:
        return
    data = chart.labelled(
        results, results.recall[["run_id", "distance", "trials", "accuracy", "accuracy_low", "accuracy_high"]]
    )
    shown, rest = chart.some_runs(results, list(data["run_id"].unique()), chart.MOST_LINES)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for number, (run_id, style) in enumerate(chart.line_styles(results, shown).items()):
            own = data[data["run_id"] == run_id]
            places = own["distance"] * 1.025 ** (number - (len(shown) - 1) / 2)  # apart, so that equal runs show
            axes.vlines(places, own["accuracy_low"], own["accuracy_high"], color=style["color"], linewidth=1, alpha=0.5)
            axes.plot(places, own["accuracy"], marker=_MARKERS[number % len(_MARKERS)], gid="named", **style)
        chart.log_scale(axes, "x", data["distance"])
        axes.set_xticks(sorted(data["distance"].unique()))
        axes.set(xlabel="Tokens from the fact to its answer", ylabel="Codes recalled", ylim=(-0.04, 1.04))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        chart.mark_limits(results, axes, shown)
        chart.add_legend(figure, axes)

    caption = f"A code that was evicted cannot be recalled, with sinks or without. Bars are 95% intervals.{rest}"
    yield Chart("recall_by_distance", "Recall by distance", caption, data, draw)
