"""Each numbered folder here was written by that format version, and must work in every later release."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness.store.migration import FORMAT_VERSION

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def sample(request, tmp_path):
    return shutil.copytree(HERE / str(request.param), tmp_path / "sample")


def stored_tables(folder):
    return {path.name: getattr(pd, f"read_{path.suffix[1:]}")(path) for path in folder.glob("*.[cp]*")}


def test_a_sample_loads_and_reports_all_that_it_held(sample):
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


@pytest.mark.parametrize("command", ["report", "compare", "resume", "rerun", "export --format latex", "run"])
def test_a_newer_format_is_refused_and_left_as_it_is(cli, tmp_path, command):
    out = shutil.copytree(HERE / "1" / "results", tmp_path / "out")
    max(out.glob("runs/*/manifest.json")).write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    words = [*command.split(), out, *["--to", tmp_path / "tables"] * ("export" in command)]
    status, _, printed = cli(*words) if command != "run" else cli()
    assert (status, f"has format {FORMAT_VERSION + 1}, and this version reads" in printed) == (2, True)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before
