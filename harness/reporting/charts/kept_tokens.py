"""The chart of which tokens each cache kept."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from harness.records import FIRST_SHOWN, TurnRecord
from harness.reporting.charts.base import POSITION_LABEL, Chart, labelled, some_runs
from harness.reporting.charts.labels import short_labels
from harness.results.collection import Results

_MOST_ROWS = 36


def kept_tokens(results: Results) -> Iterator[Chart]:
    recorded = {run.run_id: [turn for turn in run.turns if turn.held] for run in results.runs}
    if not any(recorded.values()):
        return
    longest = max((turn for turns in recorded.values() for turn in turns), key=_stream_length)
    rows = []
    for run_id, turns in recorded.items():
        if turns:
            # The same conversation for each run, where it has it.
            turn = max(turns, key=lambda turn: (turn.conversation == longest.conversation, _stream_length(turn)))
            rows += [(run_id, turn.prompt_id, *kept) for kept in turn.held]
    data = labelled(results, pd.DataFrame(rows, columns=["run_id", "prompt_id", "start", "stop", "share"]))
    shown, rest = some_runs(results, list(data["run_id"].unique()), _MOST_ROWS)
    caption = (
        "The share of heads that held each token at the end of the longest stream, in bins. "
        f"Runs that evicted nothing are left out.{rest}"
    )
    draw = partial(_draw, results, data, shown)
    yield Chart("kept_tokens", "Which tokens each cache kept", caption, data, draw, height=1.2 + 0.26 * len(shown))


def _stream_length(turn: TurnRecord) -> int:
    _, stop, _ = turn.held[-1]
    return stop


def _draw(results: Results, data: pd.DataFrame, shown: Sequence[str], figure: Figure) -> None:
    first, whole = figure.subplots(1, 2, sharey=True, width_ratios=(1, 6))
    for row, run_id in enumerate(shown):
        ranges = data[data["run_id"] == run_id]
        edges = [0, *ranges["stop"]]
        band = [row - 0.4, row + 0.4]
        for axes in (first, whole):
            mesh = axes.pcolormesh(
                edges, band, [ranges["share"]], cmap="Blues", vmin=-0.06, vmax=1, edgecolors="face", linewidth=0.2
            )
            axes.grid(False)
    first.set(xlim=(0, FIRST_SHOWN), xticks=range(0, FIRST_SHOWN + 1, 4), xlabel=f"First {FIRST_SHOWN}")
    first.set_yticks(range(len(shown)), short_labels(results.labels[run_id] for run_id in shown))
    first.set_ylim(len(shown) - 0.5, -0.5)
    whole.set_xlabel(POSITION_LABEL)
    figure.colorbar(mesh, label="Share kept", ticks=[0, 0.5, 1], aspect=4 + 2 * len(shown)).ax.set_ylim(0, 1)
