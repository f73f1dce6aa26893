"""Charts of what each setting gives and costs: quality against memory, the ranking, and speed."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import Bbox

from harness.analysis.breakdown import keys_along
from harness.analysis.columns import ENDS
from harness.analysis.comparison import decoding_bytes, rounding_limit
from harness.analysis.decision import paired_values
from harness.analysis.intervals import Estimate, wilson
from harness.analysis.labels import pooled_labels
from harness.analysis.ranking import Ranking
from harness.analysis.results import Results
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import WITHIN_ROUNDING
from harness.analysis.tables import SPEED_COLUMNS
from harness.metrics.requested import ACCURACY
from harness.tasks.speed import MEASURED
from harness.views.charts.base import (
    KL_LABEL,
    MOST_LINES,
    MOST_ROWS,
    NAMED,
    SHADING,
    Chart,
    add_legend,
    axes_grid,
    competing_by_kl,
    labelled,
    overflow_note,
    short_labels,
)
from harness.views.charts.recall import RECALL_LABEL
from harness.views.charts.scales import (
    CLIPPED_BARS,
    SIDE_BY_SIDE,
    clip_bars,
    log_scale,
    scale_from_zero,
    scale_note,
    set_aside,
    tick_at,
)
from harness.views.charts.styles import GREY, RunStyles, Style
from harness.views.display import fastest_first, fills_memory, paragraph, rows_note
from harness.views.memory import leading_size
from harness.wording import listed

_OTHERS = "#bbbbbb"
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

    caption = paragraph(
        f"{'Higher' if recalls else 'Lower'} and further left is better. {CLIPPED_BARS}",
        "Filled markers are on the frontier: no other run beats them in both quality and memory.",
        "Each baseline has a frontier of its own." if data["baseline_run_id"].nunique() > 1 else "",
        "" if all(is_whole) else "A run that completed fewer turns is on no frontier.",
        "Both are measured over the turns that all the runs have.",
        _memory_note(results, data),
        "" if recalls else scale_note(data["kl"], data["kl"]),
        standings.rounding_note(metric),
    )
    x_label = str(leading_size(results).heading).replace("cache", "Cache")
    draw = partial(_draw_quality, results, data, metric, x_label)
    yield Chart("quality_against_memory", "Quality against cache memory", caption, data, draw)


def metric_by_setting(results: Results) -> Iterator[Chart]:
    ranking = results.main_ranking
    if ranking is None:
        return
    caption = paragraph(
        f"Points are means over {ranking.units}, and bars are 95% intervals.",
        "Two settings whose intervals overlap may still differ when they are compared turn by turn.",
        overflow_note(len(ranking.table), MOST_ROWS),
        unanswered_note(ranking.metric, results.run_metrics),
    )
    title = f"{ranking.metric} by setting"
    height = 0.9 + 0.2 * min(len(ranking.table), MOST_ROWS)
    yield Chart(
        "metric_by_setting", title, caption, ranking.table, partial(_draw_ranking, RunStyles(results), ranking), height
    )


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
        caption = paragraph(
            f"Points are medians of the repeats. {CLIPPED_BARS} {SIDE_BY_SIDE}",
            "The cache of one row is the speed table's “cache, MB”.",
            "" if fills_memory(drawn) else "Peak memory is the whole process's, with the model's weights.",
            rows_note(drawn),
        )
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
        yield Chart(axis.name, f"Speed and memory by {axis.noun}", caption, data, draw, height=4.0)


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
            by_fact = paired_values([aligned], ACCURACY).groupby("prompt_id").mean()
            if by_fact.empty:
                continue
            quality, baseline_quality = (wilson(share, len(by_fact)) for share in by_fact.mean())
        size, baseline_size = aligned.decoding_caches() if recalls else aligned.decoding_caches_within()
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


def _memory_note(results: Results, data: pd.DataFrame) -> str:
    in_tables = {run.run_id: max(map(decoding_bytes, run.turns), default=0) for run in results.runs}
    figure = f"the tables' “{leading_size(results).heading}”"
    if data["cache_bytes"].eq(data["run_id"].map(in_tables)).all():
        return f"The memory is {figure}."
    return f"The memory is counted only where the quality is, so it can be less than {figure}."


def _draw_quality(results: Results, data: pd.DataFrame, metric: str, x_label: str, figure: Figure) -> None:
    axes = figure.subplots()
    data = data.assign(size=data["cache_bytes"] / 1e6)
    for style, group in _alike_points(results, data):
        axes.vlines(group["size"], group[f"{metric}_low"], group[f"{metric}_high"], style["color"], lw=0.8, alpha=0.4)
        style |= {"linestyle": "none", "markersize": 5.5}
        axes.plot(group["size"], group[metric], fillstyle="none", gid=NAMED, **style)
        # The best are drawn last, and the others are hollow, so that none hides them.
        best = group[group["on_frontier"]]
        axes.plot(best["size"], best[metric], zorder=4, **style)
    log_scale(axes, "x", data["size"])
    axes.set(xlim=(data["size"].min() / 2, data["size"].max() * 1.5), xlabel=x_label)
    if metric == "kl":
        axes.set_ylabel(KL_LABEL)
        scale_from_zero(axes, data["kl"], data["kl"])
        _shade_rounding(results, axes)
    else:
        axes.set(ylabel=RECALL_LABEL, ylim=(-0.05, 1.1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _draw_frontiers(axes, data[data["on_frontier"]], metric)
    add_legend(figure)


def _alike_points(results: Results, data: pd.DataFrame) -> Iterator[tuple[Style, pd.DataFrame]]:
    """Groups the runs of one colour and marker, under the words that their names share."""
    styles = RunStyles(results)
    marks = [f"{style['color']} {style['marker']}" for style in map(styles.of_run, data["run_id"])]
    groups = [group for _, group in data.groupby(np.array(marks), sort=False)]
    if len(groups) > MOST_LINES:
        groups.sort(key=lambda group: not group["on_frontier"].any())
        yield {"color": _OTHERS, "marker": ".", "label": "other runs"}, pd.concat(groups[MOST_LINES:])
        del groups[MOST_LINES:]
    names = short_labels(_shared_words(group["run"]) or listed(list(group["run"])) for group in groups)
    for name, group in zip(names, groups, strict=True):
        yield styles.shared_by(group["run_id"]) | {"label": name}, group


def _shared_words(labels: Iterable[str]) -> str:
    first, *others = (label.partition(" (removed")[0].split() for label in labels)
    return " ".join(word for word in first if all(word in other for other in others))


def _draw_frontiers(axes: Axes, points: pd.DataFrame, metric: str) -> None:
    """Draws each baseline's frontier. Where there is only one, its runs are named as far as there is room."""
    style: Style = {"drawstyle": "steps-post", "color": GREY, "linestyle": "--", "linewidth": 1}
    points = points.sort_values("size")
    for _, frontier in points.groupby("baseline_run_id"):
        axes.plot(frontier["size"], frontier[metric], label="frontier", gid=NAMED, zorder=1.5, **style)
    if points["baseline_run_id"].nunique() > 1:
        return
    # No run lies on the better side of a frontier, so the names go there.
    side: Style = {"xytext": (-4, -2), "va": "top"} if metric == "kl" else {"xytext": (-4, 2), "va": "bottom"}
    named: list[Bbox] = []
    for row in points.to_dict("records"):
        label = short_labels([row["run"].removeprefix(row["cache"]).strip()])[0]
        label = re.sub(r" (?=\S+=|\()", "\n", label)
        name = axes.annotate(
            label, (row["size"], row[metric]), textcoords="offset points", ha="right", fontsize=6.5, **side
        )
        name.set_in_layout(False)
        box = name.get_window_extent().padded(1)
        if box.count_overlaps(named):
            name.remove()
        else:
            named.append(box)


def _shade_rounding(results: Results, axes: Axes) -> None:
    if results.standings.rounding_note():
        limit = rounding_limit(results.standings.comparison["kl_floor"].max())
        axes.axhspan(0, limit, color=GREY, alpha=0.15, linewidth=0, label=WITHIN_ROUNDING, gid=SHADING)


def _draw_ranking(styles: RunStyles, ranking: Ranking, figure: Figure) -> None:
    axes = figure.subplots()
    rows = ranking.table.head(MOST_ROWS)
    places = np.arange(len(rows))
    for place, row in zip(places, rows.to_dict("records"), strict=True):
        style = styles.shared_by(row["run_ids"].split())
        axes.hlines(place, row["mean_low"], row["mean_high"], style["color"], linewidth=1, alpha=0.6)
        axes.plot(row["mean"], place, clip_on=False, **style)
    axes.set_yticks(places, short_labels(rows["setting"]))
    axes.set(xlabel=ranking.metric, ylim=(len(rows) - 0.5, -0.5))
    if ranking.kind.is_share:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_speed(results: Results, axis: _SpeedAxis, data: pd.DataFrame, figure: Figure) -> None:
    panels = _FILLED_PANELS if fills_memory(data) else _SPEED_PANELS
    lines = dict(list(data.groupby("line", sort=False)))
    styles = RunStyles(results).of_lines([set(line["run_id"]) for line in lines.values()])
    for (name, title, scale), axes in zip(panels, axes_grid(figure, len(panels), 3), strict=True):
        scaled = data.filter([name + end for end in ENDS]).astype(float) * scale
        for number, (line, label, style) in enumerate(zip(lines.values(), short_labels(lines), styles, strict=True)):
            style |= {"label": label, "gid": NAMED, "linewidth": 1.2, "markersize": 3.5}
            places = line[axis.column].sort_values()
            values, *ends = (column for _, column in scaled.loc[places.index].items())
            if places.isna().all():
                axes.axhline(values.iloc[0], **style).set_marker("")
                continue
            bars = (
                [axes.vlines(places, ends[0], ends[1], color=style["color"], linewidth=0.8, alpha=0.4)] if ends else []
            )
            points = axes.plot(places, values, **style)
            set_aside(axes, [*bars, *points], number, len(lines), step=1.5 if data[axis.column].nunique() > 1 else 15)
        axes.set_xlabel(axis.label)
        axes.set_title(title, loc="left", fontsize=8)
        _set_speed_scales(axes, data[axis.column].dropna(), scaled[name])
    add_legend(figure)


def _set_speed_scales(axes: Axes, places: "pd.Series[float]", values: "pd.Series[float]") -> None:
    log_scale(axes, "x", places)
    axes.set_xlim(places.min() / 1.25, places.max() * 1.25)
    tick_at(axes, places, most=5)
    axes.tick_params(labelsize=7)
    if values.max() > 10 * values.min():
        log_scale(axes, "y", values)
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    clip_bars(axes, values)
