"""Draws grids of figures as heat maps on one colour scale."""

import math
import textwrap
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.reporting.charts.base import Chart, Style
from harness.reporting.charts.labels import short_labels
from harness.results.number_formats import Show

_MOST_COLUMNS = 12  # of one panel; further ones go into another below it
_MOST_SIDE_BY_SIDE = 3
_ROW_HEIGHT = 0.24
_TITLE_LINE_HEIGHT = 0.13
_LINE_CHARACTERS = 60

Panels = list[tuple[str, pd.DataFrame]]


def heat_map(
    name: str, title: str, caption: str, data: pd.DataFrame, grids: Mapping[str, pd.DataFrame], show: Show, unit: str
) -> Chart:
    """Makes a heat map. `grids` are the panels by their titles, and `unit` says what their figures are."""
    panels = [
        (heading, grid.iloc[:, start : start + _MOST_COLUMNS])
        for heading, grid in grids.items()
        for start in range(0, len(grid.columns), _MOST_COLUMNS)
    ]
    widest = max(len(grid.columns) for _, grid in panels)
    across = max(1, min(len(panels), _MOST_SIDE_BY_SIDE, _MOST_COLUMNS // widest))
    tallest = max(_ROW_HEIGHT * len(grid) + _slant_height(grid, across) for _, grid in panels)
    title_breaks = max(heading.count("\n") for heading in _titles(panels, across))
    height = 0.4 + math.ceil(len(panels) / across) * (0.75 + tallest + _TITLE_LINE_HEIGHT * title_breaks)
    return Chart(name, title, caption, data, partial(_draw, panels, across, show, unit), height)


def _titles(panels: Panels, across: int) -> list[str]:
    titles = short_labels(title for title, _ in panels)
    return [textwrap.fill(title, _LINE_CHARACTERS // across, break_long_words=False) for title in titles]


def _slant_height(grid: pd.DataFrame, across: int) -> float:
    """Gives the room that the columns' names take where they have to be slanted, and 0 where they do not."""
    longest = max(map(len, short_labels(grid.columns)))
    return 0.048 * longest if longest * len(grid.columns) * across > _LINE_CHARACTERS else 0.0


def _draw(panels: Panels, across: int, show: Show, unit: str, figure: Figure) -> None:
    values = np.ma.masked_invalid(np.concatenate([grid.to_numpy(float).ravel() for _, grid in panels]))
    limits = (min(0, values.min()), values.max() + 1e-6)
    places = list(figure.subplots(math.ceil(len(panels) / across), across, squeeze=False).flat)
    for spare in places[len(panels) :]:
        spare.remove()
    titles = _titles(panels, across)
    for number, (axes, (_, grid)) in enumerate(zip(places, panels, strict=False)):
        _draw_cells(axes, grid, limits, show)
        slant: Style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        names = short_labels(grid.columns)
        axes.set_xticks(np.arange(len(names)) + 0.5, names, **(slant if _slant_height(grid, across) else {}))
        axes.set_yticks(np.arange(len(grid)) + 0.5, short_labels(grid.index))
        axes.set(xlabel=grid.columns.name, ylabel=None if number % across else grid.index.name)
        axes.set(ylim=(len(grid), 0), frame_on=False)
        axes.tick_params(length=0, labelleft=number % across == 0)
        axes.set_title(titles[number], loc="left", fontsize=8)
        axes.grid(False)
    figure.suptitle(unit, fontsize=8.5)


def _draw_cells(axes: Axes, grid: pd.DataFrame, limits: tuple[float, float], show: Show) -> None:
    low, high = limits
    values = np.ma.masked_invalid(grid.to_numpy(dtype=float))
    axes.pcolormesh(values, cmap="Blues", vmin=low, vmax=high, edgecolors="white", linewidth=1)
    for (row, column), value in np.ndenumerate(values.filled(np.nan)):
        if np.isfinite(value):
            colour = "white" if value > low + 0.55 * (high - low) else "black"
            text = axes.text(column + 0.5, row + 0.5, show(value), ha="center", va="center", color=colour, fontsize=7.5)
            text.set_in_layout(False)
