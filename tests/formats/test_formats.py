"""Each folder here was written by the format version that begins its name, and must work in every later release."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import harness
from tests.internals import FORMAT_VERSION
from tests.server.mock import MockServer

HERE = Path(__file__).parent


@pytest.fixture(params=(1, 2))
def sample(request, tmp_path):
    return shutil.copytree(HERE / str(request.param), tmp_path / "sample")


def stored_tables(folder):
    return {path.name: getattr(pd, f"read_{path.suffix[1:]}")(path) for path in folder.glob("*.[cp]*")}


def test_a_sample_loads_and_reports_all_that_it_held(sample, unrendered_charts):
    before = stored_tables(sample / "results")
    assert len(before) >= 8
    assert len(harness.load(sample / "results").turns) == len(before["turns.parquet"])
    harness.report(sample / "results")
    after = stored_tables(sample / "results")
    # These were wrong: the speed ratio divided two runs' own clocks, and KL's upper end was too low.
    stored, rebuilt = before["comparison.csv"], after["comparison.csv"]
    assert rebuilt.filter(like="decode_speed_ratio").isna().all(axis=None)
    assert (rebuilt["kl_high"] > stored["kl_high"]).all()
    before["comparison.csv"] = stored.drop(columns=["kl_high", *stored.filter(like="decode_speed_ratio")])
    # This name lacked the keys that tell its run from the one that was stopped.
    before["ranking.csv"] = before["ranking.csv"].replace("full", "full temperature=0.0 samples=1")
    # Each metric that has been added since has rows of its own.
    has_been_there = after["metrics.csv"]["metric"].isin(before["metrics.csv"]["metric"])
    after["metrics.csv"] = after["metrics.csv"][has_been_there].reset_index(drop=True)
    for name, table in before.items():
        assert len(table), name
        pd.testing.assert_frame_equal(after[name][table.columns], table, obj=name)
    assert "What is 2 + 2?" in (sample / "results" / "report.html").read_text(encoding="utf-8")


def test_a_sample_resumes_and_verifies(sample, tmp_path):
    moved = [f"model.name={sample / 'model'}", "runner.report=false"]
    before = harness.load(sample / "results").summary
    assert set(before["status"]) == {"done", "running"}
    after = harness.resume(sample / "results", moved, trust_code=True).summary
    assert (list(after["run_id"]), set(after["status"])) == (list(before["run_id"]), {"done"})
    verification = harness.verify(sample / "results", [*moved, f"out={tmp_path / 'again'}"], trust_code=True)
    assert verification.verdict in ("identical", "equal up to near ties")  # another machine may round otherwise
    assert len(verification.runs) == len(before)


FOLDERS = ("caches", "sampling", "ratios", "score", "recall", "speed", "served")
# Its speed ratios were medians, and runs that shared batches had the batch's times and peaks.
CORRECTED = "decode_speed_ratio.*"
OF_THE_BATCH = "(ttft_s|latency_s|decode_tokens_per_s|peak_memory_bytes).*"


@pytest.fixture
def features(request, tmp_path, monkeypatch):
    """A sample with every stored feature, as the working folder."""
    sample = shutil.copytree(HERE / getattr(request, "param", "2_features"), tmp_path / "sample")
    monkeypatch.syspath_prepend(sample)
    monkeypatch.chdir(sample)
    yield sample
    sys.modules.pop("sample_code", None)


@pytest.mark.parametrize("name", FOLDERS)
def test_every_stored_feature_reports_whole(features, unrendered_charts, name):
    before = stored_tables(features / name)
    results = harness.report(name)
    after = stored_tables(features / name)
    assert (after.keys(), results.completeness.is_complete) == (before.keys(), True)
    metrics = after["metrics.csv"]
    after["metrics.csv"] = metrics[metrics["metric"] != "answered"].reset_index(drop=True)  # it is newer than they are
    for file, table in before.items():
        if name == "served" and "extracted_answer" in table:  # its answers only repeat the question
            table = table.assign(extracted_answer=table["extracted_answer"].mask(table["extracted_answer"] == "2 + 2"))
        speeds = table.filter(regex=CORRECTED)
        assert after[file][speeds.columns].notna().equals(speeds.notna())
        if "shared_batch" in table:
            table = table.assign(**table.filter(regex=OF_THE_BATCH).mask(table["shared_batch"], axis=0))
        kept = table.drop(columns=speeds.columns)
        pd.testing.assert_frame_equal(after[file][kept.columns], kept, obj=file, check_dtype=False)


@pytest.mark.parametrize("name", FOLDERS[:-1])
def test_every_stored_feature_resumes_and_verifies(features, name):
    moved = ["model.name=model", "runner.report=false"]
    verification = harness.verify(name, [*moved, "out=again"], trust_code=True)
    assert verification.verdict in ("identical", "equal up to near ties")
    assert list(harness.resume(name, moved, trust_code=True).summary["run_id"]) == [
        run.saved_run_id for run in verification.runs
    ]


@pytest.mark.parametrize("features", [str(FORMAT_VERSION)], indirect=True)
def test_the_present_format_reports_resumes_and_verifies(features, no_page):
    assert all(harness.load(name).completeness.is_complete for name in FOLDERS)
    for name in ("ratios", "long"):
        before = stored_tables(features / name)
        harness.report(name)
        for file, table in stored_tables(features / name).items():
            pd.testing.assert_frame_equal(table[before[file].columns], before[file], obj=file)
    moved = ["model.name=model", "runner.report=false"]
    assert harness.verify("long", [*moved, "out=again"]).verdict in ("identical", "equal up to near ties")
    shutil.rmtree("long/contexts")
    assert list(harness.resume("long", moved).turns["prompt"]) == list(before["turns.parquet"]["prompt"])


def test_a_served_sample_verifies(features):
    with MockServer() as server:
        words = [f"model.url={server.url}", "runner.report=false", "out=again"]
        assert harness.verify("served", words).verdict == "identical"


@pytest.mark.parametrize("name", FOLDERS[:-1])
def test_the_commands_that_made_a_sample_find_its_runs(features, name):
    before = {file: file.read_bytes() for file in Path(name).glob("runs/*/journal.jsonl")}
    for command in json.loads(Path("commands.json").read_text())[name]:
        if "cache=full,sink,snapkv,h2o,tova" in command:  # the changelog's upgrade step
            others = [word for word in command if not word.startswith("cache=")]
            commands = [[*others, "cache=full,sink,snapkv"], [*others, "cache=h2o,tova", "cache.schedule=every_token"]]
        else:
            commands = [command]
        for words in commands:
            harness.run(["model.name=model", "model.device=cpu", f"out={name}", "runner.report=false", *words])
    assert {file: file.read_bytes() for file in Path(name).glob("runs/*/journal.jsonl")} == before


@pytest.mark.parametrize("command", ["report", "compare", "resume", "rerun", "export --format latex", "run"])
def test_a_newer_format_is_refused_and_left_as_it_is(cli, tmp_path, command):
    out = shutil.copytree(HERE / "1" / "results", tmp_path / "out")
    max(out.glob("runs/*/manifest.json")).write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    words = [*command.split(), out, *["--to", tmp_path / "tables"] * ("export" in command)]
    status, _, printed = cli(*words) if command != "run" else cli()
    assert (status, f"has format {FORMAT_VERSION + 1}, and this version reads" in printed) == (2, True)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before
