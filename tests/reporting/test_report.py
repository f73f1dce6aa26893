import shutil
import subprocess
import sys

import pandas as pd
import pytest

import harness
from harness.analysis import number_formats as numbers
from harness.views.charts.heat_maps import two_keys
from harness.views.charts.recall import recall_by_distance
from tests.internals import headline, recorder

QUICK = ("prompts.limit=2", "sampling.max_new_tokens=4")


def data_of(results, name):
    return pd.read_csv(results.path / "figures" / f"{name}.csv", dtype={"run_id": str})


def test_each_chart_is_saved_for_a_paper_with_its_data(cache_sweep):
    figures = cache_sweep.path / "figures"
    names = {file.stem for file in figures.iterdir()}
    assert {file.name for file in figures.iterdir()} == {
        f"{name}.{end}" for name in names for end in ("pdf", "png", "csv")
    }
    assert (len(names), b"/Type3" in (figures / "two_keys.pdf").read_bytes()) == (10, False)

    points = data_of(cache_sweep, "quality_against_memory")
    assert points["kl"].tolist() == pytest.approx([0, *cache_sweep.comparison["kl"]])
    for point in points.itertuples():
        rivals = points.drop(point.Index)
        assert (
            point.on_frontier == rivals[(rivals["kl"] <= point.kl) & (rivals["cache_bytes"] <= point.cache_bytes)].empty
        )
    for name in ("kl_along_stream", "by_category", "by_turn"):
        data = data_of(cache_sweep, name)
        pooled = (data["kl"] * data["tokens"]).groupby(data["run_id"]).sum() / data.groupby("run_id")["tokens"].sum()
        assert pooled[cache_sweep.comparison["run_id"]].tolist() == pytest.approx(cache_sweep.comparison["kl"].tolist())
    held = data_of(cache_sweep, "kept_tokens").query("run == 'sink budget=8'")
    end = held["stop"].max()
    assert held[["start", "stop", "share"]].to_numpy().tolist() == [[0, 4, 1], [4, end - 4, 0], [end - 4, end, 1]]


def test_the_headline_is_made_from_the_numbers(cache_sweep):
    ranked = cache_sweep.comparison.sort_values("kl")
    best, worst = ranked.iloc[0], ranked.iloc[-1]
    sentence = headline(cache_sweep)
    assert sentence.startswith(
        f"Of the 4 compared runs, {cache_sweep.labels[best['run_id']]} had the lowest KL from full: it saved "
    )
    assert f"saved {1 - best['compressed_bytes_ratio']:.0%} of the cache memory after compression" in sentence
    assert f"The furthest was {cache_sweep.labels[worst['run_id']]}" in sentence
    assert f" was {best['kl']:.2f} nats ({best['kl_low']:.2f} to {best['kl_high']:.2f})" in sentence
    second = ranked.iloc[1]
    assert second["kl_low"] < best["kl_high"] < worst["kl_low"]
    assert f"do not tell it from {cache_sweep.labels[second['run_id']]}" in sentence


def test_the_headline_gives_the_settings_that_no_label_has(run):
    sentence = headline(run(*QUICK, "cache=full,sink", "cache.budget=16", "runner.compare=true"))
    assert sentence.startswith("Against full, sink (budget=16, sinks=4) saved")


def test_other_kinds_of_folder_have_findings_and_charts_of_their_own(run):
    assert "tell nothing" in headline(run(*QUICK, "cache=full,sink", "runner.compare=true"))
    assert "gave 4 answers of 16 tokens" in headline(run(*QUICK))
    scored = run("task=score", "prompts.limit=1")
    assert f"perplexity of {scored.summary['perplexity'].item():,.0f}" in headline(scored)
    recall = run(
        "task=recall",
        "task.distances=[64,128]",
        "task.trials=1",
        "cache=full,sink",
        "cache.budget=100",
        "runner.report=true",
    )
    assert "It recalled 0 of 1 facts from the last 100 tokens and 0 of 1 older ones" in headline(recall)
    assert next(recall_by_distance(recall)).data["distance"].tolist() == [64, 128] * 2
    sampled = run(*QUICK, "sampling.temperature=0,0.5,1", "sampling.top_p=0.5,0.9")
    assert "how predictable" in headline(sampled)
    assert next(two_keys(sampled)).title == "sampling.temperature against sampling.top_p"
    assert not list(two_keys(run(*QUICK, "cache=full,sink,window")))


def test_report_rebuilds_a_folder_without_torch_and_spares_other_files(run, tmp_path):
    saved = run(*QUICK)
    (saved.path / "figures").mkdir()
    for name in ("mine.png", "two_keys.png"):
        (saved.path / "figures" / name).write_text("old")
    (saved.path / "summary.csv").unlink()
    program = "import sys; from harness.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, "report", saved.path], text=True)
    assert output.endswith(f"Report: {saved.path / 'report.html'}\n")
    present = [(saved.path / name).exists() for name in ("summary.csv", "figures/mine.png", "figures/two_keys.png")]
    assert present == [True, True, False]
    run(*QUICK, "seed=1", "sampling.temperature=1", f"out={saved.path}")
    assert [file.name for file in (*saved.path.glob("*.html"), *saved.path.glob("figures/*"))] == ["mine.png"]


@pytest.mark.usefixtures("unrendered_charts")
def test_several_folders_make_one_report_in_a_new_one(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one, other = run(*QUICK), run("task=score", "prompts.limit=1")
    shutil.rmtree(one.path / "prompts")
    results = harness.report(one.path, other.path)
    assert (results.path.parent.name, len(pd.read_csv(results.path / "summary.csv"))) == ("outputs", 2)
    assert f"report {one.path} {other.path}" in (results.path / "report.html").read_text()


@pytest.mark.usefixtures("unrendered_charts")
def test_a_run_that_failed_before_its_first_turn_still_has_a_page(run, monkeypatch):
    monkeypatch.setattr(recorder, "append_turn", lambda *arguments: 1 / 0)
    results = run(*QUICK, "cache=full,sink", "runner.report=true", "runner.compare=true")
    assert "No run has finished a turn." in (results.path / "report.html").read_text()


def test_numbers_never_round_a_part_to_all_or_none():
    assert [numbers.percent(share) for share in (0, 0.0001, 0.5, 0.9999, 1)] == ["0%", "0.1%", "50%", "99.9%", "100%"]
    assert [numbers.percent(share) for share in (-0.002, 1.003)] == ["-0.2%", "100.3%"]
    assert [numbers.nats(value) for value in (1e-12, 2.5e-6, 0.0123, 12.3)] == ["0", "2.5e-06", "0.012", "12"]
