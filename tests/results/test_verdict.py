"""What a comparison's verdict may claim, and what must stand beside it. The tests write the runs' answers."""

import json

import pytest

import harness
from harness.views.headline import finding

FACTS = ("prompts=memory", "prompts.distances=[140,260]", "sampling.max_new_tokens=2", "runner.compare=false")


def verdict_where(results, recalls):
    """Rewrites each answer to be right or wrong, as `recalls` says of its run's keys and its distance."""
    for saved in results.runs:
        journal = saved.path / "journal.jsonl"
        turns = list(map(json.loads, journal.read_text().splitlines()))
        keys = saved.spec.by_key | {"cache": saved.manifest.cache}
        for turn in (turn for turn in turns if turn["response_ids"]):
            turn["response"] = turn["references"][0] if recalls(keys, turn["meta"]["distance"]) else "No."
        journal.write_text("".join(json.dumps(turn) + "\n" for turn in turns))
    return finding(harness.load(results.path)).verdict


def test_seeds_are_pooled_and_forgetting_must_be_more_than_chance(run):
    results = run(
        *FACTS, "cache=full,sink", "cache.budget=200", "sampling.temperature=1", "seed=0,1", "prompts.repeats=3"
    )
    lucky = verdict_where(
        results, lambda keys, distance: distance < 200 or (keys["cache"], keys["seed"]) == ("full", 0)
    )
    assert "3 of 3 facts from the last 200 tokens and 0 of 3 older ones, where full recalled 4.5 of 6" in lucky
    assert "means over 2 runs" in lucky
    alike = verdict_where(results, lambda keys, distance: distance < 200)
    assert "It recalled 3 of 3" in alike
    assert "but it forgot" in verdict_where(results, lambda keys, distance: distance < 200 or keys["cache"] == "full")


def test_the_verdict_names_its_rivals_and_says_that_there_are_other_baselines(run):
    results = run(*FACTS, "cache=full,window,sink", "cache.budget=200", "sampling.temperature=0,1", "prompts.repeats=1")
    verdict = verdict_where(results, lambda keys, distance: keys["cache"] != "window")
    assert verdict.startswith("Against full temperature=0.0, sink temperature=0.0")
    assert verdict.endswith("It did no worse than window temperature=0.0. This is one of 2 baselines.")


def test_a_run_that_overflowed_is_passed_over_and_memory_covers_all_that_was_recalled(run):
    given = (*FACTS, "prompts.conversation=continuous", "prompts.repeats=5", "cache.budget=200")
    stopped = run(*given, "cache=full,h2o,sink", "cache.schedule=every_token")
    verdict = verdict_where(stopped, lambda keys, distance: distance < 200 or keys["cache"] != "sink")
    assert verdict.startswith("Against full, sink")
    assert "where full completed only" in verdict

    continued = run(*given, "cache=full,sink", "runner.on_overflow=continue")
    full, sink = continued.summary["cache_bytes"]
    assert continued.turns["past_context"].any()
    assert f"saved {1 - sink / full:.0%} of" in finding(continued).verdict


@pytest.mark.parametrize(("limit", "is_warned"), [(["sampling.max_new_tokens=2"], True), ([], False)])
def test_only_a_limit_that_the_user_set_can_cut_a_fact_off(run, limit, is_warned):
    results = run("prompts=memory", "prompts.distances=140", "cache=full,sink", "runner.compare=false", *limit)
    assert (results.turns["finish_reason"] == "length").any()
    assert any("limit cut" in caveat for caveat in results.caveats_to_print(is_verbose=False)) == is_warned


def test_runs_that_differ_in_no_cache_are_said_to_save_nothing(run):
    results = run("prompts=sums", "prompts.limit=2", "sampling.max_new_tokens=2", "sampling.temperature=0,1")
    compared = harness.compare(results.path, baseline={"sampling.temperature": 0})
    assert len(compared.comparison) == 1
    assert "cache" not in finding(compared).verdict


def test_the_verdict_is_of_a_cache_that_had_something_to_forget(run):
    results = run(*FACTS, "cache=full,sink", "cache.budget=200,300", "prompts.repeats=1")
    verdict = verdict_where(results, lambda keys, distance: distance < keys.get("cache.budget", 999))
    assert verdict.startswith("Against full, sink budget=200")
    assert "full recalled none" in verdict_where(results, lambda keys, distance: False)
    roomy = run(*FACTS, "cache=full,sink", "cache.budget=300", "prompts.repeats=1")
    assert verdict_where(roomy, lambda keys, distance: True).endswith("No fact lay beyond its budget.")
