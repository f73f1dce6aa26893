"""The scales of axes, and the marks on them: logarithms, outliers, budgets, and points that would cover each other."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, SymmetricalLogLocator
from matplotlib.transforms import ScaledTranslation

from harness.analysis.results import Results
from harness.views.charts.base import LIMIT
from harness.views.charts.styles import GREY

PLAIN_NUMBERS = "{:,g}".format
CLIPPED_BARS = "Bars are 95% intervals, cut off at the axis's end."
SIDE_BY_SIDE = "Points at the same place stand side by side, in the legend's order."
_OUTLIER = 10  # times the lowest run, which on a linear axis would then lie flat
_WIDEST_SPAN = 3000  # of the logarithmic part of an axis that begins at 0


def log_scale(axes: Axes, which: str, values: "pd.Series[float]") -> None:
    """Makes an axis logarithmic, with plain numbers at its ticks."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    span = values.max() / values.min()
    axis.set_major_locator(LogLocator(subs=(1,) if span > 300 else (1, 2, 5) if span > 3 else (1, 1.5, 2, 3, 5, 7)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: PLAIN_NUMBERS(value)))
    axis.set_minor_formatter(NullFormatter())


def scale_from_zero(axes: Axes, values: "pd.Series[float]", typical: "pd.Series[float]") -> None:
    """Sets a vertical axis from 0, which bars can stretch only a little. `typical` has a figure for each run."""
    highest = max(values[np.isfinite(values)].max(), 1e-6)
    linear = _linear_part(values, typical)
    top = np.clip(axes.get_ylim()[1], 1.08 * highest, 1.6 * highest)
    if linear is None:
        axes.set_ylim(-0.04 * highest, top)
        return
    axes.set_yscale("symlog", linthresh=linear, linscale=0.4)
    axes.set_ylim(-0.7 * linear, 1.25 * top)
    subs = (1,) if highest > 300 * linear else (1, 3)
    ticks = SymmetricalLogLocator(base=10, linthresh=linear, subs=subs).tick_values(linear, 10 * highest)
    ticks = [0, *(tick for tick in ticks if 0.99 * linear < tick <= axes.get_ylim()[1])]
    axes.set_yticks(ticks, map(PLAIN_NUMBERS, ticks))


def scale_note(values: "pd.Series[float]", typical: "pd.Series[float]") -> str:
    """What a caption says of `scale_from_zero`."""
    linear = _linear_part(values, typical)
    return "" if linear is None else f"The vertical axis is logarithmic above {PLAIN_NUMBERS(linear)}."


def clip_bars(axes: Axes, values: "pd.Series[float]") -> None:
    """Lets the values set the vertical axis. The interval of two repeats can be forty times as tall."""
    bottom, top = axes.get_ylim()
    if values.max() > 0:
        axes.set_ylim(max(bottom, values.min() / 2) if axes.get_yscale() == "log" else 0, min(top, 1.5 * values.max()))


def tick_at(axes: Axes, places: Iterable[float], most: int) -> None:
    """Puts the horizontal ticks at these places, without those that would crowd the one before."""
    axes.get_xlim()  # settles the limits
    to_share = axes.transScale + axes.transLimits
    ticks: list[float] = []
    last = -np.inf
    for place in sorted(set(places)):
        share, _ = to_share.transform((place, 1))
        if share - last >= 1 / most:
            ticks.append(place)
            last = share
    axes.set_xticks(ticks, map(PLAIN_NUMBERS, ticks))
    axes.set_xticks([], minor=True)


def set_aside(axes: Axes, marks: Iterable[Artist], number: int, count: int, step: float) -> None:
    """Moves the marks of one of `count` lines sideways, by `step` points a line. Their data keeps its true place."""
    inches = min(step, 5 * step / count) * (number - (count - 1) / 2) / 72
    for mark in marks:
        mark.set_transform(axes.transData + ScaledTranslation(inches, 0, axes.figure.dpi_scale_trans))


def budgets_of(results: Results, run_ids: Collection[str]) -> list[int]:
    return sorted({run.spec.budget for run in results.runs if run.run_id in run_ids and run.spec.budget})


def mark_limits(results: Results, panels: Sequence[tuple[Axes, Collection[str]]]) -> None:
    """Marks each panel's budgets and trained context, on an axis of tokens. The legend names those that show."""
    limits = []
    for axes, run_ids in panels:
        contexts = {run.manifest.trained_context for run in results.runs if run.run_id in run_ids}
        limits += [(axes, "budget", size) for size in budgets_of(results, run_ids)]
        limits += [(axes, "trained context", size) for size in contexts if size]
    for axes, name, size in limits:
        left, right = axes.get_xlim()
        if left <= size <= right:
            is_only_size = all(other == size for _, other_name, other in limits if other_name == name)
            label = f"{name} of {size:,}" if is_only_size else name
            dashes = ":" if name == "budget" else "--"
            axes.axvline(size, color=GREY, linewidth=0.9, linestyle=dashes, label=label, gid=LIMIT)


def _linear_part(values: "pd.Series[float]", typical: "pd.Series[float]") -> float | None:
    """How far the axis is linear, where an outlier needs the rest to be logarithmic."""
    highest = values[np.isfinite(values)].max()
    lowest = typical[typical > 0].min()
    if not highest > _OUTLIER * lowest:
        return None
    return float(10 ** np.floor(np.log10(max(lowest, highest / _WIDEST_SPAN))))
