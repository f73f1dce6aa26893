"""What holds for all charts: which leads, how a run looks, and that each can be read and printed."""

import itertools
import re
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

from harness.analysis.number_formats import megabytes
from harness.views.charts.base import Chart, ChartFigure
from harness.views.charts.heat_maps import heat_map
from harness.views.charts.plot_options import PlotOptions
from harness.views.charts.saving import save_chart
from harness.views.charts.scales import scale_from_zero, scale_note
from tests.internals import charts_of, curves, display_tables
from tests.reporting.test_plots import chart_named, drawn

QUICK = ("prompts.limit=2", "sampling.max_new_tokens=3")
CACHES = ("cache=full,sink", "cache.budget=16")
SPEED = ("task=speed", "task.lengths=[16,32]", "task.repeats=1", "sampling.max_new_tokens=3")


@pytest.mark.parametrize(
    ("sweep", "lead"),
    [
        (("task=recall", "task.distances=[64]", "task.trials=1", *CACHES, "cache.budget=8,16"), "recall_by_distance"),
        ((*SPEED, *CACHES), "speed_by_context"),
        (("task=score", "prompts.limit=1", *CACHES, "runner.compare=true"), "loss_along_stream"),
        (("prompts=sums", *QUICK, "sampling.temperature=0.5,1"), "metric_by_key"),
        ((*QUICK, *CACHES, "runner.compare=true"), "quality_against_memory"),
    ],
)
def test_the_chart_that_answers_the_sweep_s_question_is_first(run, sweep, lead):
    assert charts_of(run(*sweep))[0].name == lead


def named_lines(chart):
    return [(axes, line) for axes in ChartFigure(chart).axes for line in axes.lines if line.get_gid() == "named"]


def look_of(line):
    return to_hex(line.get_color()), line.get_marker(), line.get_linestyle()


def assert_printable(chart, file):
    """The PDF fits a paper's page above a caption, and no text is cut off or lies on another."""
    figure = save_chart(chart, [file])
    figure.draw_without_rendering()
    box = re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+) \]", file.read_bytes())
    assert (float(box[1]) <= 6.5 * 72, float(box[2]) <= 8 * 72) == (True, True)
    texts = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            texts += [
                axis.label,
                *(
                    tick.label1
                    for tick in axis.get_major_ticks(len(axis.get_majorticklocs()))
                    if low <= tick.get_loc() <= high
                ),
            ]
        texts += [child for child in axes.get_children() if isinstance(child, Text)]
    boxes = [(text.get_window_extent().padded(-2), text) for text in texts if text.get_text() and text.get_visible()]
    assert [text for box, text in boxes if not all(figure.bbox.contains(*corner) for corner in box.corners())] == []
    assert [(text, other) for (a, text), (b, other) in itertools.combinations(boxes, 2) if a.overlaps(b)] == []


def test_a_run_looks_the_same_in_every_chart(budgets):
    looks, marks = defaultdict(set), defaultdict(set)
    for chart in charts_of(budgets):
        for axes, line in named_lines(chart):
            name = line.get_label()
            if chart.name.endswith("along_stream"):
                looks[name if name == "full" else f"{name} {axes.get_title('left')}"].add(look_of(line))
            if name != "frontier":
                marks[name].add(look_of(line)[:2])
    assert set(looks) == set(budgets.labels.values())
    assert len(set.union(*looks.values())) == sum(map(len, looks.values())) == 17
    assert len({colour for found in marks.values() for colour, _ in found}) == sum(map(len, marks.values())) == 5

    # Here a line is a budget, and so has no cache's colour.
    by_budget = {look_of(line)[0] for _, line in named_lines(curves(budgets, "cache", "kl", "budget"))}
    assert len(by_budget - {colour for found in marks.values() for colour, _ in found}) == 4


def test_the_charts_of_speed_keep_a_cache_s_colour_and_marker(run):
    results = run(*SPEED, "cache=full,window,sink", "cache.budget=8,12")
    by_context, by_budget = (
        {line.get_label(): look_of(line)[:2] for _, line in named_lines(chart_named(results, name))}
        for name in ("speed_by_context", "speed_by_budget")
    )
    assert by_context["sink budget=8"] == by_context["sink budget=12"] == by_budget["sink"] != by_budget["window"]


def test_no_line_crosses_the_prompts_between_answers(run):
    results = run("prompts.limit=2", "prompts.conversation=continuous", "sampling.max_new_tokens=12")
    (points,) = drawn(chart_named(results, "loss_along_stream")).values()
    measured = set(results.tokens["position"])
    segments = [(a, b) for a, b in itertools.pairwise(points[:, 0]) if not np.isnan(a + b)]
    assert all(set(range(round(a), round(b))) <= measured for a, b in segments)
    assert (len(segments) > 0, np.isnan(points[:, 1]).sum()) == (True, len(results.turns) - 1)


@pytest.mark.parametrize(("worst", "bar", "scale"), [(13, 14, "symlog"), (0.09, 13, "linear")])
def test_an_outlier_or_its_bar_leaves_room_to_tell_the_best_runs_apart(worst, bar, scale):
    kl = pd.Series([0, 0.02, 0.04, worst])

    def draw(figure):
        figure.subplots().plot([*kl, bar])
        scale_from_zero(figure.axes[0], kl, kl)

    (axes,) = ChartFigure(Chart("", "", "", pd.DataFrame(), draw)).axes
    heights = (axes.transScale + axes.transLimits).transform([(0, value) for value in kl])[:, 1]
    assert (np.diff([0, *heights, 1]) > 0.02).all()
    assert np.diff(heights).min() > 0.07
    assert (axes.get_yscale(), bool(scale_note(kl, kl))) == (scale, scale == "symlog")


def test_every_chart_of_a_large_sweep_can_be_printed(budgets, tmp_path):
    many_panels = curves(budgets, "turn", "kl", options=PlotOptions("Words " * 9, "Words " * 30, "Words " * 30))
    many_lines = curves(budgets, "turn", "kl", "setting")
    for chart in (*charts_of(budgets), many_panels, many_lines):
        assert_printable(chart, tmp_path / "chart.pdf")


@pytest.mark.parametrize(
    ("panels", "rows", "columns", "is_whole"), [(16, 5, 3, True), (16, 11, 8, True), (1, 300, 90, False)]
)
def test_a_heat_map_of_any_size_can_be_printed(panels, rows, columns, is_whole, tmp_path):
    grid = pd.DataFrame(0.5, index=np.arange(rows) / 10, columns=1024 * np.arange(columns))
    grids = {f"expected_attention ratio=0.{number}": grid for number in range(panels)}
    chart = heat_map("name", "Title", "", grid, grids, "{:.0%}".format, "Unit")
    assert_printable(chart, tmp_path / "chart.pdf")
    assert ("cells fit on a page" not in chart.caption) == is_whole


def test_the_charts_of_memory_peak_at_the_figure_that_leads_the_tables(run):
    compressed = ("cache=full,keydiff", "cache.ratio=0.5", "cache.schedule=after_prompt", "runner.compare=true")
    results = run("prompts=sums", *QUICK, *compressed)
    (table,) = (table for table in display_tables(results) if table.name == "memory")
    along, against = (chart_named(results, name) for name in ("memory_along_stream", "quality_against_memory"))
    peaks = along.data.groupby("run_id")["cache_mb"].max()[list(results.labels)] * 1e6
    assert list(peaks) == pytest.approx(list(against.data["cache_bytes"]))
    assert list(map(megabytes, peaks)) == [row[1].text for row in table.rows]
    assert peaks.iloc[1] < 0.7 * results.summary["cache_bytes"].iloc[1]
    assert all(f"the tables' “{table.headings[0]}”" in chart.caption for chart in (along, against))
