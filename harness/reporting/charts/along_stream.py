"""Charts of what happens as a stream grows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from harness.records import FIRST_SHOWN
from harness.reporting.charts import base as chart
from harness.reporting.charts.base import Chart
from harness.results.collection import Results

_BINS, _NARROWEST_BIN = 48, 4
_MOST_ROWS = 24
_POSITION = "Position in the stream, tokens"


def along_stream(results: Results) -> Iterator[Chart]:
    tokens = results.tokens
    if tokens.empty or len(results.recall):  # a trial's few tokens say nothing of a stream
        return
    scoring = tokens["run_id"].isin([run.manifest["run_id"] for run in results.runs if run.task == "score"])
    followed = _followed(results)
    if scoring.any():
        losses, caption = tokens[scoring], "The mean loss of the text's tokens. Lower is better."
    elif len(followed):
        baselines = followed.drop_duplicates(["baseline_run_id", "prompt_id", "turn", "sample_index", "position"])
        losses = pd.concat(
            [baselines.assign(run_id=baselines["baseline_run_id"], nll=baselines["baseline_nll"]), followed]
        )
        caption = "The mean loss of the baseline's answers, fed through each run. Lower is closer to the baseline."
    else:
        losses, caption = tokens, "The mean loss of each run's own answers: how predictable they were, not how good."
    yield from _lines(results, "loss", "Loss", "Loss, nats", caption, losses, "nll", "mean")
    if len(followed):
        caption = "The mean divergence from the baseline on the same tokens. It ends with the trained context."
        yield from _lines(results, "kl", "KL divergence", "KL from the baseline, nats", caption, followed, "kl", "mean")

    # A turn's first token pays for its prompt, and a run that shared batches has no times of its own.
    is_first = tokens.groupby(["run_id", "prompt_id", "turn", "sample_index"], sort=False).cumcount() == 0
    shared = tokens["run_id"].isin(results.summary.loc[results.summary["shared_batch"], "run_id"])
    timed = tokens[~is_first & ~shared & (scoring == scoring.any())]
    caption = (
        "The median, without each turn's first token. Runs are timed in turn, so a busy machine can move them apart."
    )
    yield from _lines(
        results,
        "time",
        "Time per token",
        "Time per token, ms",
        caption,
        timed.assign(ms=timed["step_s"] * 1e3),
        "ms",
        "median",
    )
    sizes = tokens.assign(cache_mb=tokens["cache_bytes"] / 1e6)
    caption = "The keys and values of one conversation."
    yield from _lines(results, "memory", "Cache memory", "Cache, MB", caption, sizes, "cache_mb", "max")


def _followed(results: Results) -> pd.DataFrame:
    parts = [
        paired.tokens.join(paired.turns[["prompt_id", "turn", "sample_index"]], on="row").assign(
            run_id=paired.pair.run.manifest["run_id"], baseline_run_id=paired.pair.baseline.manifest["run_id"]
        )
        for paired in results.paired
        if paired.tokens["nll"].notna().any()
    ]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def _lines(
    results: Results, name: str, title: str, unit: str, caption: str, tokens: pd.DataFrame, column: str, how: str
) -> Iterator[Chart]:
    tokens = tokens[["run_id", "position", column]].dropna()
    if tokens.empty:
        return
    # A power of two, so that bins end at the usual budgets and contexts.
    width = 2 ** int(np.ceil(np.log2(max(_NARROWEST_BIN, tokens["position"].max() / _BINS))))
    bins = tokens.groupby(["run_id", (tokens["position"] // width).rename("bin")])
    data = bins.agg(
        position=("position", "max" if how == "max" else "mean"), tokens=("position", "size"), **{column: (column, how)}
    )
    data = chart.labelled(results, data.reset_index().drop(columns="bin"))
    present = set(data["run_id"])
    shown, rest = chart.some_runs(results, [run_id for run_id in results.labels if run_id in present], chart.MOST_LINES)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for number, (run_id, style) in enumerate(chart.line_styles(results, shown).items()):
            own = data[data["run_id"] == run_id]
            # Earlier lines are wider, so that one which another covers still shows.
            width = 1.1 + 1.1 * (1 - number / len(shown)) * (len(shown) <= 6)
            axes.plot(
                own["position"],
                own[column],
                marker="o" if len(own) < 4 else None,
                linewidth=width,
                gid="named",
                **style,
            )
        axes.set(xlabel=_POSITION, ylabel=unit)
        axes.set_xlim(left=0)
        axes.set_ylim(0, max(data.loc[data["run_id"].isin(shown), column].replace(np.inf, np.nan).max(), 1e-6) * 1.12)
        typical = data.groupby("run_id")[column].median()
        if name == "time" and typical.max() > 10 * typical.min():  # recompute would flatten the rest
            axes.set_ylim(data[column].min() / 1.5, data[column].max() * 1.5)
            chart.log_scale(axes, "y", data[column])
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        chart.mark_limits(results, axes, shown)
        chart.add_legend(figure, axes)

    yield Chart(
        f"{name}_along_stream", f"{title} along the stream", f"{caption} Bins of {width} tokens.{rest}", data, draw
    )


def kept_tokens(results: Results) -> Iterator[Chart]:
    recorded = {run.manifest["run_id"]: [turn for turn in run.turns if turn.get("held")] for run in results.runs}
    if not any(recorded.values()):
        return
    # The same conversation for each run, where it has it.
    longest = max((turn for turns in recorded.values() for turn in turns), key=lambda turn: turn["held"][-1][1])
    rows = [
        (run_id, turn["prompt_id"], *held)
        for run_id, turns in recorded.items()
        if turns
        for turn in [
            max(turns, key=lambda turn: (turn["conversation"] == longest["conversation"], turn["held"][-1][1]))
        ]
        for held in turn["held"]
    ]
    data = chart.labelled(results, pd.DataFrame(rows, columns=["run_id", "prompt_id", "start", "stop", "share"]))
    shown, rest = chart.some_runs(results, list(data["run_id"].unique()), _MOST_ROWS)

    def draw(figure: Figure) -> None:
        first, whole = figure.subplots(1, 2, sharey=True, width_ratios=(1, 6))
        for row, run_id in enumerate(shown):
            own = data[data["run_id"] == run_id]
            for axes in (first, whole):
                edges, band = [0, *own["stop"]], [row - 0.4, row + 0.4]
                mesh = axes.pcolormesh(
                    edges, band, [own["share"]], cmap="Blues", vmin=-0.06, vmax=1, edgecolors="face", linewidth=0.2
                )
                axes.grid(False)
        first.set(xlim=(0, FIRST_SHOWN), xticks=range(0, FIRST_SHOWN + 1, 4), xlabel=f"First {FIRST_SHOWN}")
        first.set_yticks(range(len(shown)), [chart.short(results.labels[run_id]) for run_id in shown])
        first.set_ylim(len(shown) - 0.5, -0.5)
        whole.set_xlabel(_POSITION)
        figure.colorbar(mesh, label="Share kept", ticks=[0, 0.5, 1], aspect=4 + 2 * len(shown)).ax.set_ylim(0, 1)

    caption = f"At the longest stream's end, in bins, over all heads. Runs that evicted nothing are left out.{rest}"
    yield Chart("kept_tokens", "Which tokens each cache kept", caption, data, draw, height=1.2 + 0.26 * len(shown))
