"""What is made of a judge's verdicts: tables, rankings, files of FastChat's, and the page."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import harness
from harness import InputError
from harness.analysis.intervals import win_rate_interval
from harness.cli import main
from tests.internals import read_bounds
from tests.judging.conftest import by_quality, set_answers, sweep, write_lines
from tests.reporting.conftest import MARKUP, browser, open_report  # noqa: F401


def whole(results):
    return results.judge[results.judge["by"] == "all"].set_index("cache")


def test_ratings_rank_a_sweep_and_pair_its_caches(folder, keys, cli):
    status, printed, _ = cli("judge", folder, *keys)
    assert status == 0
    assert all(words in printed for words in ("judge_wise_1 by turn", "judge_wise_1 by category", "6.88", "+1.88"))
    assert "sink had the highest judge_wise_1" in " ".join(printed.split())
    assert max(map(len, printed.splitlines()[:-1])) <= 80

    results = harness.compare(folder, metric="judge_wise_1", baseline={"cache": "full"})
    ranking = results.ranking.set_index("setting")
    assert ranking["difference"].to_dict() == {"sink": 1.875, "full": 0, "window": -0.125}
    assert list(results.comparison["judge_wise_1_delta"]) == [1.875, -0.125]
    assert 0 < results.comparison["judge_wise_1_delta_low"][0] < 1.875
    assert list(pd.read_csv(folder / "judge.csv")["mean"]) == pytest.approx(list(results.judge["mean"]))


def test_a_change_in_rating_can_bound_a_cache(folder, keys):
    harness.judge(folder, keys)
    decision = harness.Results(folder, bounds=read_bounds("judge_wise_1_delta=0.5")).decision.set_index("setting")
    assert decision["is_within"].to_dict() == {"sink": True, "window": False}
    decision = harness.Results(folder, bounds=read_bounds("judge_wise_1_delta>=1.5")).decision.set_index("setting")
    assert "judge_wise_1_delta may be as low as 1." in decision["reason"]["sink"]


def test_a_metric_s_name_in_someone_else_s_folder_leads_no_export_elsewhere(folder, keys, tmp_path):
    for run in harness.judge(folder, keys).runs:
        scores = run.path / "scores.json"
        scores.write_text(scores.read_text().replace("judge_wise_1", "../out"))
    files = harness.export(folder, format="markdown", to=tmp_path / "paper")
    assert {file.parent for file in files} == {tmp_path / "paper"}
    assert "| sink | 6.88 (" in (tmp_path / "paper" / "___out.md").read_text()


def test_win_rates_are_set_against_the_baseline_s_half(folder, keys):
    results = harness.judge(folder, keys, mode="pairwise")
    table = whole(results)
    assert table[["wins", "ties", "losses", "swap_changed"]].to_numpy().tolist() == [[16, 0, 0, 0], [4, 6, 6, 0]]
    assert table[["length_delta", "longer_wins"]].to_numpy().tolist() == [[0, 0], [2, 4]]
    summary = results.summary.set_index("cache")[[f"win_rate_wise_1{end}" for end in ("", "_low", "_high")]]
    assert list(summary.loc["full"]) == [0.5, 0.5, 0.5]
    # Both turns of a prompt have the same outcome, and are no more evidence than one.
    assert list(summary.loc["window"]) == pytest.approx(win_rate_interval([0, 0.5, 1, 0, 0.5, 1, 0, 0.5], [1] * 8))
    assert list(summary.loc["window"]) == pytest.approx(list(table.loc["window", ["mean", "mean_low", "mean_high"]]))
    assert list(results.ranking["setting"]) == ["sink", "full", "window"]

    full, _, window = (run.path for run in results.runs)
    gap = harness.compare(full, window, metric="win_rate_wise_1").ranking.iloc[1]
    assert [0.5 + gap[f"difference{end}"] for end in ("", "_low", "_high")] == pytest.approx(
        list(summary.loc["window"])
    )


def test_a_judge_that_always_prefers_the_first_answer_gives_only_ties(folder, server, keys):
    server.reply = lambda request: "[[A]]"
    results = harness.judge(folder, keys, mode="pairwise", baseline={"cache": "window"})
    assert whole(results)[["mean", "ties", "swap_changed"]].to_numpy().tolist() == [[0.5, 16, 16]] * 2
    assert not results.ranking["told_apart"].any()


@pytest.mark.parametrize(("prompts", "chances"), [(10, (0.1, 0.1, 0.8)), (80, (0.25, 0.5, 0.25)), (20, (0, 0.9, 0.1))])
def test_a_win_rate_s_interval_holds_the_truth(prompts, chances):
    draws = np.random.default_rng(0).choice([0, 0.5, 1], (600, prompts), p=chances)
    truth = chances[1] / 2 + chances[2]
    found = [win_rate_interval(scores, np.ones(prompts)) for scores in draws]
    assert np.mean([one.low <= truth <= one.high for one in found]) >= 0.93


def test_win_rates_against_unlike_baselines_name_no_winner(tiny_folder, tmp_path, keys, cli):
    sweeping = (
        "cache=full,sink",
        "cache.budget=16",
        "sampling.temperature=0,1",
        "sampling.samples=1",
        "prompts.limit=2",
    )
    results = sweep(tiny_folder, tmp_path / "out", "prompts=sums", *sweeping)
    for number, run in enumerate(results.runs):
        set_answers(run, lambda name, turn, number=number: f"quality {number}")
    status, printed, _ = cli("judge", results.path, *keys, "judge.mode=pairwise")
    assert status == 0
    assert "No setting is named the best by win_rate_wise_1, since the runs were not all" in " ".join(printed.split())


def pair_row(first, second, winners, question=0):
    models = {
        "question_id": float(question),
        "model_1": first,
        "model_2": second,
        "judge": ["gpt-4", "pair-v2"],
        "turn": 1,
    }
    return models | {"g1_winner": winners[0], "g2_winner": winners[1], "g1_judgment": "One", "g2_judgment": "Two"}


def test_a_pairwise_file_may_have_a_baseline_all_pairs_or_an_outside_model(folder, tmp_path):
    full, sink, window = (f"model-{run.run_id}" for run in harness.load(folder).runs)
    wins, loses = ("model_1", "model_1"), ("model_2", "model_2")

    def win_rates(*rows):
        results = harness.report(folder, scores=write_lines(tmp_path / "pair.jsonl", rows))
        assert not results.main_ranking.unfit
        return list(results.summary["win_rate_gpt_4"])

    against_full = [pair_row(sink, full, wins), pair_row(window, full, ("tie", "model_2"))]
    assert win_rates(*against_full) == [0.5, 1, 0.5]
    assert win_rates(
        pair_row(sink, full, loses, 1),
        pair_row(window, full, ("error", "model_1"), 1),
        pair_row(window, full, wins, 0),
        pair_row(sink, full, wins, 0),
    ) == [0.5, 0.5, 1]
    assert win_rates(*against_full, pair_row(sink, window, loses)) == [0.25, 0.5, 0.75]
    assert win_rates(*(pair_row(one, "gpt-3.5-turbo", loses) for one in (full, sink, window))) == [0, 0, 0]
    assert harness.load(folder).judge["length_delta"].isna().all()

    with pytest.raises(InputError, match=r"line 1: g2_winner is 'B', and must be model_1"):
        win_rates(pair_row(sink, full, ("tie", "B")))
    with pytest.raises(InputError, match="holds no score for these runs"):
        win_rates(pair_row("vicuna", "alpaca", wins))


def test_a_file_s_rating_off_the_scale_counts_as_in_fastchat_and_is_named(folder, tmp_path):
    model = f"model-{harness.load(folder).runs[0].run_id}"
    row = {"question_id": 0, "model": model, "judge": ["gpt-4", "single-v1"], "turn": 1, "score": 85, "judgment": "85"}
    caveats = harness.report(folder, scores=write_lines(tmp_path / "single.jsonl", [row])).caveats
    assert "judge_gpt_4 counts 1 verdict outside 1 to 10" in " ".join(caveats)


def test_turns_csv_with_one_more_column_leaves_the_explanations(folder, keys, tmp_path):
    before = harness.judge(folder, keys).verdicts
    pd.read_csv(folder / "turns.csv").assign(mine=1.5).to_csv(tmp_path / "more.csv", index=False)
    results = harness.report(folder, scores=tmp_path / "more.csv")
    assert results.main_metric == "mine"
    assert results.verdicts.equals(before)


def test_the_page_shows_each_explanation_beside_its_answer_as_text(folder, server, keys, open_report, no_charts):  # noqa: F811
    server.reply = lambda request: f"=1+1 {MARKUP * ('Question 5' in request.prompt)} {by_quality(request)}"
    harness.judge(folder, keys)
    harness.judge(folder, keys, mode="pairwise")
    assert pd.read_csv(folder / "verdicts.csv")["explanation"].str.startswith("'=1+1").all()

    page = open_report(folder)
    assert "100.0%" in page.locator("#win_rate_wise_1").inner_text()
    assert "6.88" in page.locator("#judge_wise_1").inner_text()
    sink = page.locator("article .columns > div").nth(1)
    assert sink.locator("summary").all_inner_texts() == ["win_rate_wise_1: won against full", "judge_wise_1: 6"]
    page.fill("#search", "onerror")
    assert page.locator("#count").inner_text() == "2 of 16 turns"
    assert sink.locator(".verdict[open] p").all_text_contents() == [
        f"As assistant A, it won. =1+1 {MARKUP} One is better. [[A]]",
        f"As assistant B, it won. =1+1 {MARKUP} One is better. [[B]]",
        f"=1+1 {MARKUP} It is as good as it says. [[8]]",
    ]


@pytest.mark.usefixtures("no_charts")
def test_the_page_tells_a_judge_s_two_means_apart_and_has_its_commands(folder, server, keys, open_report, tmp_path):  # noqa: F811
    unjudged = shutil.copytree(folder, tmp_path / "unjudged")
    server.reply = lambda request: "No idea." if "window 1: quality 4" in request.prompt else by_quality(request)
    harness.judge(folder, keys, mode="pairwise", baseline={"cache": "sink"}, fields={"seed": 3})
    results = harness.judge(folder, keys)
    page = open_report(folder)
    tables = page.locator(".sortable").evaluate_all("tables => tables.map(table => table.id)")
    assert tables[:2] == ["ranking", "judge_wise_1"]
    # Three failed verdicts on window take three of sink's sixes out of the ranking.
    assert (f"{(110 - 18) / 13:.2f}" in page.inner_text("#ranking"), "6.88" in page.inner_text("#metrics")) == (
        True,
        True,
    )
    assert "own mean" in page.inner_text("#judge_wise_1")
    for table in ("judge_wise_1", "metrics"):
        assert "go by the ranking's means" in page.inner_text(f"#table-{table}")

    commands = page.inner_text("#judge-command").replace(str(folder), str(unjudged))
    commands = commands.replace("ADDRESS", server.url).splitlines()
    assert [main(shlex.split(command)[1:]) for command in commands] == [0, 0]
    assert harness.load(unjudged).judge.equals(results.judge)
    assert page.inner_text("#command").count("harness judge outputs/repeated judge.name=Wise-1") == 2
