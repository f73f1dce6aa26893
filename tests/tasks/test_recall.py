from types import SimpleNamespace

import pytest

import harness
from harness import InputError
from harness.tasks.recall import Recall
from tests.driving import journal
from tests.models import SMOLLM2, byte_tokenizer, save, tiny_model

TRIALS = ("task=recall", "task.distances=[64,100]", "task.trials=3")


def test_each_fact_lies_at_its_distance_and_clear_of_the_sinks(run):
    tokenizer, turns = byte_tokenizer(), journal(run(*TRIALS))
    assert [turn["meta"]["distance"] for turn in turns] == [64] * 3 + [100] * 3
    for turn in turns:
        opening, sentence, _ = turn["prompt"].partition(" The secret code")
        distance = len(turn["context"]) - len(tokenizer.encode(opening))
        assert turn["meta"]["distance"] - 6 < distance <= turn["meta"]["distance"]
        assert (
            len(opening.split()) >= 32,
            turn["prompt"].count(sentence),
            turn["prompt"].count(turn["meta"]["code"]),
        ) == (True, 2, 1)
        assert turn["prompt"].endswith(" is")


def test_the_seed_draws_the_facts_and_a_run_verifies(run, tmp_path, capsys):
    saved = run(*TRIALS, "seed=0,1", "cache=full,sink", "cache.budget=32")
    codes = saved.turns.groupby(["seed", "cache"])["meta.code"].agg(tuple)
    assert codes[0, "full"] == codes[0, "sink"] != codes[1, "sink"]
    assert (len(saved.comparison), "cannot change" in capsys.readouterr().err) == (2, False)
    assert harness.verify(saved.path, [f"out={tmp_path / 'again'}"]).verdict == "identical"


@pytest.mark.parametrize(
    ("response", "mark"), [(" 4817.", True), ("4817", True), (" 48170", False), (" 481", False), (" a 4817", False)]
)
def test_an_answer_is_right_if_it_begins_with_the_whole_code(response, mark):
    assert Recall().mark(SimpleNamespace(response=response, meta={"code": "4817"})) is mark


def test_trials_that_overflow_are_not_marked(run, tmp_path):
    short = save(tmp_path / "m", tiny_model(max_position_embeddings=256))
    results = run(f"model.name={short}", *TRIALS, "task.distances=[64,400]", "cache=full,sink", "cache.budget=32")
    assert results.recall[["cache", "distance", "trials"]].to_numpy().tolist() == [
        ["full", 64, 3],
        ["sink", 64, 3],
        ["sink", 400, 3],
    ]
    assert results.comparison["paired_turns"].item() == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task=recall", "task.distances=5"], "alone take"),
        (["task=recall", "task.distances=[64,64]"], "twice"),
        (["task=recall", "prompts.limit=2"], "writes its own text"),
        (["task=recall", "sampling.temperature=1"], "greedily"),
        (["task.trials=2"], "belongs to task=recall"),
    ],
)
def test_what_cannot_apply_is_refused(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)


@pytest.mark.pretrained
def test_sinks_do_not_lengthen_a_model_s_memory(run):
    results = run(
        f"model.name={SMOLLM2}",
        "task=recall",
        "task.distances=[32,96]",
        "task.trials=3",
        "cache=full,sink",
        "cache.budget=64",
    )
    assert results.recall["accuracy"].tolist() == [1, 1, 1, 0]
    assert (results.summary["accuracy"].tolist(), results.comparison["accuracy_delta"].item()) == ([1, 0.5], -0.5)
