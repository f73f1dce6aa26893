"""Metrics are computed once, and again only where their answers or their code have changed."""

import json
import sys
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.analysis import run_metrics
from harness.metrics import BUILT_IN, Answer, requested
from tests.driving import edit_journal, run_folder

QUICK = ("prompts.path=examples/sums.csv", "prompts.limit=3", "sampling.max_new_tokens=4", "sampling=nucleus")
METRIC = "calls = []\n\n\ndef size(answer):\n    calls.append((answer.prompt_id, answer.sample_index))\n    return {}\n"


@pytest.fixture
def computed(monkeypatch):
    """The id of each run whose built-in metrics are computed."""
    run_ids, compute = [], run_metrics.built_in_values
    monkeypatch.setattr(
        run_metrics, "built_in_values", lambda runs: run_ids.extend(run.run_id for run in runs) or compute(runs)
    )
    return run_ids


def test_loading_reads_the_stored_values_until_the_journal_or_the_code_changes(run, computed, monkeypatch):
    results = run(*QUICK, "seed=0,1", "sampling.samples=2")
    first, second = computed
    computed.clear()
    pd.testing.assert_frame_equal(harness.load(results.path).summary, results.summary, check_exact=True)
    assert computed == []

    edit_journal(run_folder(results, 1), lambda turns: turns[0].update(response=turns[0]["references"][0]))
    assert (harness.load(results.path).turns["exact_match"].sum(), computed) == (1, [second])

    computed.clear()
    monkeypatch.setattr(run_metrics, "code_sha256", lambda: "another release")
    assert (len(harness.load(results.path).summary), computed) == (2, [first, second])


@pytest.mark.parametrize("content", ["", "[]", '{"values": 1}'])
def test_damaged_values_are_computed_again(run, content):
    results = run(*QUICK)
    (run_folder(results) / "metrics.json").write_text(content)
    pd.testing.assert_frame_equal(harness.load(results.path).summary, results.summary)


def test_verification_finds_edited_values(run, tmp_path):
    results = run(*QUICK)
    file = run_folder(results) / "metrics.json"
    stored = json.loads(file.read_text())
    stored["values"]["chrf"][0] = 99.0
    file.write_text(json.dumps(stored))
    (check,) = harness.verify(results.path, [f"out={tmp_path / 'again'}"]).runs
    assert (check.verdict, "other values of chrf" in check.first_difference) == ("different", True)


def test_a_user_s_metric_sees_only_new_answers_until_its_file_changes(run, tmp_path, monkeypatch):
    (tmp_path / "sizes.py").write_text(METRIC.format("len(answer.response_ids)"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(requested, "process_start", time.time)  # as if each sweep had a new process
    sweep = (*QUICK, "sampling.samples=2", "metrics=sizes.size", f"out={tmp_path / 'kept'}")
    whole = run(*sweep)
    calls = sys.modules["sizes"].calls
    assert len(calls) == 6

    calls.clear()
    run(*sweep)
    assert calls == []

    # A turn comes back with another answer. Its other sample is scored again too, since a metric may read both.
    edit_journal(run_folder(whole), lambda turns: turns[-1]["tokens"]["nll"].reverse())
    assert run(*sweep).turns["size"].tolist() == whole.turns["size"].tolist()
    assert sorted(sample for _, sample in calls) == [0, 1]
    assert len({prompt_id for prompt_id, _ in calls}) == 1

    (tmp_path / "sizes.py").write_text(METRIC.format("-7"))
    del sys.modules["sizes"]
    assert set(run(*sweep).turns["size"]) == {-7}
    del sys.modules["sizes"]


def test_a_metric_that_is_edited_after_its_import_is_not_taken_for_the_new_code(run, tmp_path, monkeypatch):
    (tmp_path / "edited.py").write_text(METRIC.format("1"))
    monkeypatch.syspath_prepend(tmp_path)
    sweep = (*QUICK, "metrics=edited.size", f"out={tmp_path / 'kept'}")
    run(*sweep)
    (tmp_path / "edited.py").write_text(METRIC.format("-7"))
    assert set(run(*sweep).turns["size"]) == {1}  # Python keeps the module that it has

    del sys.modules["edited"]
    monkeypatch.setattr(requested, "process_start", time.time)
    assert set(run(*sweep).turns["size"]) == {-7}
    del sys.modules["edited"]


@given(st.lists(st.lists(st.lists(st.integers(0, 3), max_size=6), min_size=1, max_size=5), min_size=1, max_size=4))
def test_diversity_of_a_whole_run_equals_that_of_each_answer(turns):
    answers = [
        Answer("", prompt_id=str(number), response_ids=ids, other_samples=samples[:index] + samples[index + 1 :])
        for number, samples in enumerate(turns)
        for index, ids in enumerate(samples)
    ]
    metric = BUILT_IN["diversity"]
    one_by_one = np.array([metric.measure(answer) for answer in answers], float)
    np.testing.assert_allclose(metric.measure_all(answers), one_by_one, atol=1e-12)
