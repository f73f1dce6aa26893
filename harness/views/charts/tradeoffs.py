"""Charts of what each setting gives and costs: quality against memory, recall, the ranking, and speed."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from harness.analysis.breakdown import keys_along
from harness.analysis.columns import ENDS
from harness.analysis.comparison import rounding_limit
from harness.analysis.intervals import Estimate, wilson
from harness.analysis.labels import pooled_labels
from harness.analysis.ranking import Ranking
from harness.analysis.results import Results
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import WITHIN_ROUNDING
from harness.analysis.tables import SPEED_COLUMNS
from harness.tasks.speed import MEASURED
from harness.views.charts.base import (
    GREY,
    KL_LABEL,
    MOST_LINES,
    MOST_ROWS,
    PALETTE,
    Chart,
    RunPanels,
    Style,
    add_legend,
    cache_colours,
    clip_bars,
    competing_by_kl,
    labelled,
    line_styles,
    log_scale,
    mark_limits,
    marker_of,
    nth_marker,
    overflow_note,
    panel_axes,
    panels_height,
    run_panels,
    short_labels,
)
from harness.views.display import fastest_first, fills_memory, paragraph, rows_note

_POINT = ("run_id", "baseline_run_id", "cache", "cache_bytes")
# Each panel's column, its title, and the factor that turns the column into the title's unit.
_SPEED_PANELS = (
    ("token_s", "Time per token, ms", 1e3),
    ("ttft_s", "Time to first token, s", 1),
    ("throughput_tokens_per_s", "Throughput, tokens a second", 1),
    ("cache_bytes", "Cache of one row, MB", 1e-6),
    ("peak_memory_bytes", "Peak memory, MB", 1e-6),
)


# Where each run fills the same memory, the rows take the place of its peak.
_FILLED_PANELS = (
    ("throughput_tokens_per_s", "Throughput, tokens a second", 1),
    ("batch_size", "Rows", 1),
    ("cache_bytes", "Cache of one row, MB", 1e-6),
    ("token_s", "Step of all the rows, ms", 1e3),
    ("ttft_s", "First token of all the rows, s", 1),
)


class _SpeedAxis(NamedTuple):
    name: str
    column: str
    noun: str
    label: str
    key: str | None = None  # the setting that varies along it


_SPEED_AXES = (
    _SpeedAxis("speed_by_context", "context_tokens", "context length", "Context, tokens"),
    _SpeedAxis("speed_by_batch_size", "batch_size", "batch size", "Batch size", "runner.batch_size"),
    _SpeedAxis("speed_by_budget", "budget", "budget", "Budget, tokens", "cache.budget"),
)


def quality_against_memory(results: Results) -> Iterator[Chart]:
    recalls = len(results.recall) > 0
    metric = "accuracy" if recalls else "kl"
    points = pd.DataFrame(_points(results, recalls), columns=[*_POINT, *(metric + end for end in ENDS)])
    if points.empty:
        return
    data = labelled(results, points.drop_duplicates("run_id"))
    standings = results.standings
    is_whole = [not standings.why_not_whole([run_id]) for run_id in data["run_id"]]
    eligible = data[is_whole] if not standings.why_undecided("kl") else data[:0]
    compared = standings.comparison.set_index("run_id")
    limits = compared.groupby("baseline_run_id")["kl_floor"].transform("max").map(rounding_limit)
    # Runs within rounding tie in KL, so only its size puts one of them on the frontier.
    cost = -eligible[metric] if recalls else eligible[metric].clip(lower=eligible["run_id"].map(limits))
    on_frontier = _frontier(eligible, cost)
    data["on_frontier"] = on_frontier.reindex(data.index, fill_value=False)

    compresses = any(aligned.compresses for aligned in results.aligned_pairs)
    memory = "A conversation's cache after any compression" if compresses else "Peak cache memory of a conversation"
    caption = (
        f"{'Higher' if recalls else 'Lower'} and further left is better. Bars are 95% intervals. The dashed frontier "
        "joins the runs that no other beats in both quality and memory. Both are measured within the trained context, "
        "over the turns and tokens that all the runs have. A run that completed fewer turns is on no frontier."
    )
    caption = paragraph(caption, standings.rounding_note(metric))
    draw = partial(_draw_quality, results, data, metric, f"{memory}, MB")
    yield Chart("quality_against_memory", "Quality against cache memory", caption, data, draw)


def recall_by_distance(results: Results) -> Iterator[Chart]:
    if results.recall.empty:
        return
    data = labelled(results, results.recall[["run_id", "distance", "trials", *(f"accuracy{end}" for end in ENDS)]])
    panels, rest = run_panels(results, data)
    caption = "A code that was evicted cannot be recalled, with sinks or without. Bars are 95% intervals."
    draw = partial(_draw_recall, results, data, panels)
    yield Chart(
        "recall_by_distance", "Recall by distance", paragraph(caption, rest), data, draw, panels_height(len(panels))
    )


def metric_by_setting(results: Results) -> Iterator[Chart]:
    ranking = results.main_ranking
    if ranking is None:
        return
    caption = paragraph(
        f"These are means over {ranking.units}, with 95% intervals.",
        "Two settings whose intervals overlap may still differ when they are compared turn by turn.",
        overflow_note(len(ranking.table), MOST_ROWS),
        unanswered_note(ranking.metric, results.run_metrics),
    )
    title = f"{ranking.metric} by setting"
    height = 0.9 + 0.2 * min(len(ranking.table), MOST_ROWS)
    yield Chart("metric_by_setting", title, caption, ranking.table, partial(_draw_ranking, ranking), height)


def speed_curves(results: Results) -> Iterator[Chart]:
    if not (results.speed["status"] == MEASURED).any():
        return
    table = labelled(results, results.speed[["run_id", *(column.name for column in SPEED_COLUMNS)]])
    table["budget"] = table["run_id"].map({run.run_id: run.spec.budget for run in results.runs})
    timed = results.only(lambda run: run.task.measures_speed)
    for axis in _SPEED_AXES:
        along = keys_along(timed, axis.key) if axis.key else []
        labels = pooled_labels((run, along) for run in timed.runs)
        line_of = {run.run_id: label for run, label in zip(timed.runs, labels, strict=True)}
        data = table.assign(line=table["run_id"].map(line_of))
        drawn = data[data["status"] == MEASURED]
        if axis.column == "batch_size":  # rows that were found are a result
            drawn = drawn[drawn["cache_memory_bytes"].isna()]
        caption = "Points are medians of the repeats, and bars are 95% intervals, cut off at the axis's end."
        caption = paragraph(caption, rows_note(drawn))
        if axis.key and drawn[axis.column].nunique() < 2:
            continue
        by_time = fastest_first(drawn)
        if axis.key:
            drawn = drawn.loc[by_time.index.sort_values()]
            caption += f" The context is {by_time['context_tokens'].iloc[0]:,} tokens."
        if drawn[axis.column].isna().any():
            caption += f" A level line is a run that has no {axis.noun}."
        if (data["status"] != MEASURED).any():
            caption += " A case that did not fit has no point."
        # The headline names the fastest and the slowest.
        lines = list(dict.fromkeys([*by_time["line"].iloc[[0, -1]], *drawn["line"]]))
        if len(lines) > MOST_LINES:
            caption += f" {MOST_LINES} of {len(lines)} lines are drawn, with the fastest and the slowest."
            caption += " The data file has them all."
        drawn = drawn[drawn["line"].isin(lines[:MOST_LINES])]
        draw = partial(_draw_speed, results, axis, drawn)
        yield Chart(axis.name, f"Speed and memory by {axis.noun}", caption, data, draw, height=4.4)


def _points(results: Results, recalls: bool) -> Iterator[tuple[Any, ...]]:
    """Yields each baseline and its runs, with size and quality over the same tokens."""
    rows = competing_by_kl(results).set_index("run_id")
    for aligned in results.standings.aligned_pairs:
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
        yield baseline.run_id, baseline.run_id, baseline.manifest.method, baseline_size, *baseline_quality
        yield run.run_id, baseline.run_id, run.manifest.method, size, *quality


def _frontier(data: pd.DataFrame, cost: "pd.Series[float]") -> "pd.Series[bool]":
    """Marks the runs that no other run of their baseline beats in size or cost without losing in the other."""
    sizes = data["cache_bytes"].to_numpy()[:, None]
    costs = cost.to_numpy()[:, None]
    baselines = data["baseline_run_id"].to_numpy()[:, None]
    is_no_better = (sizes >= sizes.T) & (costs >= costs.T)  # [run, other run]
    is_worse = (sizes > sizes.T) | (costs > costs.T)
    beaten = (baselines == baselines.T) & is_no_better & is_worse
    return pd.Series(~beaten.any(axis=1), index=data.index)


def _draw_quality(results: Results, data: pd.DataFrame, metric: str, x_label: str, figure: Figure) -> None:
    axes = figure.subplots()
    data = data.assign(size=data["cache_bytes"] / 1e6)
    colours = cache_colours(results)
    names = short_labels(data["cache"].unique())
    for number, (cache, group) in enumerate(data.groupby("cache", sort=False)):
        bars = np.abs(group[[f"{metric}_low", f"{metric}_high"]].to_numpy().T - group[metric].to_numpy())
        style: Style = {"color": colours[str(cache)], "linestyle": "none"}
        axes.errorbar(group["size"], group[metric], np.nan_to_num(bars), linewidth=1, capsize=2, **style)
        marker = marker_of(cache, number)
        axes.plot(group["size"], group[metric], marker=marker, label=names[number], gid="named", zorder=3, **style)
    _draw_frontiers(axes, data[data["on_frontier"]], metric)
    log_scale(axes, "x", data["size"])
    axes.set(xlim=(data["size"].min() / 1.6, data["size"].max() * 1.6), xlabel=x_label)
    if metric == "kl":
        _set_kl_axis(axes, data)
        _shade_rounding(results, axes)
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
    axes.set_ylabel(KL_LABEL)
    highest = data["kl"].max()
    lowest = data.loc[data["kl"] > 0, "kl"].min()
    if highest > 20 * lowest:
        # On a linear scale, the best runs would all lie on the axis. This one is linear only near the baseline's 0.
        linear = 10 ** np.floor(np.log10(max(lowest, highest / 300)))
        axes.set_yscale("symlog", linthresh=linear, linscale=0.5)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set_ylim(-linear / 4, 1.3 * max(highest, data["kl_high"].max()))


def _shade_rounding(results: Results, axes: Axes) -> None:
    if results.standings.rounding_note():
        limit = rounding_limit(results.standings.comparison["kl_floor"].max())
        axes.axhspan(0, limit, color=GREY, alpha=0.15, linewidth=0)
        place: Style = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        axes.annotate(WITHIN_ROUNDING, (0, 0), (3, 3), fontsize=7, color=GREY, **place)


def _draw_recall(results: Results, data: pd.DataFrame, panels: RunPanels, figure: Figure) -> None:
    grid = panel_axes(figure, list(panels), "Tokens from the fact to its answer", "Codes recalled")
    for axes, styles in zip(grid, panels.values(), strict=True):
        for number, (run_id, style) in enumerate(styles.items()):
            points = data[data["run_id"] == run_id]
            ends = (points["accuracy_low"], points["accuracy_high"])
            axes.vlines(points["distance"], *ends, color=style["color"], linewidth=1, alpha=0.4)
            # Hollow, and each smaller than the last, so that runs with equal figures all show.
            size = 10 - 7 * number / len(styles)
            marks: Style = {"marker": nth_marker(number), "markersize": size, "fillstyle": "none"}
            axes.plot(points["distance"], points["accuracy"], gid="named", **marks, **style)
        log_scale(axes, "x", data["distance"])
        axes.set_xticks(sorted(data["distance"].unique()))
        axes.set_ylim(-0.05, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if len(panels) == 1:
            mark_limits(results, axes, styles)
    add_legend(figure)


def _draw_ranking(ranking: Ranking, figure: Figure) -> None:
    axes = figure.subplots()
    rows = ranking.table.head(MOST_ROWS)
    places = np.arange(len(rows))
    axes.hlines(places, rows["mean_low"], rows["mean_high"], color=GREY, linewidth=1)
    axes.plot(rows["mean"], places, "o", color=PALETTE[0], clip_on=False)
    axes.set_yticks(places, short_labels(rows["setting"]))
    axes.set(xlabel=ranking.metric, ylim=(len(rows) - 0.5, -0.5))
    if ranking.kind.is_share:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_speed(results: Results, axis: _SpeedAxis, data: pd.DataFrame, figure: Figure) -> None:
    *grid, spare = figure.subplots(2, 3).flat
    firsts = data.drop_duplicates("line")
    styles = line_styles(results, list(firsts["run_id"]))
    for (name, title, scale), axes in zip(_FILLED_PANELS if fills_memory(data) else _SPEED_PANELS, grid, strict=True):
        scaled = data.filter([name + end for end in ENDS]).astype(float) * scale
        for number, (line, run_id) in enumerate(zip(firsts["line"], firsts["run_id"], strict=True)):
            places = data.loc[data["line"] == line, axis.column].sort_values()
            values, *ends = (column for _, column in scaled.loc[places.index].items())
            if places.isna().all():
                level: Style = styles[run_id] | {"linestyle": "--"}
                axes.axhline(values.iloc[0], linewidth=1.2, **level)
                continue
            if ends:
                axes.vlines(places, *ends, color=styles[run_id]["color"], linewidth=1, alpha=0.6)
            axes.plot(places, values, marker=nth_marker(number), markersize=3.5, **styles[run_id])
        axes.set_xlabel(axis.label)
        axes.set_title(title, loc="left", fontsize=8.5)
        _set_speed_scales(axes, data[axis.column].dropna(), scaled[name])
    spare.axis("off")
    spare.legend(grid[0].get_lines(), short_labels(firsts["line"]), loc="center")


def _set_speed_scales(axes: Axes, places: "pd.Series[float]", values: "pd.Series[float]") -> None:
    ticks = sorted(places.astype(int).unique())
    log_scale(axes, "x", places)
    axes.set_xticks(ticks[:: (len(ticks) + 4) // 5])
    axes.set_xticks([], minor=True)
    axes.tick_params(labelsize=7)
    if values.max() > 10 * values.min():
        log_scale(axes, "y", values)
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    clip_bars(axes, values)
