"""Which turns are featured. The answers are written by the tests."""

import json
import random

import pytest

import harness
from harness.analysis.featured import featured_turns, most_telling_first

SEEDS = 3


@pytest.fixture
def answered(run, tmp_path):
    """Gives results in which each run has the given answer to each prompt, whose reference is 7."""

    def answered(answers):
        prompts = tmp_path / "prompts.jsonl"
        prompts.write_text("".join(json.dumps({"id": name, "prompt": name, "answer": "7"}) + "\n" for name in answers))
        given = ("sampling.temperature=1", "sampling.max_new_tokens=1", f"seed=range({SEEDS})")
        results = run(f"prompts.path={prompts}", *given)
        for number, saved in enumerate(results.runs):
            journal = saved.path / "journal.jsonl"
            turns = list(map(json.loads, journal.read_text().splitlines()))
            changed = (
                turn | {"response": answers[turn["prompt_id"]][number], "finish_reason": "eos"} for turn in turns
            )
            journal.write_text("".join(json.dumps(turn) + "\n" for turn in changed))
        return harness.load(results.path)

    return answered


def test_the_turn_that_only_one_run_got_right_comes_first(answered):
    in_order = {
        "one right": ["3", "7", "3"],
        "two right": ["7", "7", "3"],
        "unlike words": ["Cats purr. 3", "Dogs bark. 3", "Cows moo. 3"],
        "like words": ["It is surely 3", "It is surely 3", "It is maybe 3"],
        "same": ["7", "7", "7"],
    }
    results = answered(dict(random.Random(0).sample(list(in_order.items()), len(in_order))))
    assert [key.prompt_id for key in most_telling_first(results)] == list(in_order)
    assert [key.prompt_id for key in featured_turns(results)] == list(in_order)[:3]
