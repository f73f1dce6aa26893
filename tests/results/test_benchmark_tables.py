import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.analysis.intervals import mean_estimate, task_balanced
from harness.metrics import Kind
from tests.driving import write_prompts
from tests.internals import charts_of, display_tables, headline

pytestmark = pytest.mark.usefixtures("unrendered_charts")

NEEDLES = ("prompts=needles", "prompts.subset=single", "prompts.lengths=[400]", "prompts.depths=[0.1,0.9]")


@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1)), min_size=1))
def test_balanced_values_have_the_mean_of_the_tasks_means(rows):
    table = pd.DataFrame(rows, columns=["task", "value"])
    wanted = table.groupby("task")["value"].mean().mean()
    assert task_balanced(table["value"].to_numpy(), list(table["task"])).mean() == pytest.approx(wanted)


def test_the_interval_of_a_mean_of_tasks_holds_the_truth_and_is_not_needlessly_wide():
    draws = np.random.default_rng(0)
    tasks = np.repeat([0, 1, 2], [15, 30, 90])
    chances = np.array([0.2, 0.5, 0.9])
    held = []
    for _ in range(300):
        values = task_balanced(draws.binomial(1, chances[tasks]).astype(float), list(tasks))
        found = mean_estimate(values, np.arange(len(tasks)), Kind(0, 1))
        held.append(found.low <= chances.mean() <= found.high)
    assert 0.92 <= np.mean(held) <= 0.99


def test_a_benchmarks_score_weighs_its_tasks_alike_in_every_table(run, tmp_path):
    tasks = [("vt", "123456789")] * 2 + [("cwe", "123456789")] * 6
    records = [
        {"context": f"Text {n}.", "question": "Well?", "answer_prefix": "So", "answer": [answer], "task": task}
        for n, (task, answer) in enumerate(tasks)
    ]
    prompts = ("prompts=ruler", f"prompts.path={write_prompts(tmp_path / 'p.jsonl', *records)}")
    answers = run(*prompts, "sampling.max_new_tokens=8").turns["response"]
    for record, answer in zip(records, answers[[0, 2]], strict=False):  # the two tasks take turns
        record["answer"] = [next(filter(str.isalnum, answer))]
    write_prompts(tmp_path / "p.jsonl", *records)
    results = run(*prompts, "sampling.max_new_tokens=8", "cache=full,sink", "cache.budget=400")

    assert results.turns.groupby("run_id")["ruler"].mean().tolist() == [0.25, 0.25]
    assert results.main_metric == "ruler"
    assert [*results.summary["ruler"], *results.ranking["mean"]] == pytest.approx([0.5] * 4)
    by_task = pd.read_csv(results.path / "tasks.csv").query("setting == 'full'")
    assert by_task[["task", "mean", "observations"]].to_numpy().tolist() == [["vt", 1, 2], ["cwe", 0, 6]]
    (table,) = (table for table in display_tables(results) if table.name == "ruler_by_task")
    assert (table.headings, [entry.value for entry in table.rows[0][1:]]) == (["vt", "cwe", "mean"], [1, 0, 0.5])


def test_a_compressed_cache_is_shown_at_its_size_after_compression(run):
    swept = ("cache=full,keydiff,knorm", "cache.ratio=0.25,0.75", "runner.compare=true")
    results = run(*NEEDLES, "prompts.repeats=1", *swept)
    rows = results.comparison.set_index(["cache", "cache.ratio"])
    ends = results.tokens.groupby(["run_id", "prompt_id"])["cache_bytes"].last().groupby("run_id").max()
    assert rows["compressed_bytes_ratio"].tolist() == pytest.approx(list(ends[rows["run_id"]] / ends.max()))
    assert rows["compressed_bytes_ratio"]["keydiff", 0.75] < 0.45 < rows["cache_bytes_ratio"]["keydiff", 0.75]
    assert headline(results).startswith("The highest ratio removed 75% of the cache. Over 2 prompts")
    chosen = harness.compare(results.path, within="top1_agreement=0").decision.query("is_chosen")
    assert chosen["setting"].item().endswith("ratio=0.75")

    charts = {chart.name: chart for chart in charts_of(results)}
    memory = charts["metric_by_memory"].data
    assert memory["allocated_cache_bytes"].tolist() == results.summary["allocated_cache_bytes"].tolist()
    assert len(charts["needles_by_depth"].data) == 5 * 2
    assert "not RULER's" in charts["needles_by_depth"].caption
    (table,) = (table for table in display_tables(results) if table.name == "compression")
    assert table.headings == ["ratio=0.25", "ratio=0.75"]
    assert [row[0].text for row in table.rows] == ["full", "keydiff", "knorm"]


def test_arms_with_different_schedules_are_named(run):
    def schedules(*overrides):
        results = run("prompts.limit=1", "sampling.max_new_tokens=2", "cache=sink,knorm", "cache.budget=16", *overrides)
        return [caveat for caveat in results.caveats if "different schedules" in caveat]

    assert "every_token for sink; after_prompt for knorm" in schedules()[0]
    assert not schedules("cache.schedule=after_prompt")
