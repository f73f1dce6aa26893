"""`zip`: swept keys that advance together."""

import pytest

import harness
from harness import InputError
from harness.analysis.labels import run_labels
from tests.config.test_sweep import cells
from tests.driving import manifest, run_folder
from tests.internals import Catalogue

SINKS = ("cache=sink", "cache.budget=16,32,64", "cache.sinks=range(1,4)")
ZIP = "zip=[cache.budget,cache.sinks]"
PAIRS = [(16, 1), (32, 2), (64, 3)]
FILE = """
zip: [cache.budget, cache.sinks]
hydra:
  sweeper:
    params:
      cache: sink
      cache.budget: 16,32,64
      cache.sinks: 1,2,3
"""


def pairs(*overrides, **arguments):
    return [(cell.cache.budget, cell.cache.sinks) for cell in cells(*overrides, **arguments)]


@pytest.fixture
def catalogue(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_{FILE}")
    return Catalogue(config_dir=str(tmp_path))


def test_every_source_can_zip(catalogue, tmp_path):
    (tmp_path / "mine.yaml").write_text(FILE)
    assert pairs(*SINKS, ZIP) == PAIRS
    assert pairs(*SINKS, values={"zip": ("window_length", "cache.sinks")}) == PAIRS
    assert pairs(config=tmp_path / "mine.yaml") == PAIRS
    assert pairs("experiment=mine", catalogue=catalogue) == PAIRS


def test_other_keys_are_still_crossed():
    found = [(cell.seed, cell.cache.budget, cell.cache.sinks) for cell in cells("seed=0,1", *SINKS, ZIP)]
    assert found == [(seed, *pair) for seed in (0, 1) for pair in PAIRS]


def test_groups_and_experiments_zip():
    found = cells("cache=sink,window", "cache.budget=16,32", "sampling=greedy,nucleus", "zip=[cache.budget,cache]")
    assert [(cell.cache.name, cell.cache.budget) for cell in found] == [("sink", 16)] * 2 + [("window", 32)] * 2
    found = cells("experiment=recall,long_text", "cache=sink", "cache.budget=16,32", "zip=[experiment,cache.budget]")
    assert [(cell.task.kind, cell.cache.budget) for cell in found] == [("recall", 16), ("score", 32)]


def test_the_limit_counts_the_zipped_cells():
    assert len(cells("seed=range(101)", "sampling.top_k=range(101)", "zip=[seed,sampling.top_k]")) == 101


def test_what_is_typed_overrides_an_experiment_s_zip(catalogue):
    def typed(*overrides):
        return pairs("experiment=mine", *overrides, catalogue=catalogue)

    assert typed("cache.sinks=2") == [(16, 2), (32, 2), (64, 2)]
    assert typed("cache.sinks=2", "cache.budget=8") == [(8, 2)]
    assert typed("cache.sinks=0,1", "cache.budget=8,9") == [(8, 0), (9, 1)]
    assert len(typed("zip=[]")) == 9
    with pytest.raises(InputError, match=r"cache\.budget has 2 values and cache\.sinks has 3"):
        typed("cache.budget=8,9")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"cache.sinks=1,2 {ZIP}", "cache.budget has 3 values and cache.sinks has 2"),
        (f"cache.sinks=1 {ZIP}", "cache.sinks, which is not swept"),
        ("zip=[cache.budget,seed]", "seed, which is not swept"),
        ("zip=[cache.budgt,cache.sinks]", "Did you mean cache.budget"),
        ("zip=[cache.budget,cache.sinks,cache.budget]", "cache.budget twice"),
        ("zip=[cache.budget]", "two or more"),
        ("zip=cache.budget,cache.sinks", "one list"),
        ("zip=[[cache.budget],[cache.sinks]]", "one list"),
        (f"{ZIP} hydra/sweeper=optuna objective=mean_nll", "A search picks each key's value by itself"),
    ],
)
def test_a_zip_that_cannot_apply_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        cells(*SINKS, *arguments.split())


@pytest.mark.usefixtures("no_table_files", "unrendered_charts")
def test_zipped_runs_are_those_of_the_crossed_sweep(run, tmp_path):
    def ids(results):
        return [saved.run_id for saved in results.runs]

    sweep = ("prompts.message=Hi", "sampling.max_new_tokens=2", "cache.budget=16,32", "cache.sinks=1,2")
    zipped = run(*sweep, "cache=full,sink", ZIP)
    full, first, _, _, last = ids(run(*sweep, "cache=full,sink"))
    assert ids(zipped) == [full, first, last]
    assert ZIP in manifest(zipped)["command_words"]
    assert "zip" not in (run_folder(zipped) / "config.yaml").read_text()
    changes = ["cache.budget=32,16", "cache.sinks=2,1", ZIP, f"out={tmp_path / 'again'}"]
    assert ids(harness.rerun(zipped.path, changes)) == [full, last, first]


@pytest.mark.usefixtures("no_table_files", "unrendered_charts")
def test_a_label_names_what_changes_along_with_the_cache(run):
    sweep = ("cache=full,sink,window", "cache.budget=8,16,32", "zip=[cache,cache.budget]")
    results = run("prompts.message=Hi", "sampling.max_new_tokens=1", *sweep)
    assert run_labels([saved.manifest for saved in results.runs]) == ["full", "sink budget=16", "window budget=32"]


@pytest.mark.parametrize("more", [{}, {"zip": ["cache.budget", "cache.sinks"]}, {"cache": ["full", "sink"]}])
def test_a_list_in_a_mapping_is_told_how_to_sweep(more):
    with pytest.raises(InputError, match=r"a sweep takes a list of arguments: harness.run\(\['cache.*=\w+,\w+'\]\)"):
        cells(values={"cache": "sink", "cache.budget": [32, 64], "cache.sinks": [2, 4]} | more)
