import hashlib
import json
import re
import shutil
import sys

import pandas as pd
import pytest

import harness

SUMS = ("prompts.path=examples/sums.csv", "prompts.limit=3", "sampling.max_new_tokens=6")


def row(printed, name):
    return re.split(r"\s{2,}", re.search(rf"^  {re.escape(name)} .*", printed, re.MULTILINE)[0].strip())[1:]


def test_two_runs_differ_in_their_settings_figures_and_answers(run, cli):
    results = run("cache=sink", "cache.budget=8,400", "runner.batch_size=1", *SUMS)
    a, b = (one.path for one in results.runs)
    found = harness.diff(a, b / "config.yaml")
    assert (found.settings, found.versions, found.code) == ({"cache.budget": (8, 400)}, {}, {})
    summary = pd.read_csv(results.path / "summary.csv")
    assert found.results["mean_nll"] == pytest.approx(tuple(summary["mean_nll"]))
    assert found.times["latency_s_p50"] == pytest.approx(tuple(summary["latency_s_p50"]))
    assert "turns" not in found.results
    differing = (results.turns.groupby("prompt_id")["response"].nunique() > 1).sum()
    assert (len(found.answers), found.shared_turns) == (differing, 3)

    status, printed, _ = cli("diff", a, b)
    assert (status, row(printed, "cache.budget")) == (0, ["8", "400"])
    assert row(printed, "cache_bytes") == [f"{size:,}" for size in summary["cache_bytes"]]
    assert f"The answers differ in {differing} of 3 shared turns" in printed

    status, _, told = cli("diff", results.path, b)
    assert (status, f"{a}  budget=8" in told) == (2, True)


def test_a_run_does_not_differ_from_its_copy_until_it_records_other_versions(run, cli, tmp_path):
    results = run(*SUMS)
    copy = shutil.copytree(results.path, tmp_path / "copy")
    for other in (copy, results.path):
        printed = " ".join(cli("diff", results.path, other)[1].split())
        assert "the same settings, versions, machine, prompts, code and results" in printed
        assert "The answers are the same in 3 shared turns" in printed

    (file,) = copy.glob("runs/*/manifest.json")
    manifest = json.loads(file.read_text())
    (attempt,) = manifest["attempts"]
    torch = attempt["versions"]["torch"]
    manifest["attempts"].append(attempt | {"versions": attempt["versions"] | {"torch": "9.0"}})
    attempt["hardware"]["gpu"] = "[bold]H100\x1b[2J"
    file.write_text(json.dumps(manifest))
    assert harness.diff(results.path, copy).versions == {"torch": (torch, f"{torch}, then 9.0")}
    assert row(cli("diff", results.path, copy)[1], "gpu") == ["-", r"[bold]H100\x1b[2J"]


def test_the_figures_of_an_unfinished_run_are_left_out(run, cli, stop_after, tmp_path):
    whole = run("runner.batch_size=1", *SUMS)
    with stop_after(2):
        run("runner.batch_size=1", *SUMS)
    found = harness.diff(whole.path, tmp_path / "out1")
    assert (found.results, found.times) == ({"status": ("finished", "stopped after 2 of 3 turns")}, {})
    assert (found.shared_turns, found.answers) == (2, [])
    assert "B did not finish" in cli("diff", whole.path, tmp_path / "out1")[1]


def test_long_texts_are_shown_where_they_differ_and_other_prompts_are_not_paired(run, cli):
    a, b = (run(f"prompts.message={'word ' * 60}{end}", "sampling.max_new_tokens=1") for end in ("cats", "dogs"))
    printed = cli("diff", a.path, b.path)[1]
    assert re.search("cats.*dogs", printed)
    assert "The runs had different prompts" in printed
    assert harness.diff(a.path, b.path).shared_turns == 0


STRATEGY = """from harness.cache import Scored


class Mine(Scored):
    def score(self, held):
        return SIGN * held.positions.float()


SIGN = {}
"""


def test_an_edited_strategy_shows_as_other_code(run, cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    sources = [STRATEGY.format(sign) for sign in (1, -1)]
    folders = []
    for source in sources:
        (tmp_path / "edited.py").write_text(source)
        folders.append(run("cache._target_=edited.Mine", "cache.budget=16", *SUMS).path)
        del sys.modules["edited"]
    hashes = tuple(hashlib.sha256(source.encode()).hexdigest() for source in sources)
    found = harness.diff(*folders)
    assert (found.settings, found.code["cache: edited.py"], found.caveats) == ({}, hashes, [])
    assert row(cli("diff", *folders)[1], "cache: edited.py") == [sha256[:12] for sha256 in hashes]

    (file,) = folders[0].glob("runs/*/manifest.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"code": {}}))  # as an earlier release wrote it
    found = harness.diff(*folders)
    assert found.code == {}
    assert found.caveats[0].startswith("A did not record the whole code of edited.Mine")
