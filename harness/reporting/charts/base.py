"""What every chart is made of, and the look that they share."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from harness.results.collection import Results

MOST_LINES = 12
POSITION_LABEL = "Position in the stream, tokens"
GREY = "#666666"
# Okabe and Ito's, which readers with any colour vision can tell apart.
_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31", "#7B3294")
_OWN_COLOURS = dict(zip(("sink", "window", "h2o", "tova", "snapkv", "recompute", "random"), _PALETTE, strict=False))
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))
_LONGEST_LABEL = 44


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str
    caption: str
    data: pd.DataFrame
    draw: Callable[[Figure], None]
    height: float = 3.4  # inches


def cache_colours(results: Results) -> dict[str, str]:
    """Gives each cache's colour, which is the same in every report."""
    spare = itertools.cycle(reversed(_PALETTE))
    fixed = _OWN_COLOURS | {"full": "#222222"}
    return {cache: fixed.get(cache) or next(spare) for cache in results.summary["cache"].unique()}


def line_styles(results: Results, shown: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Gives each shown run's line style. Where all runs could be drawn, each looks the same in every chart."""
    run_ids = list(results.labels) if len(results.labels) <= MOST_LINES else shown
    caches = results.summary.set_index("run_id")["cache"][list(run_ids)]
    colours = cache_colours(results)
    seen = Counter[str]()
    styles = {}
    for number, (run_id, cache) in enumerate(zip(run_ids, caches, strict=True)):
        colour = colours[cache]
        dashes = seen[cache]
        if caches.nunique() == 1 and len(run_ids) > 1:
            dashes = number // len(_PALETTE)
            colour = _PALETTE[number % len(_PALETTE)]
        seen[cache] += 1
        styles[run_id] = {
            "color": colour,
            "linestyle": _DASHES[dashes % len(_DASHES)],
            "label": short(results.labels[run_id]),
        }
    return {run_id: styles[run_id] for run_id in shown}


def some_runs(results: Results, run_ids: Sequence[str], most: int) -> tuple[list[str], str]:
    """Picks as many runs as can be read, evenly from each cache, and gives a sentence about the rest."""
    caches = results.summary.set_index("run_id")["cache"][list(run_ids)]
    chosen = set(caches.groupby(caches).cumcount().sort_values(kind="stable").index[:most])
    rest = f" {most} of {len(run_ids)} runs are drawn; the data file has them all." if len(run_ids) > most else ""
    return [run_id for run_id in run_ids if run_id in chosen], rest


def labelled(results: Results, data: pd.DataFrame) -> pd.DataFrame:
    data = data.reset_index(drop=True)
    data.insert(1, "run", data["run_id"].map(results.labels))
    return data


def short(label: object) -> str:
    text = "".join(character if character.isprintable() else " " for character in str(label))
    return text if len(text) <= _LONGEST_LABEL else f"{text[:20]}…{text[21 - _LONGEST_LABEL :]}"


def add_legend(figure: Figure, axes: Axes) -> None:
    # Given by hand, since matplotlib would leave out a label that begins with an underscore.
    lines = [line for line in axes.get_lines() if line.get_gid() == "named"]
    figure.legend(lines, [str(line.get_label()) for line in lines], loc="outside right center")


def log_scale(axes: Axes, which: str, values: "pd.Series[float]") -> None:
    """Makes an axis logarithmic, with plain numbers at its ticks."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    wide = values.max() > 300 * values.min()
    axis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_formatter(NullFormatter())


def mark_limits(results: Results, axes: Axes, run_ids: Sequence[str]) -> None:
    """Marks the budgets and the trained context, on an axis of tokens. One that lies beyond it is named at its edge."""
    runs = [run for run in results.runs if run.run_id in run_ids]
    budgets = sorted(set(filter(None, (run.settings.get("cache.budget") for run in runs))))
    contexts = sorted(set(filter(None, (run.manifest.trained_context for run in runs))))
    left, right = axes.get_xlim()
    beyond = []
    for name, place in (*(("budget", size) for size in budgets), *(("trained context", size) for size in contexts)):
        if left <= place <= right:
            axes.axvline(place, color=GREY, linewidth=0.8, linestyle=":" if name == "budget" else "--")
            where: dict[str, Any] = {
                "xycoords": ("data", "axes fraction"),
                "textcoords": "offset points",
                "rotation": 90,
                "va": "top",
            }
            axes.annotate(f"{name} {place:,}", (place, 1), (2, -2), fontsize=7, color=GREY, **where)
        elif place > right:
            beyond.append(f"{name} {place:,}")
    if beyond:
        axes.set_title(f"{', '.join(beyond[:3])} →", loc="right", fontsize=7, color=GREY, pad=3)
