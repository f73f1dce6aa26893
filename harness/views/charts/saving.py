"""Draws the charts that apply, and saves each as PDF and PNG with its data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.analysis.results import Results, unfinished_note
from harness.analysis.table_files import write_csv
from harness.files.writing import replacing
from harness.store.layout import FIGURE_NAMES, FIGURES
from harness.views.charts.along_stream import along_stream, kept_tokens
from harness.views.charts.base import Chart, ChartFigure
from harness.views.charts.curves import main_figures, what_a_budget_buys
from harness.views.charts.heat_maps import by_category_and_turn, needles_by_depth, two_keys
from harness.views.charts.recall import recall_by_distance
from harness.views.charts.tradeoffs import metric_by_setting, quality_against_memory, speed_curves
from harness.views.display import paragraph

_SOURCES = (
    what_a_budget_buys,
    main_figures,
    needles_by_depth,
    metric_by_setting,
    quality_against_memory,
    recall_by_distance,
    speed_curves,
    along_stream,
    two_keys,
    by_category_and_turn,
    kept_tokens,
)


def charts_of(results: Results) -> list[Chart]:
    """The first answers the sweep's question. An unfinished run is in none, since it would pass for a whole one."""
    finished = results.finished
    charts = [chart for source in _SOURCES for chart in source(finished)] if finished.runs else []
    charts = [replace(chart, caption=paragraph(chart.caption, unfinished_note(results))) for chart in charts]
    order = [*_charts_of_task(finished), *FIGURE_NAMES]
    return sorted(charts, key=lambda chart: order.index(chart.name))


def _charts_of_task(results: Results) -> list[str]:
    """The charts that lead where every run has a task with a question of its own."""
    if results.has_only_speed_runs:
        return ["what_a_budget_buys", "speed_by_budget", "speed_by_batch_size", "speed_by_context"]
    return ["loss_along_stream"] if all(run.task.scores_text for run in results.runs) else []


def save_figures(results: Results) -> list[Chart]:
    """Saves each chart's files. A caption then says if a font lacked some letters."""
    folder = results.path / FIGURES
    saved = []
    for chart in charts_of(results):
        folder.mkdir(exist_ok=True)
        figure = save_chart(chart, [folder / f"{chart.name}.{suffix}" for suffix in ("png", "pdf")])
        saved.append(replace(chart, caption=paragraph(chart.caption, figure.font_warning)))
    return saved


def save_chart(chart: Chart, files: Sequence[Path]) -> ChartFigure:
    """Saves a chart in the format that each file's name ends in, with its data beside it."""
    figure = ChartFigure(chart)
    figure.settle_layout()
    for file in files:
        with replacing(file) as partial:
            figure.savefig(partial, format=file.suffix[1:].lower())
    write_csv(files[0].with_suffix(".csv"), chart.data)
    return figure
