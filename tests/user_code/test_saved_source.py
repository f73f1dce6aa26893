"""Pitfall: a plug-in is edited or lost, and its saved runs do not know."""

import importlib
import json
import os
import shutil
import sys
import time
import types
from pathlib import Path

import pytest

import harness
from harness import InputError
from tests.driving import manifest, run_folder, tokens_by_turn
from tests.user_code.conftest import FILES

pytestmark = pytest.mark.usefixtures("no_table_files", "unrendered_charts")

QUICK = ("prompts.limit=1", "sampling.max_new_tokens=6")  # a prompt of two turns
STRATEGY = (*QUICK, "cache._target_=mine.Mine", "cache.budget=8")
PROCESSOR = (*QUICK, "sampling.processors.own=mine.Favour")
BOTH = (*STRATEGY, PROCESSOR[-1])
WORKERS = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
HERE = Path(__file__).parent


def responses(results):
    return [list(ids) for ids in results.turns["response_ids"]]


def losses(results):
    return pytest.approx(list(results.tokens["nll"]), abs=1e-4, nan_ok=True)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("overrides", "key"), [(STRATEGY, "cache"), (PROCESSOR, "sampling.processors.own")])
@pytest.mark.usefixtures("with_table_files")
def test_a_colleague_verifies_a_moved_folder_without_the_module(author, run, tmp_path, overrides, key):
    saved = run(*overrides)
    run_id = saved.runs[0].run_id
    moved = shutil.move(saved.path, tmp_path / "colleague")
    author.leave()
    checked = harness.verify(moved, [f"out={tmp_path / 'again'}"], trust_code=True)
    assert (checked.verdict, checked.runs[0].run_id, list(checked.runs[0].changes)) == ("identical", run_id, [])
    for folder in (Path(moved), checked.results.path):
        assert files_in(folder / "runs" / run_id / "code" / key) == FILES
        assert "_saved_" not in (folder / "runs" / run_id / "config.yaml").read_text()
    assert manifest(checked.results)["code"][key]["files"].keys() == FILES.keys()
    assert "mine" not in sys.modules


@pytest.mark.usefixtures("with_table_files")
def test_no_command_imports_a_copy_without_trust(author, run, cli, tmp_path):
    saved = run(*BOTH)
    author.leave()
    config = run_folder(saved) / "config.yaml"
    again = f"out={tmp_path / 'again'}"
    for command in (
        ("rerun", saved.path, again),
        ("rerun", saved.path, again, "--dry-run"),
        ("rerun", saved.path, again, "--verify"),
        ("rerun", saved.path, again, "cache=full"),
        ("rerun", saved.path, again, "sampling.processors=[]"),
        ("resume", saved.path),
        ("--config", config),
        ("chat", "--config", config),
    ):
        status, _, printed = cli(*command)
        assert (status, "--trust-code" in printed, author.imported()) == (2, True, []), command
        assert str(run_folder(saved) / "code") in printed
    status, _, printed = cli("rerun", saved.path, again, "cache._target_=mine.Mine", "sampling.processors=[]")
    assert (status, "cannot be imported" in printed, author.imported()) == (2, True, [])
    assert (cli("report", saved.path)[0], author.imported()) == (0, [])


@pytest.mark.parametrize(
    ("overrides", "typed", "edit"),
    [
        (STRATEGY, "cache._target_=mine.Mine", ("mine.py", "helper.SIGN *", "-helper.SIGN *")),
        (STRATEGY, "cache._target_=mine.Mine", ("helper.py", "1", "-1")),
        (PROCESSOR, "sampling.processors.own._target_=mine.Favour", ("pack/number.py", "40", "41")),
    ],
)
@pytest.mark.usefixtures("with_table_files")
def test_an_edit_changes_the_id_and_only_a_typed_target_runs_it(author, run, tmp_path, capsys, overrides, typed, edit):
    saved = run(*overrides)
    author.edit(*edit)
    edited = run(*overrides)
    assert edited.runs[0].run_id != saved.runs[0].run_id
    assert list(edited.tokens["nll"]) != losses(saved)
    with pytest.raises(InputError, match=r"(?s)code of mine\.\w+ has changed since.*resume"):
        run(*overrides, f"out={saved.path}")

    capsys.readouterr()
    assert harness.verify(saved.path, [f"out={tmp_path / 'copy'}"], trust_code=True).verdict == "identical"
    assert "runs from its saved copy" in capsys.readouterr().err
    config = run_folder(saved) / "config.yaml"
    assert list(harness.run([f"out={tmp_path / 'c'}"], config=config, trust_code=True).tokens["nll"]) == losses(saved)

    live = harness.verify(saved.path, [typed, f"out={tmp_path / 'live'}"], trust_code=True)
    assert (live.verdict, live.runs[0].run_id) == ("different", edited.runs[0].run_id)
    assert list(live.runs[0].changes) == [f"the code of {typed.partition('=')[2]} has changed, in {edit[0]}"]


def test_a_file_that_the_plugin_does_not_import_leaves_its_id(author, run):
    before = run(*STRATEGY).runs[0].run_id
    author.edit("unused.py", "", "X = 1\n")
    assert run(*STRATEGY).runs[0].run_id == before


def test_resume_finishes_with_the_saved_code(author, run, tmp_path, stop_after):
    overrides = (*BOTH, "runner.batch_size=1")
    expected = run(*overrides)
    with stop_after(1):
        run(*overrides, f"out={tmp_path / 'stopped'}")
    author.edit("pack/number.py", "40", "41")
    author.edit("helper.py", "1", "-1")
    resumed = harness.resume(tmp_path / "stopped", trust_code=True)
    assert (tokens_by_turn(resumed).keys(), responses(resumed)) == (tokens_by_turn(expected).keys(), [[40] * 6] * 2)
    assert list(resumed.tokens["nll"]) == losses(expected)


def test_one_plugin_can_be_live_while_the_other_is_a_copy(author, run, tmp_path):
    saved = run(*BOTH)
    author.edit("pack/number.py", "40", "41")
    again = harness.rerun(saved.path, ["cache._target_=mine.Mine", f"out={tmp_path / 'a'}"], trust_code=True)
    assert responses(again) == [[40] * 6] * 2
    code = run_folder(again) / "code"
    assert "41" in (code / "cache/pack/number.py").read_text()
    assert "40" in (code / "sampling.processors.own/pack/number.py").read_text()


@pytest.mark.usefixtures("with_table_files")
def test_workers_run_the_code_of_their_caller(author, run, tmp_path):
    """joblib keeps its processes from one launch to the next, with all that they have imported."""
    sweep = (*STRATEGY, "cache.budget=8,12", PROCESSOR[-1])
    saved = run(*sweep, *WORKERS)
    author.edit("pack/number.py", "40", "41")
    assert responses(run(*sweep, *WORKERS)) == [[41] * 6] * 4
    author.leave()
    checked = harness.verify(saved.path, [*WORKERS, f"out={tmp_path / 'again'}"], trust_code=True)
    assert (checked.verdict, responses(checked.results)) == ("identical", [[40] * 6] * 4)
    assert manifest(checked.results)["attempts"][0]["workers_on_machine"] == 2


def test_a_copy_that_was_changed_or_lost_is_refused(author, run):
    saved = run(*STRATEGY)
    author.leave()
    file = run_folder(saved) / "code/cache/helper.py"
    file.write_text("SIGN = -1\n")
    with pytest.raises(InputError, match=r"helper\.py has been changed.*cache\._target_="):
        harness.resume(saved.path, trust_code=True)
    file.unlink()
    with pytest.raises(InputError, match=r"helper\.py is missing"):
        harness.resume(saved.path, trust_code=True)
    file.write_bytes(b"SIGN = 1\r\n")  # as git may check it out on Windows
    assert list(harness.resume(saved.path, trust_code=True).summary["status"]) == ["done"]


def test_a_manifest_cannot_name_a_file_outside_its_folder(author, run):
    saved = run(*STRATEGY)
    stored = manifest(saved)
    stored["code"]["cache"]["files"]["../../other.py"] = "0" * 64
    (run_folder(saved) / "manifest.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="damaged: its code is not valid"):
        harness.resume(saved.path, trust_code=True)


def test_the_saved_text_is_the_one_that_ran_until_a_reload(author, run, capsys):
    first = run(*STRATEGY)
    (author.folder / "helper.py").write_text("SIGN = -1\n")
    stale = run(*STRATEGY)
    assert "helper.py was edited after it was imported" in capsys.readouterr().err
    assert (stale.runs[0].run_id, files_in(run_folder(stale) / "code/cache")) == (first.runs[0].run_id, FILES)
    importlib.reload(sys.modules["helper"])
    reloaded = run(*STRATEGY)
    assert reloaded.runs[0].run_id != first.runs[0].run_id
    assert list(reloaded.tokens["nll"]) != losses(first)


def test_a_module_that_was_edited_between_its_import_and_its_first_run_is_refused(author, run, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    bytecode = importlib.import_module("helper").__cached__
    os.utime(bytecode, (time.time() - 0.1,) * 2)  # a file system's clock is coarse
    (author.folder / "helper.py").write_text("SIGN = -1\n")
    with pytest.raises(InputError, match=r"importlib\.reload\(helper\)"):
        run(*STRATEGY)


def test_a_notebook_s_class_is_hashed_without_a_copy(author, run, monkeypatch):
    def run_cell(source):
        notebook = types.ModuleType("notebook_cells")
        monkeypatch.setitem(sys.modules, notebook.__name__, notebook)
        exec(source, vars(notebook))
        return run(*STRATEGY, "cache._target_=notebook_cells.Mine")

    first = run_cell(FILES["mine.py"])
    assert not (run_folder(first) / "code").exists()
    assert run_cell("\n\n" + FILES["mine.py"]).runs[0].run_id == first.runs[0].run_id
    assert run_cell(FILES["mine.py"].replace("dim=-1", "p=1, dim=-1")).runs[0].run_id != first.runs[0].run_id


NOTEBOOK = """from harness.cache import Scored

SIGN, UNUSED, CALLS, LOG = 1, 1, 0, []


class Norm:
    def of(self, keys):
        return keys.norm(p=2, dim=-1)


def signed(keys):
    return sum(SIGN * part for part in [Norm().of(keys)])


class Mine(Scored):
    def score(self, held):
        global CALLS
        CALLS += 1
        LOG.append(held.layer)
        return signed(held.keys)
"""


def test_a_notebook_s_constants_and_helpers_make_another_run_and_its_state_does_not(run, monkeypatch):
    notebook = types.ModuleType("notebook_cells")
    monkeypatch.setitem(sys.modules, notebook.__name__, notebook)

    def id_after(cell):
        exec(cell, vars(notebook))
        return run(*STRATEGY, "cache._target_=notebook_cells.Mine").runs[0].run_id

    first = id_after(NOTEBOOK)
    assert notebook.CALLS == len(notebook.LOG) > 0
    assert id_after("UNUSED = 2") == first
    edits = ["SIGN = -1", NOTEBOOK.replace("p=2", "p=1"), NOTEBOOK.replace("SIGN * part", "part / SIGN")]
    assert len({first, *map(id_after, edits)}) == 4


def test_built_in_strategies_and_a_library_s_processors_save_no_code(run):
    saved = run(*QUICK, "cache=h2o", "sampling.processors=[{_target_: transformers.TopKLogitsWarper, top_k: 3}]")
    assert (manifest(saved)["code"], (run_folder(saved) / "code").exists()) == ({}, False)


@pytest.mark.usefixtures("with_table_files")
def test_a_folder_that_the_release_wrote_with_a_plugin_resumes_and_verifies(author, tmp_path):
    """Its class has a `ratio` and a `schedule` of its own."""
    shutil.copy(HERE / "released/own_keys.py", author.folder)
    out = shutil.copytree(HERE / "released/results", tmp_path / "out")
    ids = list(harness.load(out).summary["run_id"])
    moved = [f"model.name={HERE.parent / 'formats/1/model'}"]
    checked = harness.verify(out, [*moved, f"out={tmp_path / 'a'}"], trust_code=True)
    assert checked.verdict != "different"
    assert list(checked.results.summary["cache.ratio"]) == [0.5, 2.5]
    assert not [change for check in checked.runs for change in check.changes if "cache" in change or "code" in change]

    journal = out / "runs" / ids[0] / "journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    resumed = harness.resume(out, moved, trust_code=True)
    assert (list(resumed.summary["run_id"]), responses(resumed)) == (ids, responses(checked.results))

    author.edit("own_keys.py", "* self.ratio", "* -self.ratio")
    with pytest.raises(InputError, match=r"code of own_keys\.OwnKeys has changed since"):
        harness.resume(out, moved, trust_code=True)
    edited = harness.verify(out, [*moved, f"out={tmp_path / 'b'}"], trust_code=True)
    assert "the code of own_keys.OwnKeys has changed" in edited.runs[0].changes
