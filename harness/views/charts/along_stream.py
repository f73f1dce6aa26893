"""Charts of what happens as a stream grows: loss, KL, time, memory, and which tokens each cache kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from harness.analysis.breakdown import has_needles
from harness.analysis.comparison import AlignedPair
from harness.analysis.results import Results
from harness.analysis.run_state import is_one_stream
from harness.analysis.timing import disturbance_of, unlike_batches_caveat
from harness.records import FIRST_SHOWN, TurnRecord
from harness.store.saved_run import SavedRun
from harness.views.charts.base import (
    KL_LABEL,
    MOST_ROWS,
    NAMED,
    POSITION_LABEL,
    Chart,
    RunPanels,
    add_legend,
    labelled,
    panel_axes,
    panels_height,
    run_panels,
    short_labels,
    some_runs,
)
from harness.views.charts.scales import log_scale, mark_limits, scale_from_zero, scale_note
from harness.views.charts.styles import Style
from harness.views.display import listed_or_counted, paragraph
from harness.views.memory import leading_size

_BINS = 48
_NARROWEST_BIN = 4
_WIDEST_GAP = 1 / 4  # of a bin, that a line may cross
_STEADY_SHARE = 0.9  # of the fullest batch, that every turn had on average

# Each run's tokens, by run_id: their positions, and a value for each.
Series = dict[str, tuple[np.ndarray, np.ndarray]]
_Lines = dict[str, "pd.Series[float]"]  # by run_id


@dataclass(frozen=True)
class _Quantity:
    name: str
    title: str
    unit: str
    column: str  # in the data file
    per_bin: str  # pandas' name for the function that sums up a bin


_LOSS = _Quantity("loss", "Loss", "Loss, nats", "nll", "mean")
_KL = _Quantity("kl", "KL divergence", KL_LABEL, "kl", "mean")
_TIME = _Quantity("time", "Time per token", "Time per token, ms", "ms", "median")
_MEMORY = _Quantity("memory", "Cache memory", "Cache, MB", "cache_mb", "max")


def along_stream(results: Results) -> Iterator[Chart]:
    has_trials = len(results.recall) > 0 or has_needles(results.runs)
    if has_trials and not any(map(is_one_stream, results.runs)):  # a trial's few tokens say nothing of a stream
        return
    runs = [run for run in results.runs if any(turn.tokens for turn in run.task.evaluated_turns(run.turns))]
    scoring = [run for run in runs if run.task.has_column("perplexity")]
    forced = [aligned for aligned in results.aligned_pairs if not np.isnan(aligned.tokens.nll).all()]

    if scoring:
        caption = "The mean loss of the text's tokens. Lower is better."
        yield from _line_chart(results, _LOSS, caption, _journalled(scoring, "nll"))
    elif forced:
        caption = "The mean loss of the baseline's answers, fed through each run. Lower is closer to the baseline."
        yield from _line_chart(results, _LOSS, caption, _baseline_losses(forced) | _teacher_forced(forced, "nll"))
    else:
        caption = "The mean loss of each run's own answers. It shows how predictable they were, not how good."
        yield from _line_chart(results, _LOSS, caption, _journalled(runs, "nll"))

    caption = "The mean KL divergence from the baseline on the same tokens. It ends with the trained context."
    caption = paragraph(caption, results.standings.rounding_note())
    yield from _line_chart(results, _KL, caption, _teacher_forced(forced, "kl"))

    yield from _time_chart(results, scoring or runs)

    caption = (
        "The size of the keys and values along each run's own longest conversation. "
        f"Its peak over all turns is the tables' “{leading_size(results).heading}”."
    )
    yield from _line_chart(results, _MEMORY, caption, {run.run_id: _sizes_of_longest(run) for run in runs})


def _time_chart(results: Results, runs: Sequence[SavedRun]) -> Iterator[Chart]:
    timed = [run for run in runs if not run.shared_batches and _has_steady_batch(run)]
    if len(timed) < min(2, len(runs)):
        return
    busy = [results.labels[run.run_id] for run in timed if disturbance_of(run)]
    caption = paragraph(
        "The median, without each turn's first token. These times were taken one run after another.",
        "Runs that shared their batches, or whose batch shrank, are left out." if len(timed) < len(runs) else "",
        f"The machine was busy during {listed_or_counted(busy, 'run')}." if busy else "",
        unlike_batches_caveat(timed) or "",
    )
    yield from _line_chart(results, _TIME, caption, {run.run_id: _decode_times(run) for run in timed})


def _has_steady_batch(run: SavedRun) -> bool:
    """Where rows leave the batch as their answers end, later steps are faster whatever the cache does."""
    batches = (turn.measures.batch_size or 1 for turn in run.turns if len(turn.tokens) > 1)
    return min(batches, default=1) >= _STEADY_SHARE * run.largest_batch


def kept_tokens(results: Results) -> Iterator[Chart]:
    recorded = {run.run_id: [turn for turn in run.turns if turn.held] for run in results.runs}
    if not any(recorded.values()):
        return
    longest = max((turn for turns in recorded.values() for turn in turns), key=_stream_length)
    rows = []
    has_others = False
    for run_id, turns in recorded.items():
        if turns:
            # The same conversation for each run, where it has it.
            turn = max(turns, key=lambda turn: (turn.conversation == longest.conversation, _stream_length(turn)))
            has_others |= turn.conversation != longest.conversation
            rows += [(run_id, turn.prompt_id, *kept) for kept in turn.held]
    data = labelled(results, pd.DataFrame(rows, columns=["run_id", "prompt_id", "start", "stop", "share"]))
    shown, rest = some_runs(results, data, MOST_ROWS)
    caption = paragraph(
        "The share of heads that held each token at the end of one conversation, in bins.",
        f"The left panel enlarges the first {FIRST_SHOWN} positions.",
        "The conversation is the longest that any of these runs had, and each row ends with its own run's answer.",
        "A run that evicted nothing there shows its own longest." if has_others else "",
        "Runs that evicted nothing are left out.",
        rest,
    )
    draw = partial(_draw_kept_tokens, results, data, shown)
    yield Chart("kept_tokens", "Which tokens each cache kept", caption, data, draw, height=1.1 + 0.22 * len(shown))


def _line_chart(results: Results, quantity: _Quantity, caption: str, series: Series) -> Iterator[Chart]:
    series = {run_id: series[run_id] for run_id in sorted(series) if not pd.isna(series[run_id][1]).all()}
    if not series:
        return
    last = max(positions[~pd.isna(values)].max() for positions, values in series.values())
    # A power of two, so that bins end at the usual budgets and contexts.
    bin_width = 2 ** int(np.ceil(np.log2(max(_NARROWEST_BIN, last / _BINS))))
    bins = {run_id: _bins(quantity, *tokens, bin_width) for run_id, tokens in series.items()}
    data = labelled(results, pd.concat(bins, names=["run_id"]).reset_index(["run_id", "stretch"]))
    has_gaps = bool(data["stretch"].any())
    panels, rest = run_panels(results, data, has_gaps)
    present = set(data["run_id"])
    if quantity is not _MEMORY and any(run.turns[-1].conversation for run in results.runs if run.run_id in present):
        caption += " Separate conversations are pooled by position."
    lines = {run_id: _line(bins[run_id], quantity.column) for styles in panels.values() for run_id in styles}
    caption = paragraph(
        caption,
        f"Each point is a bin of up to {bin_width} positions.",
        "A line breaks where nothing was measured, as between answers." if has_gaps else "",
        scale_note(*_values_and_means(lines)) if quantity in (_LOSS, _KL) else "",
        rest,
    )
    title = f"{quantity.title} along the stream"
    draw = partial(_draw_lines, results, quantity, lines, panels)
    yield Chart(f"{quantity.name}_along_stream", title, caption, data, draw, panels_height(len(panels)))


def _bins(quantity: _Quantity, positions: np.ndarray, values: np.ndarray, bin_width: int) -> pd.DataFrame:
    """Sums up a run's tokens by bin, and by stretch: the positions that were measured without a wide gap."""
    tokens = pd.DataFrame({"position": positions, "value": values}, copy=False).dropna()
    measured = pd.Series(np.unique(tokens["position"]))
    stretch = (measured.diff() - 1 > _WIDEST_GAP * bin_width).cumsum()
    # A short answer is one point, even where it crosses the edge of a bin.
    is_long = measured.groupby(stretch).transform(np.ptp) >= bin_width
    number = (measured // bin_width).where(is_long, 0)
    at = np.searchsorted(measured, tokens["position"])
    bins = tokens.groupby([stretch.to_numpy()[at], number.to_numpy()[at]]).agg(
        position=("position", "max" if quantity.per_bin == "max" else "mean"),
        tokens=("position", "size"),
        **{quantity.column: ("value", quantity.per_bin)},
    )
    return bins.rename_axis(["stretch", "bin"])


def _line(bins: pd.DataFrame, column: str) -> "pd.Series[float]":
    """A run's values by position, with NaN between its stretches, where the line breaks."""
    gaps = np.flatnonzero(np.diff(bins.index.get_level_values("stretch"))) + 1
    values, positions = (np.insert(bins[name].to_numpy(float), gaps, np.nan) for name in (column, "position"))
    return pd.Series(values, positions)


def _values_and_means(lines: _Lines) -> tuple["pd.Series[float]", "pd.Series[float]"]:
    return pd.concat(lines.values()).dropna(), pd.Series([line.mean() for line in lines.values()])


def _draw_lines(results: Results, quantity: _Quantity, lines: _Lines, panels: RunPanels, figure: Figure) -> None:
    grid = panel_axes(figure, list(panels), POSITION_LABEL, quantity.unit)
    for axes, styles in zip(grid, panels.values(), strict=True):
        for number, (run_id, style) in enumerate(styles.items()):
            line = lines[run_id]
            # The earlier are larger, so that one which another covers still shows.
            size = (1.5 if len(panels) == 1 and len(styles) <= 6 else 1) * (1.4 - 0.7 * number / len(styles))
            is_drawn = np.pad(np.isfinite(line.to_numpy()), 1)
            ends = np.flatnonzero(is_drawn[1:-1] & ~(is_drawn[:-2] & is_drawn[2:]))
            marks: Style = {
                "linewidth": size,
                "markersize": 1.6 + 2.2 * size,
                "markeredgewidth": 0,
                "markevery": list(ends),
            }
            axes.plot(line.index, line.to_numpy(), gid=NAMED, **marks, **style)

    axes = grid[0]
    values, means = _values_and_means(lines)
    if values.index.min() < values.index.max() / 2:  # or short answers to long prompts would be a sliver
        axes.set_xlim(left=0)
    if quantity in (_LOSS, _KL):
        scale_from_zero(axes, values, means)
    elif quantity is _TIME and means.max() > 10 * means.min():  # recompute would flatten the rest
        axes.set_ylim(values.min() / 1.5, values.max() * 1.5)
        log_scale(axes, "y", values)
    else:
        axes.set_ylim(0, 1.12 * max(values.max(), 1e-6))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.locator_params(axis="x", nbins=8 if len(panels) == 1 else 4)
    mark_limits(results, list(zip(grid, panels.values(), strict=True)))
    add_legend(figure)


def _journalled(runs: Sequence[SavedRun], name: str) -> Series:
    return {run.run_id: (run.token_column("position"), run.token_column(name)) for run in runs}


def _baseline_losses(forced: Sequence[AlignedPair]) -> Series:
    """Counts each of a baseline's tokens once, however many runs it is paired with."""
    by_baseline: dict[str, pd.DataFrame] = {}
    for aligned in forced:
        turn_ids = np.array([id(base) for _, base in aligned.turns])[aligned.tokens.row]
        tokens = pd.DataFrame(
            {"turn": turn_ids, "position": aligned.tokens.position, "nll": aligned.tokens.baseline_nll}
        )
        run_id = aligned.pair.baseline.run_id
        if run_id in by_baseline:
            tokens = pd.concat([by_baseline[run_id], tokens]).drop_duplicates(["turn", "position"])
        by_baseline[run_id] = tokens
    return {run_id: (tokens["position"].to_numpy(), tokens["nll"].to_numpy()) for run_id, tokens in by_baseline.items()}


def _teacher_forced(forced: Sequence[AlignedPair], name: str) -> Series:
    return {aligned.pair.run.run_id: (aligned.tokens.position, getattr(aligned.tokens, name)) for aligned in forced}


def _decode_times(run: SavedRun) -> tuple[np.ndarray, np.ndarray]:
    """Leaves out each turn's first token, whose time is that of the prefill."""
    lengths = np.array([len(turn.tokens) for turn in run.turns if turn.tokens])
    firsts = lengths.cumsum() - lengths
    return np.delete(run.token_column("position"), firsts), np.delete(run.token_column("step_s"), firsts) * 1e3


def _sizes_of_longest(run: SavedRun) -> tuple[np.ndarray, np.ndarray]:
    """Follows one conversation, since a line through several would join caches that never met.

    It is the run's own longest. In another's it may stop early, and so look small.
    """
    last = max((turn for turn in run.turns if turn.tokens), key=lambda turn: turn.tokens.position[-1])
    turns = [turn for turn in run.turns if turn.conversation == last.conversation and turn.tokens]
    positions = np.concatenate([turn.tokens.position for turn in turns]).astype(int)
    # The first token's own figure may be from before the prompt's compression.
    sizes = [
        [turn.measures.compressed_cache_bytes or turn.tokens.cache_bytes[0], *turn.tokens.cache_bytes[1:]]
        for turn in turns
    ]
    return positions, np.concatenate(sizes) / 1e6


def _stream_length(turn: TurnRecord) -> int:
    _, stop, _ = turn.held[-1]
    return stop


def _draw_kept_tokens(results: Results, data: pd.DataFrame, shown: Sequence[str], figure: Figure) -> None:
    first, whole = figure.subplots(1, 2, sharey=True, width_ratios=(1, 6))
    for row, run_id in enumerate(shown):
        ranges = data[data["run_id"] == run_id]
        band = [row - 0.4, row + 0.4]
        for axes, part in ((first, ranges[ranges["start"] < FIRST_SHOWN]), (whole, ranges)):
            edges = [0, *part["stop"]]
            mesh = axes.pcolormesh(
                edges, band, [part["share"]], cmap="Blues", vmin=-0.06, vmax=1, edgecolors="face", linewidth=0.2
            )
            axes.grid(False)
    first.set(xlim=(0, FIRST_SHOWN), xticks=range(0, FIRST_SHOWN + 1, 4), xlabel=f"First {FIRST_SHOWN}")
    first.set_yticks(range(len(shown)), short_labels(results.labels[run_id] for run_id in shown))
    first.set_ylim(len(shown) - 0.5, -0.5)
    whole.set_xlabel(POSITION_LABEL)
    whole.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    whole.locator_params(axis="x", nbins=6)
    key = figure.colorbar(
        mesh, label="Share of heads", ticks=[0, 0.5, 1], format=PercentFormatter(1), aspect=4 + 2 * len(shown)
    )
    key.ax.set_ylim(0, 1)
