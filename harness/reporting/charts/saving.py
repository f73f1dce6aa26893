"""Draws the charts that apply, and saves each as PDF and PNG with its data."""

import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from harness.files.atomic import replacing
from harness.reporting.charts.along_stream import along_stream
from harness.reporting.charts.base import Chart
from harness.reporting.charts.heat_maps import by_category_and_turn, two_keys
from harness.reporting.charts.kept_tokens import kept_tokens
from harness.reporting.charts.metric_means import metric_by_setting
from harness.reporting.charts.speed import speed_curves
from harness.reporting.charts.tradeoffs import quality_against_memory, recall_by_distance
from harness.results.collection import Results
from harness.results.table_files import write_csv
from harness.store.layout import FIGURE_NAMES, FIGURES

_SOURCES = (
    metric_by_setting,
    quality_against_memory,
    recall_by_distance,
    speed_curves,
    along_stream,
    two_keys,
    by_category_and_turn,
    kept_tokens,
)
_WIDTH_INCHES = 6.5  # the text of a one-column paper
_STYLE: dict[str, Any] = {
    "font.size": 8.5,
    "text.parse_math": False,  # labels hold users' text
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 200,
    "svg.hashsalt": "harness",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ebebeb",
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "lines.markersize": 4.5,
}


def save_figures(results: Results) -> list[tuple[Chart, bytes]]:
    """Saves each chart's files, and gives each with its SVG for the page."""
    charts = sorted(
        (chart for source in _SOURCES for chart in source(results)), key=lambda one: FIGURE_NAMES.index(one.name)
    )
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the data file and the page have the text
        return list(_saved(results, charts))


def _saved(results: Results, charts: list[Chart]) -> Iterator[tuple[Chart, bytes]]:
    folder = results.path / FIGURES
    for chart in charts:
        folder.mkdir(exist_ok=True)
        figure = Figure((_WIDTH_INCHES, chart.height), layout="constrained")
        chart.draw(figure)
        for suffix in ("png", "pdf"):
            with replacing(folder / f"{chart.name}.{suffix}") as partial:
                figure.savefig(partial, format=suffix)
            figure.set_layout_engine("none")  # it is laid out once
        write_csv(folder / f"{chart.name}.csv", chart.data)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        yield chart, svg.getvalue()
