"""Classes inside a strategy, which `cache.FIELD._target_` names."""

import shutil

import pytest
import yaml

import harness
from harness import InputError
from harness.analysis.labels import run_labels, setting_labels
from harness.cache import KeyDiff, SnapKV
from tests.driving import manifest, run_folder, tokens_by_turn
from tests.internals import Arguments, compose_sweep

pytestmark = pytest.mark.usefixtures("no_table_files", "unrendered_charts")

OUTER = """import pkgutil
from typing import Any

from harness.cache import KeyDiff, PromptScored, Random, Reads, SnapKV, Wrapped


class Wrapper(PromptScored):
    inner: Wrapped = KeyDiff()

    def score(self, prompt):
        return prompt.scores_of(self.inner)


class Narrow(Wrapper):
    inner: Wrapped = SnapKV(window=4)


class Drawing(Wrapper):
    inner: Wrapped = Wrapper(inner=Random())


class Bare(Wrapper):
    inner: KeyDiff | None = KeyDiff()


class Budgeting(Wrapper):
    def layer_budget(self, prompt):
        return 4


class Builder(Wrapper):
    part: dict[str, Any]

    def reads(self):
        return Reads(queries=1, total_attention=True)

    def score(self, prompt):
        return prompt.scores_of(pkgutil.resolve_name(self.part["parts"][0]["_target_"])())
"""
WRAPPER = "cache._target_=own_keys.Wrapper"
SNAPKV = "cache.inner._target_=harness.cache.SnapKV"
QUICK = ("prompts.limit=1", "sampling.max_new_tokens=6", "cache.budget=8")
MINE = {
    "cache.inner": (WRAPPER, "cache.inner._target_=mine.Mine"),
    "cache.part.parts.0": ("cache._target_=own_keys.Builder", "cache.part.parts=[{_target_:mine.Mine}]"),
}


@pytest.fixture(autouse=True)
def outer(author):
    (author.folder / "own_keys.py").write_text(OUTER)
    author.restart()


def caches(*overrides, **arguments):
    return [cell.cache for cell in compose_sweep(Arguments(overrides, **arguments)).cells]


def saved_inner(*overrides, **arguments):
    (cell,) = compose_sweep(Arguments(overrides, **arguments)).cells
    return cell.as_tree()["cache"]["inner"]


def test_the_command_line_a_file_and_python_agree(tmp_path):
    deep = {"_target_": "own_keys.Wrapper", "inner": {"_target_": "harness.cache.SnapKV", "window": 16}}
    tree = {"cache": {"_target_": "own_keys.Wrapper", "inner": deep}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree))
    typed = caches(
        WRAPPER,
        "cache.inner._target_=own_keys.Wrapper",
        "cache.inner.inner._target_=harness.cache.SnapKV",
        "cache.inner.inner.window=16",
    )
    assert (type(typed[0].inner.inner), typed[0].inner.inner.window) == (SnapKV, 16)
    assert typed == caches(values=tree) == caches(config=tmp_path / "mine.yaml", trust_code=True)


def test_a_key_alone_goes_to_the_default_s_class_and_only_the_score_s_keys_are_saved():
    snapkv = {"_target_": "harness.cache.SnapKV", "window": 4, "pooling": 3, "pool": "max"}
    assert saved_inner("cache._target_=own_keys.Narrow", "cache.inner.pooling=3") == snapkv
    assert saved_inner(WRAPPER, values={"cache.inner": SnapKV(window=4, pooling=3)}) == snapkv
    keydiff = {"_target_": "harness.cache.KeyDiff"}
    assert saved_inner(WRAPPER, "cache.ratio=0.5") == keydiff
    assert saved_inner("cache._target_=own_keys.Narrow", "cache.inner._target_=harness.cache.KeyDiff") == keydiff


def test_the_inner_strategy_is_checked_against_the_outer_budget():
    assert caches(WRAPPER, SNAPKV, "cache.inner.window=512", "cache.budget=1024")[0].inner.window == 512
    with pytest.raises(InputError, match=r"cache\.inner: .*above cache\.budget=8"):
        caches(WRAPPER, SNAPKV, "cache.inner.window=16", "cache.budget=8")


def test_an_argument_goes_to_the_swept_classes_that_take_it():
    classes = "cache.inner._target_=harness.cache.KeyDiff,harness.cache.SnapKV,own_keys.Narrow"
    keydiff, snapkv, narrow = caches(WRAPPER, classes, "cache.inner.window=16", "cache.inner.inner.pooling=3")
    assert (type(keydiff.inner), snapkv.inner.window, narrow.inner.inner.pooling) == (KeyDiff, 16, 3)
    with pytest.raises(InputError, match=r"no key cache\.inner\.windw"):
        caches(WRAPPER, classes, "cache.inner.windw=16")


def test_a_later_target_drops_the_earlier_one_s_arguments():
    first = (WRAPPER, SNAPKV, "cache.inner.window=16")
    assert type(caches(*first, changes=[["cache.inner._target_=harness.cache.KeyDiff"]])[0].inner) is KeyDiff
    assert caches(*first, changes=[[SNAPKV]])[0].inner.window == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{WRAPPER} cache.inner.budget=4", "its budget would have no effect; set cache.budget"),
        (f"{WRAPPER} cache.inner.bits=4", "its bits would have no effect"),
        (f"{WRAPPER} cache.inner.windw=4", "no key cache.inner.windw"),
        (f"{WRAPPER} {SNAPKV} cache.inner.window=0", "cache.inner.window=0 is not valid"),
        (f"{WRAPPER} cache.inner=keydiff", "needs a _target_"),
        (f"{WRAPPER} cache.inner._target_=harness.cache.Full", "no score to wrap"),
        (f"{WRAPPER} cache.inner._target_=harness.cache.SnapKv", "Did you mean harness.cache.SnapKV"),
        (f"{WRAPPER} cache.inner._target_=mine.Gone", "mine.Gone cannot be imported"),
        (f"{WRAPPER} cache.inner._target_=examples.chunkkv.ChunkKV", "lose its choose_tokens"),
        (f"{WRAPPER} cache.inner._target_=examples.merging.Merging", "lose its rewrite_states"),
        (f"{WRAPPER} cache.inner._target_=own_keys.Budgeting", "lose its layer_budget"),
        (f"{WRAPPER} cache.inner._target_=harness.cache.PyramidKV", "lose its pyramid"),
        ("cache._target_=own_keys.Bare", "Bare.inner holds a strategy.*harness.cache.Wrapped"),
        (f"cache=full,rkv {WRAPPER}", "only cache._target_=harness.cache.Full,harness.cache.RKV,own_keys.Wrapper$"),
        ("cache=own_keys.Wrapper", f"type {WRAPPER}"),
        ("cache._target_=kvpress.KnormPress", "Use cache=kvpress cache.press._target_=kvpress.KnormPress"),
        ("cache=kvpress cache.press=kvpress.KnormPress", "type cache.press._target_=kvpress.KnormPress"),
        ("cache=sink cache.inner.window=4", "no key cache.inner.window"),
        ("cache=sink cache.budget.most=4", "must be a whole number"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        caches(*arguments.split())


def test_a_label_leaves_out_the_defaults_of_an_inner_class(run):
    results = run(*QUICK[:2], WRAPPER, f"{SNAPKV},harness.cache.KeyDiff", "cache.budget=40", "runner.compare=false")
    assert sorted(results.labels.values()) == ["inner=KeyDiff", "inner=SnapKV"]


def test_a_class_in_place_of_its_name_is_refused():
    with pytest.raises(InputError, match=r"must be the name of a class.*'harness\.cache\.KeyDiff'"):
        caches(values={"cache._target_": KeyDiff})


def test_a_target_overrides_an_experiment_s_caches_with_a_warning():
    sweep = compose_sweep(Arguments(["experiment=reasoning_cache", WRAPPER]))
    assert [cell.cache.budget for cell in sweep.cells] == [48, 64, 96]
    assert any("takes the place of cache=full,sink,keydiff,rkv" in note for note in sweep.notes)


def test_a_seed_follows_the_run_s_at_any_depth_unless_it_is_set():
    drawing = ("cache._target_=own_keys.Drawing", "seed=5")
    assert caches(*drawing)[0].inner.inner.seed == 5
    assert caches(*drawing, "cache.inner._target_=own_keys.Wrapper")[0].inner.inner.seed == 5
    assert caches(*drawing, "cache.inner.inner.seed=2")[0].inner.inner.seed == 2
    assert caches("cache._target_=harness.cache.Random", "seed=5")[0].seed == 5
    assert caches(WRAPPER, "cache.inner._target_=harness.cache.KVzip")[0].inner.allocation == "global"


def test_the_seeds_of_a_wrapped_strategy_are_runs_of_one_setting(run):
    results = run(*QUICK, WRAPPER, "cache.inner._target_=harness.cache.Random", "seed=0,1", "runner.compare=false")
    first, second = ([turn.tokens.nll for turn in one.turns] for one in results.runs)
    assert first != second
    assert list(results.labels.values()) == ["seed=0", "seed=1"]
    assert len(set(setting_labels(results.runs).values())) == 1


def test_a_sweep_labels_each_inner_class_and_gives_it_its_own_tokens(run):
    classes = "cache.inner._target_=harness.cache.KeyDiff,mine.Mine"
    results = run(*QUICK, "cache._target_=harness.cache.KeyDiff,own_keys.Wrapper", classes, "runner.compare=false")
    assert run_labels([one.manifest for one in results.runs]) == [
        "keydiff",
        "wrapper inner=KeyDiff",
        "wrapper inner=Mine",
    ]
    assert list(results.summary["cache.inner._target_"][1:]) == ["harness.cache.KeyDiff", "mine.Mine"]
    alone, wrapped, mine = ([turn.tokens.nll for turn in one.turns] for one in results.runs)
    assert alone == wrapped != mine


@pytest.mark.parametrize("key", MINE)
@pytest.mark.usefixtures("with_table_files")
def test_an_inner_class_runs_from_the_folder_alone_and_only_on_trust(author, run, cli, tmp_path, key):
    saved = run(*QUICK, *MINE[key])
    author.edit("helper.py", "1", "-1")
    assert run(*QUICK, *MINE[key]).runs[0].run_id != saved.runs[0].run_id
    moved = shutil.move(saved.path, tmp_path / "colleague")
    shutil.copy(author.folder / "own_keys.py", tmp_path)
    author.leave()
    assert (cli("report", moved)[0], author.imported()) == (0, [])

    checked = harness.verify(moved, [f"out={tmp_path / 'again'}"], trust_code=True)
    assert (checked.verdict, checked.runs[0].run_id) == ("identical", saved.runs[0].run_id)
    assert "mine.py" in manifest(checked.results)["code"][key]["files"]
    assert "_saved_" not in (run_folder(checked.results) / "config.yaml").read_text()

    author.restart()
    author.folder.mkdir()
    shutil.copy(tmp_path / "own_keys.py", author.folder)
    author.restart()
    status, _, printed = cli("rerun", moved, MINE[key][0], f"out={tmp_path / 'untrusted'}")
    assert (status, author.imported()) == (2, ["own_keys"])
    assert f"sets {key}._target_=mine.Mine" in printed


@pytest.mark.usefixtures("with_table_files")
def test_compare_runs_the_saved_copy_of_an_inner_class(author, run, cli):
    swept = ("cache._target_=harness.cache.Full,own_keys.Wrapper", MINE["cache.inner"][1])
    expected = run(*QUICK, *swept, "runner.compare=true").comparison["kl"]
    saved = run(*QUICK, *swept, "runner.compare=false")
    author.leave()
    assert cli("compare", saved.path)[0] == 2
    assert cli("compare", saved.path, "--trust-code")[0] == 0
    assert list(harness.load(saved.path).comparison["kl"]) == pytest.approx(list(expected), abs=1e-5)


def test_workers_run_an_inner_class(run):
    arguments = (*QUICK, *MINE["cache.inner"])
    assert tokens_by_turn(run(*arguments, "hydra/launcher=joblib", "hydra.launcher.n_jobs=1")) == tokens_by_turn(
        run(*arguments)
    )
