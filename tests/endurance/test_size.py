"""Large sweeps. `make bench BENCH='--only growth'` times them; here the work is counted."""

import pytest

from harness import InputError
from harness.analysis import baselines as pairing
from harness.config import compose as sweep
from harness.config.compose import compose_rerun
from harness.settings.spec import RunSpec
from harness.store.saved_run import SavedRun
from tests.internals import Arguments, compose_sweep


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=range(1000000000000)", r"seed=range\(1000000000000\) has 1,000,000,000,000 cells"),
        ("seed=shuffle(range(1000000000000))", "the limit is 10,000"),
        ("sampling.temperature=range(0,1,1e-12)", "the limit is 10,000"),
        ("sampling.temperature=range(0,1,0.0)", "never reaches its end"),
        ("sampling.temperature=range(0,inf,1)", "never reaches its end"),
        ("seed=range(1000) sampling.top_k=range(1000) cache=full,sink", "This sweep has 2,000,000 cells"),
        ("experiment=sink_vs_full,sampling_sweep seed=range(1000)", "This sweep has 11,000 cells"),
    ],
)
def test_too_many_cells_are_refused_before_one_is_made(overrides, message, monkeypatch):
    monkeypatch.delattr(sweep, "cell_trees")
    with pytest.raises(InputError, match=message):
        compose_sweep(Arguments(overrides.split()))


def test_a_rerun_s_cells_count_too(tmp_path):
    with pytest.raises(InputError, match="has 10,002 cells"):
        compose_rerun([tmp_path / "unread.yaml"] * 2, Arguments(["seed=range(5001)"]))


def test_a_search_may_span_more_values_than_a_sweep():
    search = ["hydra/sweeper=optuna", "objective=mean_nll", "seed=range(0,1000000000,10)"]
    assert [cell.seed for cell in compose_sweep(Arguments(search)).cells] == [0, 999_999_990]


@pytest.mark.parametrize("baseline", [None, {"cache": "full"}])
def test_pairing_tries_each_run_against_few_baselines(run, monkeypatch, baseline):
    saved = run("cache=full,sink", "sampling=nucleus", "prompts.message=Hi", "sampling.max_new_tokens=1").runs
    runs = [
        SavedRun(
            one.path, one.manifest.model_copy(update={"spec": RunSpec.from_keys(one.spec.by_key | {"seed": seed})})
        )
        for seed in range(250)
        for one in saved
    ]
    tried, differing_keys = [], pairing.differing_keys
    monkeypatch.setattr(pairing, "differing_keys", lambda *sides: tried.append(sides) or differing_keys(*sides))
    pairs = pairing.find_pairs(runs, baseline)
    assert [(pair.run.spec.by_key["seed"], pair.baseline.spec.by_key["seed"]) for pair in pairs] == [
        (n, n) for n in range(250)
    ]
    assert len(tried) < 5 * len(runs)
