"""Charts of what a cache gives for its memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from harness.analysis.columns import ENDS
from harness.analysis.intervals import Estimate, wilson
from harness.analysis.ranking import Ranking
from harness.analysis.results import Results
from harness.analysis.run_metrics import unanswered_note
from harness.views.charts.base import (
    GREY,
    MARKERS,
    PALETTE,
    Chart,
    Style,
    add_legend,
    cache_colours,
    labelled,
    log_scale,
    mark_limits,
    panel_axes,
    panels_height,
    run_panels,
    short_labels,
)

_POINT = ("run_id", "baseline_run_id", "cache", "cache_bytes")


def quality_against_memory(results: Results) -> Iterator[Chart]:
    recalls = len(results.recall) > 0
    metric = "accuracy" if recalls else "kl"
    points = pd.DataFrame(_points(results, recalls), columns=[*_POINT, metric, f"{metric}_low", f"{metric}_high"])
    if points.empty:
        return
    data = labelled(results, points.drop_duplicates("run_id"))
    standings = results.standings
    is_whole = [not standings.why_not_whole([run_id]) for run_id in data["run_id"]]
    eligible = data[is_whole] if not standings.why_undecided("kl") else data[:0]
    on_frontier = _frontier(eligible, -eligible[metric] if recalls else eligible[metric])
    data["on_frontier"] = on_frontier.reindex(data.index, fill_value=False)

    compresses = any(aligned.compresses for aligned in results.aligned_pairs)
    memory = "A conversation's cache after any compression" if compresses else "Peak cache memory of a conversation"
    caption = (
        f"{'Higher' if recalls else 'Lower'} and further left is better. Bars are 95% intervals. The dashed frontier "
        "joins the runs that no other beats in both quality and memory. Both are measured within the trained context, "
        "over the turns and tokens that all the runs have. A run that completed fewer turns is on no frontier."
    )
    draw = partial(_draw_quality, results, data, metric, f"{memory}, MB")
    yield Chart("quality_against_memory", "Quality against cache memory", caption, data, draw)


def _draw_quality(results: Results, data: pd.DataFrame, metric: str, x_label: str, figure: Figure) -> None:
    axes = figure.subplots()
    data = data.assign(size=data["cache_bytes"] / 1e6)
    colours = cache_colours(results)
    names = short_labels(data["cache"].unique())
    for number, (cache, group) in enumerate(data.groupby("cache", sort=False)):
        bars = np.abs(group[[f"{metric}_low", f"{metric}_high"]].to_numpy().T - group[metric].to_numpy())
        style: Style = {"color": colours[str(cache)], "linestyle": "none"}
        axes.errorbar(group["size"], group[metric], np.nan_to_num(bars), linewidth=1, capsize=2, **style)
        marker = MARKERS[number % len(MARKERS)]
        axes.plot(group["size"], group[metric], marker=marker, label=names[number], gid="named", zorder=3, **style)
    _draw_frontiers(axes, data[data["on_frontier"]], metric)
    log_scale(axes, "x", data["size"])
    axes.set(xlim=(data["size"].min() / 1.6, data["size"].max() * 1.6), xlabel=x_label)
    if metric == "kl":
        _set_kl_axis(axes, data)
    else:
        axes.set_ylabel("Codes recalled")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure)


def _draw_frontiers(axes: Axes, points: pd.DataFrame, metric: str) -> None:
    """Draws each baseline's frontier. Where there is only one, its runs are named too."""
    style: Style = {"drawstyle": "steps-post", "color": GREY, "linestyle": "--", "linewidth": 1}
    for _, frontier in points.sort_values("size").groupby("baseline_run_id"):
        axes.plot(frontier["size"], frontier[metric], label="frontier", gid="named", **style)
    if points["baseline_run_id"].nunique() > 1:
        return
    for row in points.to_dict("records"):
        words = row["run"].removeprefix(row["cache"]).strip()
        if words:
            label = short_labels([words])[0].replace(" ", "\n")
            place = (row["size"], row[metric])
            axes.annotate(label, place, (4, 4), textcoords="offset points", fontsize=6.5, color=GREY)


def _set_kl_axis(axes: Axes, data: pd.DataFrame) -> None:
    axes.set_ylabel("KL from the baseline, nats")
    highest = data["kl"].max()
    lowest = data.loc[data["kl"] > 0, "kl"].min()
    if highest > 20 * lowest:
        # On a linear scale, the best runs would all lie on the axis. This one is linear only near the baseline's 0.
        linear = 10 ** np.floor(np.log10(max(lowest, highest / 300)))
        axes.set_yscale("symlog", linthresh=linear, linscale=0.5)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set_ylim(-linear / 4, 1.3 * max(highest, data["kl_high"].max()))


def _points(results: Results, recalls: bool) -> Iterator[tuple[Any, ...]]:
    """Yields each baseline and its runs, with size and quality over the same tokens."""
    standings = results.standings
    competing = [run_id for contender in standings.contenders("kl") for run_id in contender.run_ids]
    rows = standings.comparison.set_index("run_id").loc[competing].dropna(subset="kl")
    for aligned in standings.aligned_pairs:
        run = aligned.pair.run
        baseline = aligned.pair.baseline
        if run.run_id not in rows.index:
            continue
        quality = Estimate(*(rows[f"kl{end}"][run.run_id] for end in ENDS))
        baseline_quality = Estimate(0.0)
        if recalls:
            marks = aligned.marks[~np.isnan(aligned.marks).any(axis=1)]
            if not len(marks):
                continue
            quality, baseline_quality = (wilson(share, len(marks)) for share in marks.mean(axis=0))
        size, baseline_size = aligned.decoding_caches_within()
        yield baseline.run_id, baseline.run_id, baseline.manifest.cache, baseline_size, *baseline_quality
        yield run.run_id, baseline.run_id, run.manifest.cache, size, *quality


def _frontier(data: pd.DataFrame, cost: "pd.Series[float]") -> "pd.Series[bool]":
    """Marks the runs that no other run of their baseline beats in size or cost without losing in the other."""
    sizes = data["cache_bytes"].to_numpy()[:, None]
    costs = cost.to_numpy()[:, None]
    baselines = data["baseline_run_id"].to_numpy()[:, None]
    is_no_better = (sizes >= sizes.T) & (costs >= costs.T)  # [run, other run]
    is_worse = (sizes > sizes.T) | (costs > costs.T)
    beaten = (baselines == baselines.T) & is_no_better & is_worse
    return pd.Series(~beaten.any(axis=1), index=data.index)


def recall_by_distance(results: Results) -> Iterator[Chart]:
    if results.recall.empty:
        return
    data = labelled(
        results, results.recall[["run_id", "distance", "trials", "accuracy", "accuracy_low", "accuracy_high"]]
    )
    panels, rest = run_panels(results, list(data["run_id"].unique()))

    def draw(figure: Figure) -> None:
        titles = [panel.title for panel in panels]
        grid = panel_axes(figure, titles, "Tokens from the fact to its answer", "Codes recalled")
        for axes, panel in zip(grid, panels, strict=True):
            for number, (run_id, style) in enumerate(panel.styles.items()):
                points = data[data["run_id"] == run_id]
                ends = (points["accuracy_low"], points["accuracy_high"])
                axes.vlines(points["distance"], *ends, color=style["color"], linewidth=1, alpha=0.4)
                # Hollow, and each smaller than the last, so that runs with equal figures all show.
                size = 10 - 7 * number / len(panel.styles)
                marks: Style = {"marker": MARKERS[number % len(MARKERS)], "markersize": size, "fillstyle": "none"}
                axes.plot(points["distance"], points["accuracy"], gid="named", **marks, **style)
            log_scale(axes, "x", data["distance"])
            axes.set_xticks(sorted(data["distance"].unique()))
            axes.set_ylim(-0.05, 1.05)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if len(panels) == 1:
            mark_limits(results, grid[0], list(panels[0].styles))
        add_legend(figure)

    caption = f"A code that was evicted cannot be recalled, with sinks or without. Bars are 95% intervals.{rest}"
    yield Chart("recall_by_distance", "Recall by distance", caption, data, draw, panels_height(len(panels)))


# ~ Each setting's mean of the ranking's metric, with its interval.


_MOST_ROWS = 36


def metric_by_setting(results: Results) -> Iterator[Chart]:
    ranking = results.main_ranking
    if ranking is not None:
        count = len(ranking.table)
        caption = (
            f"These are means over {ranking.units}, with 95% intervals. "
            "Two settings whose intervals overlap may still differ when they are compared turn by turn."
        )
        if count > _MOST_ROWS:
            caption += f" The first {_MOST_ROWS} of {count} are drawn; the data file has them all."
        caption = f"{caption} {unanswered_note(ranking.metric, results.run_metrics)}".rstrip()
        title = f"{ranking.metric} by setting"
        height = 0.9 + 0.2 * min(count, _MOST_ROWS)
        yield Chart("metric_by_setting", title, caption, ranking.table, partial(_draw, ranking), height)


def _draw(ranking: Ranking, figure: Figure) -> None:
    axes = figure.subplots()
    rows = ranking.table.head(_MOST_ROWS)
    places = np.arange(len(rows))
    axes.hlines(places, rows["mean_low"], rows["mean_high"], color=GREY, linewidth=1)
    axes.plot(rows["mean"], places, "o", color=PALETTE[0], clip_on=False)
    axes.set_yticks(places, short_labels(rows["setting"]))
    axes.set(xlabel=ranking.metric, ylim=(len(rows) - 0.5, -0.5))
    if ranking.kind.is_share:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
