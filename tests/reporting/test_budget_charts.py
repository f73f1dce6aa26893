"""The charts of what a budget buys, read back from the lines that they draw."""

import numpy as np
import pytest

from harness.views.charts.base import ChartFigure
from harness.views.pivot import paper_tables
from harness.views.tables import metrics_display
from tests.internals import charts_of
from tests.reporting.test_plots import chart_named, drawn

ANSWERS = ("prompts=sums", "prompts.limit=2", "sampling.max_new_tokens=8", "runner.compare=false")
SPEED = ("task=speed", "task.lengths=[4]", "task.repeats=1", "sampling.max_new_tokens=30")
ZIPPED = (("cache.budget=12", "cache.interval=2"), ("cache.budget=20", "cache.interval=4"))


def panels(chart):
    """The height of each line's points, by the figure of its panel and its label."""
    return {
        axes.get_ylabel(): {line.get_label(): list(line.get_ydata()) for line in axes.lines if line.get_gid()}
        for axes in ChartFigure(chart).axes
    }


def test_one_folder_gives_accuracy_throughput_and_rows_with_a_line_for_each_method(run, clock, tmp_path):
    clock.cost = lambda feeds: 0.01
    for task in (ANSWERS, (*SPEED, "runner.batch_size=max", "runner.max_cache_memory=40KB")):
        for sizes in ZIPPED:
            results = run(*task, "cache=full,sink,rkv", *sizes, f"out={tmp_path / 'out'}")
    found = panels(chart_named(results, "what_a_budget_buys"))
    token_bytes = results.speed["cache_bytes"].max() // 33
    peaks = {"full": [33, 33], "sink": [12, 20], "rkv": [14, 24]}
    rows = {cache: [40_000 // (token_bytes * peak) for peak in tokens] for cache, tokens in peaks.items()}
    assert found["Rows"] == rows
    assert found["Throughput, tok/s"] == {cache: pytest.approx([100 * n for n in rows[cache]]) for cache in rows}
    assert list(found["Accuracy, %"]) == ["full", "sink", "rkv"]
    assert set(drawn(chart_named(results, "metric_by_key"))) == {("", cache) for cache in rows}
    assert chart_named(results, "speed_by_budget").data["line"].nunique() == 3
    assert "speed_by_batch_size" not in [chart.name for chart in charts_of(results)]
    assert [len(table.rows) for table in (*paper_tables(results), metrics_display(results))] == [3, 5]
    assert {"full", "full task=speed", "sink budget=12 task=speed"} < set(results.labels.values())

    run(*ANSWERS, "cache=rkv", "cache.budget=16", "cache.interval=2", f"out={tmp_path / 'out'}")
    other = run(*task, "cache=rkv", "cache.budget=16", "cache.interval=8", f"out={tmp_path / 'out'}")
    chart = chart_named(other, "what_a_budget_buys")
    assert (set(chart.data["cache"]), "from the others in cache.interval." in chart.caption) == (set(rows), True)


def test_wide_intervals_do_not_set_the_axis_of_throughput(run, clock):
    draws = np.random.default_rng(0)
    clock.cost = lambda feeds: draws.choice([0.001, 0.1])
    timed = ("task=speed", "task.lengths=[4]", "task.repeats=2", "sampling.max_new_tokens=4", "runner.batch_size=max")
    results = run(*timed, "runner.max_cache_memory=10KB", "cache=full,sink", "cache.budget=5,6")
    axes = ChartFigure(chart_named(results, "what_a_budget_buys")).axes[0]
    highest, highest_end = results.speed[["throughput_tokens_per_s", "throughput_tokens_per_s_high"]].max()
    assert highest < axes.get_ylim()[1] < 2 * highest < highest_end


def test_memory_is_drawn_to_each_run_s_peak_and_time_only_for_a_steady_batch(run):
    sweep = (*ANSWERS, "prompts.limit=3", "cache=full,sink", "cache.budget=8")  # in batches of 2, the third is alone
    alone, together = (run(*sweep, f"runner.batch_size={rows}") for rows in (1, 2))
    peaks = chart_named(alone, "memory_along_stream").data.groupby("run_id", sort=False)["cache_mb"].max() * 1e6
    assert peaks.to_dict() == pytest.approx(alone.summary.set_index("run_id")["cache_bytes"].to_dict())
    has_time = ["time_along_stream" in [chart.name for chart in charts_of(one)] for one in (alone, together)]
    assert has_time == [True, False]


def test_answers_have_their_throughput_drawn_only_if_each_run_was_timed_alone(run):
    sweep = (*ANSWERS, "cache=full,keydiff", "cache.budget=12,20", "cache.schedule=after_prompt,periodic")
    assert "what_a_budget_buys" not in [chart.name for chart in charts_of(run(*sweep))]
    results = run(*sweep, "runner.batch_size=2")
    lines = panels(chart_named(results, "what_a_budget_buys"))["Throughput, tok/s"]
    periodic = results.summary[results.summary["cache.schedule"] == "periodic"]
    assert list(lines) == ["full", "keydiff schedule=after_prompt", "keydiff schedule=periodic"]
    assert lines["keydiff schedule=periodic"] == pytest.approx(list(periodic["throughput_tokens_per_s"]))


def test_a_threshold_stands_at_the_share_that_it_removed(run):
    results = run(*ANSWERS, "cache=full,keydiff", "cache.threshold=-3,-2,-0.5,-0.2")
    removed = results.summary.query("cache == 'keydiff'")["removed_share"]
    lines = drawn(chart_named(results, "metric_by_key"))
    assert (set(lines), removed.nunique()) == ({("", "full"), ("", "keydiff")}, 3)
    assert lines["", "keydiff"][:, 0] == pytest.approx(np.unique(removed), abs=0.0051)


def test_the_terminal_has_the_figures_of_a_reasoning_sweep(cli):
    _, output, _ = cli("-m", *ANSWERS, "cache=full,sink", "sampling.samples=2", "sampling.temperature=1", "--verbose")
    assert "accuracy answered at_2 accuracy length truncated" in " ".join(output.split())
