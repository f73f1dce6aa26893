import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness import InputError
from harness.commands import listing
from harness.store import saved_run
from tests.internals import headline

FORMATS = Path(__file__).parents[1] / "formats"
SUMS = ("prompts.path=examples/sums.csv", "prompts.limit=3", "sampling.max_new_tokens=3")


def edit_manifest(run, **changes):
    file = run / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_sweeps_are_listed_with_what_they_swept_and_how_far_they_came(run, cli, stop_after, tmp_path):
    whole = run("cache=full,sink", "cache.budget=16,32", *SUMS)
    with stop_after(8):
        run("sampling.temperature=0.2,0.4,0.7,1", "sampling.top_p=0.9,1", "runner.batch_size=1", *SUMS)
    (tmp_path / "runs").mkdir()  # a common name for a folder of sweeps
    stopped = shutil.move(tmp_path / "out1", tmp_path / "runs" / "my sweep")
    edit_manifest(harness.load(stopped).runs[0].path, started="2020-02-03T04:05:06+00:00")
    edit_manifest(harness.load(stopped).runs[-1].path, status="failed")

    older, newer = harness.list_runs(tmp_path).to_dict("records")
    assert (newer["path"], newer["status"]) == (str(whole.path), "3 of 3 runs finished")
    assert (newer["swept"], newer["finding"]) == ("cache=full,sink cache.budget=16,32", headline(whole))
    assert (older["when"], older["status"]) == (pd.Timestamp("2020-02-03 04:05:06Z"), "2 of 8 runs finished, 1 failed")
    assert older["swept"] == "sampling.temperature=0.2,0.4,0.7,1.0 sampling.top_p=0.9,1.0"
    assert older["finding"].startswith("From the finished runs alone (sampling.temperature=0.2): ")

    status, printed, _ = cli("list", tmp_path)
    assert (status, "2 of 8 runs finished" in printed, f"harness resume '{stopped}'" in printed) == (0, True, True)
    assert max(len(line) for line in printed.splitlines() if str(tmp_path) not in line) <= 80


def test_a_saved_finding_spares_the_journals_until_the_runs_change(run, tmp_path, monkeypatch):
    results = run("sampling.temperature=0,1", *SUMS)
    copy = shutil.copytree(results.path, tmp_path / "copy")
    with monkeypatch.context() as patch:
        patch.delattr(saved_run, "read_journal")
        assert list(harness.list_runs(tmp_path)["finding"]) == [headline(results)] * 2

    journal = copy / "runs" / results.runs[1].run_id / "journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    (sweep,) = harness.list_runs(copy).to_dict("records")
    assert sweep["status"] == "1 of 2 runs finished"
    assert sweep["finding"].startswith("From the finished runs alone (sampling.temperature=0.0): ")


def test_only_the_newest_of_many_unsaved_findings_are_computed(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_COMPUTED", 1)
    for year in (2021, 2020):
        out = shutil.copytree(FORMATS / "1" / "results", tmp_path / str(year))
        edit_manifest(min(out.glob("runs/*")), started=f"{year}-01-01T00:00:00+00:00")
    before = sorted(tmp_path.rglob("*"))
    assert list(harness.list_runs(tmp_path)["finding"].notna()) == [False, True]
    assert "No finding is saved for 1 of them" in cli("list", tmp_path)[1]
    monkeypatch.setattr(listing, "_MOST_JOURNAL_BYTES", 10)
    assert harness.list_runs(tmp_path)["finding"].isna().all()
    assert harness.list_runs(tmp_path / "2020")["finding"].notna().all()
    assert sorted(tmp_path.rglob("*")) == before


DAMAGES = {
    "cut manifest": lambda run: (run / "manifest.json").write_text('{"format'),
    "no manifest": lambda run: (run / "manifest.json").unlink(),
    "newer format": lambda run: edit_manifest(run, format_version=99),
    "no settings": lambda run: edit_manifest(run, settings={"cache._target_": "x"}),
    "bad date": lambda run: edit_manifest(run, started="last week"),
    "bad journal": lambda run: (run / "journal.jsonl").write_text("nonsense\n"),
    "no journal": lambda run: (run / "journal.jsonl").unlink(),
}


def test_a_damaged_folder_is_named_and_spares_the_others(cli, tmp_path):
    for name in ("sound", *DAMAGES):
        shutil.copytree(FORMATS / "2" / "results", tmp_path / name)
    for name, damage in DAMAGES.items():
        damage(min((tmp_path / name).glob("runs/*")))
    (tmp_path / "sound" / ".finding.json").write_text("[")
    (tmp_path / "circle").symlink_to(tmp_path)
    (tmp_path / "knot").symlink_to(tmp_path / "knot")

    sweeps = {Path(sweep["path"]).name: sweep for sweep in harness.list_runs(tmp_path).to_dict("records")}
    assert sweeps.keys() == {"sound", *DAMAGES}
    assert pd.notna(sweeps["sound"]["finding"])
    for name in DAMAGES:
        assert sweeps[name]["status"] == "damaged"
        assert str(tmp_path / name) in sweeps[name]["problem"]
    status, printed, _ = cli("list", tmp_path)
    assert (status, printed.count("Damaged: ")) == (0, len(DAMAGES))


def test_list_and_diff_load_no_torch(tmp_path):
    out = shutil.copytree(FORMATS / "1" / "results", tmp_path / "outputs" / "old")
    a, b, *_ = map(str, out.glob("runs/*"))
    program = (
        "import sys, harness; from harness.cli import main;"
        f"assert main(['list']) == main(['diff', {a!r}, {b!r}]) == 0;"
        "assert len(harness.list_runs()) == 1; assert not {'torch', 'transformers', 'mlflow'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert printed.stdout.startswith("outputs/old\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list absent", "There is no folder absent."),
        ("list . .", "list takes one folder"),
        ("list cache=sink", "list takes only folders, and no cache=sink."),
        ("list --model.name x", "no --model.name"),
        ("list --metric kl", "--metric goes with"),
        ("diff .", "diff needs the folders of two saved runs"),
        ("diff . .", "holds no results"),
    ],
)
def test_bad_arguments_are_refused(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    status, _, told = cli(*words.split())
    assert (status, message in told) == (2, True), told


def test_a_folder_without_sweeps_lists_none(cli, tmp_path):
    assert harness.list_runs(tmp_path).empty
    assert cli("list", tmp_path)[:2] == (0, f"There are no sweeps below {tmp_path}.\n")


@pytest.mark.parametrize("command", ["report", "compare", "export --format latex --to paper"])
def test_a_parent_folder_points_to_the_sweeps_below_it(cli, tmp_path, command):
    sweeps = [shutil.copytree(FORMATS / "2" / "results", tmp_path / name) for name in ("first", "deep/second")]
    status, _, told = cli(*command.split(), tmp_path)
    assert (status, "2 sweeps below it" in told) == (2, True)
    assert {f"  {sweep}" for sweep in sweeps} <= set(told.splitlines())
    with pytest.raises(InputError, match="2 sweeps below it"):
        harness.load(tmp_path)
