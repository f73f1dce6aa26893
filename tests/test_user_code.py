"""Users' own strategies and metrics: their defaults hold, and their crashes say where they happened."""

import sys

import pytest

import harness
from harness.engine.models import weights
from harness.runner.planner import Planner
from tests.config.test_sweep import only

QUICK = ("prompts.limit=1", "sampling.max_new_tokens=3")
MINE = """from harness.cache import H2O, Scored


class Wide(Scored):
    budget: int = 40
    sinks: int = 16
    window: int = 8
    pooling: int

    def score(self, held):
        return held.positions.float()


class Broken(Scored):
    def score(self, held):
        return held.positions.view(7, 11, 13)


def broken(answer):
    return answer.meta["absent"]


class Seeded(Wide):
    seed: int


from harness.cache.strategies.base import Schedule


class Late(H2O):
    schedule: Schedule = "after_prompt"
    cls: bool = True
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "my_code.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "my_code.py"
    sys.modules.pop("my_code", None)


def test_a_strategy_keeps_its_own_defaults_for_keys_that_built_in_ones_have(mine):
    cache = only("cache._target_=my_code.Wide").cache
    assert (cache.budget, cache.sinks, cache.window, cache.pooling) == (40, 16, 8, 7)
    assert only("cache._target_=my_code.Wide", "cache.sinks=4").cache.sinks == 4
    with pytest.raises(harness.InputError, match=r"cache\.seed needs a value"):
        only("cache._target_=my_code.Seeded")


@pytest.mark.parametrize(
    ("picked", "tokens"), [("cache._target_=my_code.Wide", 16), ("cache=sink", 4), ("cache=full", 4)]
)
def test_interpolation_finds_the_default_of_the_strategy_that_runs(mine, picked, tokens):
    assert only(picked, "sampling.max_new_tokens=${cache.sinks}").sampling.max_new_tokens == tokens


def test_a_crash_in_a_strategy_names_its_file_and_line(mine, cli):
    status, _, printed = cli(*QUICK, "cache._target_=my_code.Broken", "cache.budget=8")
    assert (status, f"{mine}, line 16, in score" in printed) == (1, True)


def test_a_crash_in_a_metric_names_its_file_and_line(mine, cli):
    status, _, printed = cli(*QUICK, "metrics=my_code.broken")
    assert (status, "KeyError" in printed, f"{mine}, line 20, in broken" in printed) == (1, True, True)


def test_a_crash_on_import_names_its_file_and_line(mine, cli):
    mine.write_text("\n\n1 / 0\n")
    status, _, printed = cli(*QUICK, "metrics=my_code.broken")
    assert (status, f"{mine}, line 3" in printed) == (2, True)


def test_our_own_bug_in_loading_is_not_blamed_on_the_input(tiny_folder, monkeypatch):
    monkeypatch.setattr(weights, "weight_limits", None)
    with pytest.raises(TypeError, match="not callable"):
        harness.ChatModel({"model.name": tiny_folder, "model.device": "cpu"})


def test_a_sweep_is_planned_once_though_it_compares_and_verifies(run, tmp_path, monkeypatch):
    plans, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *arguments: plans.append(1) or plan(*arguments))
    results = run(*QUICK, "cache=full,sink", "cache.budget=8", "runner.compare=true")
    assert (results.comparison["kl"].item() > 0, len(plans)) == (True, 1)
    assert (harness.verify(results.path, [f"out={tmp_path / 'again'}"]).verdict, len(plans)) == ("identical", 2)


def test_a_strategy_may_restate_our_schedule_and_give_its_own_key_any_name(mine, run):
    late = run(*QUICK, "cache._target_=my_code.Late", "cache.budget=8")
    ours = run(*QUICK, "cache=h2o", "cache.schedule=after_prompt", "cache.budget=8")
    assert late.turns["cache_tokens"].tolist() == ours.turns["cache_tokens"].tolist() != [8] * len(ours.turns)
    assert harness.load(late.path).runs[0].spec.cache.cls is True
