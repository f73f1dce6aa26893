"""Runs are shown by what their caches did, and methods run on their authors' schedules."""

import math
import re

import pytest
import yaml

import harness
from harness.cache import TOVA, PromptScored, SnapKV
from tests.driving import edit_journal, run_folder, write_prompts
from tests.internals import curves, headline, pivot

pytestmark = pytest.mark.usefixtures("no_table_files", "unrendered_charts")

SHORT = ("prompts.limit=2", "sampling.max_new_tokens=3", "sampling.min_new_tokens=3")


class Timid(PromptScored):
    """Removes 15%, whatever it is asked."""

    def score(self, prompt):
        return prompt.positions.float()

    def layer_budget(self, prompt):
        return math.ceil(0.85 * prompt.tokens)


class MySnapKV(SnapKV):
    pass


class MyTOVA(TOVA):
    pass


@pytest.fixture
def questions(tmp_path):
    records = [
        {"turns": [f"Say seven. {'Mind this word. ' * (10 + number)}"], "reference": ["7"]} for number in range(12)
    ]
    return f"prompts.path={write_prompts(tmp_path / 'questions.jsonl', *records)}"


def answer_rightly(results, *numbers):
    for number in range(len(results.runs)):
        text = "7" if number in numbers else "8"
        edit_journal(
            run_folder(results, number), lambda turns, text=text: [turn.update(response=text) for turn in turns]
        )
    return harness.load(results.path)


def test_a_run_stands_at_the_share_that_it_removed(run, questions):
    targets = f"cache._target_=harness.cache.Full,harness.cache.KeyDiff,harness.cache.KNorm,{__name__}.Timid"
    results = answer_rightly(run(targets, "cache.ratio=0.5,0.9", questions, *SHORT[1:]), 0, 5, 6)
    turns = results.turns
    assert turns["removed_share"].tolist() == pytest.approx(
        (turns["evicted_tokens"] / turns["context_tokens"]).tolist()
    )
    assert results.summary["removed_share"].tolist() == pytest.approx([0, 0.5, 0.9, 0.5, 0.9, 0.15, 0.15], abs=0.012)
    assert list(results.labels.values())[-3:] == [
        "knorm ratio=0.9",
        "timid ratio=0.5 (removed 15%)",
        "timid ratio=0.9 (removed 15%)",
    ]
    data = curves(results, "ratio", "accuracy", "cache").data
    assert data.query("cache == 'timid'")["cache.ratio"].tolist() == [0.15]
    table = pivot(results, ["cache"], "ratio", ["accuracy"])
    assert table.headings == ["ratio=0.15", "ratio=0.5", "ratio=0.9"]
    assert [entry.text for entry in table.rows[-1]] == ["timid", "100.0%", "", ""]
    assert not any(entry.is_best for row in table.rows for entry in row)
    assert headline(results).startswith("The highest ratio removed 90% of the cache. Over 12 prompts, the data cannot")

    for number in range(len(results.runs)):  # as an earlier release saved them
        edit_journal(
            run_folder(results, number), lambda turns: [turn["measures"].pop("removed_share") for turn in turns]
        )
    assert harness.load(results.path).labels == results.labels


def test_a_cache_that_evicts_at_every_token_has_a_removed_share_too(run):
    turns = run("cache=sink", "cache.budget=16", *SHORT).turns
    assert turns["removed_share"].tolist() == pytest.approx((1 - 16 / turns["context_tokens"]).tolist())


def test_a_run_that_evicted_nothing_is_marked_and_is_not_the_best(run, cli, questions):
    first = run("cache=snapkv", "cache.budget=4000", questions, *SHORT[1:])
    results = answer_rightly(run("cache=sink", "cache.budget=16", questions, *SHORT[1:], f"out={first.path}"), 0)
    table = pivot(results, ["cache"], None, ["accuracy"])
    assert [("evicted nothing" in row[-1].below, row[-1].is_best) for row in table.rows] == [
        (True, False),
        (False, False),
    ]
    assert "Nothing was evicted in snapkv." in curves(results, "cache", "accuracy").caption
    assert "since snapkv leads, and evicted nothing" in headline(results)
    assert "snapkv (evicted nothing)" in cli("compare", results.path, "--metric", "accuracy")[1]


def test_a_method_that_saw_the_question_is_not_the_best_of_those_that_did_not(run, tmp_path):
    records = [
        {"context": "Mind this word. " * (10 + number), "question": "Say seven.", "answer": "7"} for number in range(12)
    ]
    prompts = f"prompts.path={write_prompts(tmp_path / 'contexts.jsonl', *records)}"
    results = run("cache=snapkv,keydiff", "cache.ratio=0.5", prompts, *SHORT[1:])
    assert "snapkv leads, and saw each question before it compressed" in headline(answer_rightly(results, 0))
    assert "clear of every other setting" in headline(answer_rightly(results, 1))


def test_a_subclass_reports_the_schedule_that_it_ran_on(run):
    results = run(f"cache._target_=harness.cache.SnapKV,{__name__}.MySnapKV", "cache.budget=16", *SHORT)
    assert [saved.spec.by_key["cache.schedule"] for saved in results.runs] == ["after_prompt"] * 2
    assert not any("different schedules" in caveat for caveat in results.caveats)


def test_the_cost_of_compression_stands_beside_the_speed_ratio(cli, tmp_path):
    _, output, _ = cli("-m", "cache=full,keydiff", "cache.ratio=0.5", *SHORT)
    results = harness.load(tmp_path / "out")
    seconds = results.turns.query("cache == 'keydiff'")["compression_s"]
    assert (seconds > 0).all()
    assert results.comparison["compression_s"].item() == pytest.approx(seconds.mean())
    assert re.search(r"speed +compression ", output)


@pytest.mark.parametrize("cache", ["cache=h2o", "cache=tova", f"cache._target_={__name__}.MyTOVA"])
def test_h2o_and_tova_take_their_authors_schedule(run, tmp_path, cache):
    def schedule(results):
        return yaml.safe_load((run_folder(results) / "config.yaml").read_text())["cache"]["schedule"]

    words = (cache, "cache.budget=16", *SHORT)
    by_default = run(*words)
    assert (schedule(by_default), by_default.turns["cache_tokens"].max() > 16) == ("while_decoding", True)
    assert run(*words, "cache.schedule=while_decoding").runs[0].run_id == by_default.runs[0].run_id
    assert schedule(run(cache, "cache.budget=4", "task=score", "prompts.limit=1")) == "every_token"

    earlier = run(*words, "cache.schedule=every_token")
    config = run_folder(earlier) / "config.yaml"
    config.write_text(config.read_text().replace("  schedule: every_token\n", ""))  # as it was once saved
    alone = config.rename(tmp_path / "config.yaml")
    again = harness.run([f"out={tmp_path / 'again'}"], config=alone, trust_code=True)
    assert (schedule(again), again.runs[0].run_id) == ("every_token", earlier.runs[0].run_id)
