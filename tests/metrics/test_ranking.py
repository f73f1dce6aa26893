import math

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel

import harness
from harness import InputError
from harness.analysis.intervals import difference_interval
from harness.analysis.turn_metrics import apply_metrics
from harness.metrics.requested import RequestedMetric
from tests.conftest import UNADORNED
from tests.driving import edit_journal, run_folder
from tests.internals import headline


@pytest.fixture(scope="module")
def sweep(tiny_folder, tmp_path_factory):
    """Three settings, two of them with two seeds. `planted` is a prompt's difficulty, a setting's effect and noise."""
    folder = tmp_path_factory.mktemp("ranked")
    (folder / "p.txt").write_text("\n".join(f"Question {n}" for n in range(20)))
    overrides = ["sampling.temperature=0,0.5,1", "seed=0,1", "sampling.max_new_tokens=2", f"out={folder / 'out'}"]
    results = harness.run([f"model.name={tiny_folder}", f"prompts.path={folder / 'p.txt'}", *overrides, *UNADORNED])
    noise = np.random.default_rng(0)
    for run in results.runs:
        effect = {0: 0.0, 0.5: 2.0, 1: 1.95}[run.spec.by_key["sampling.temperature"]]

        def planted(answer, effect=effect):
            return 10 * int(answer.prompt_id) + effect + noise.normal(0, 0.5)

        apply_metrics(
            [RequestedMetric("planted", {}, planted), RequestedMetric("coin", {}, lambda _: noise.random() < 0.5)],
            [run],
        )
    return results.path


@pytest.mark.usefixtures("unrendered_charts")
def test_settings_are_pooled_over_seeds_and_paired_by_prompt(sweep):
    results = harness.compare(sweep, metric="planted")
    table = results.ranking.set_index("setting")
    by_prompt = results.turns.pivot_table("planted", "prompt_id", "sampling.temperature")
    by_prompt = by_prompt.rename(columns="temperature={}".format)
    assert table["mean"].to_dict() == pytest.approx(by_prompt.mean().to_dict())
    assert list(table["runs"]) == [2, 2, 1]
    assert list(table["told_apart"]) == [False, False, True]

    first, last = table.index[0], table.iloc[-1]
    assert last["mean_high"] > table["mean"].max()  # unpaired, the prompts' spread hides the effect
    student = ttest_rel(by_prompt[last.name], by_prompt[first]).confidence_interval(1 - 0.05 / 3)
    assert last["difference_low"] <= student.low + 1e-9 < student.high <= last["difference_high"] + 2e-9
    assert last["difference_high"] - last["difference_low"] < 1.3 * (student.high - student.low)
    assert f"{first} had the highest planted" in headline(results)
    assert f"cannot tell it from {table.index[1]}" in headline(results)


def test_the_command_prints_the_ranking_and_says_when_there_is_no_winner(sweep, cli, tmp_path):
    status, printed, _ = cli("compare", sweep, "--metric", "coin")
    assert status == 0
    assert "the data cannot tell these 3 settings apart" in " ".join(printed.split())
    assert max(map(len, printed.splitlines())) <= 80
    baseline = ("--baseline", "sampling.temperature=0")
    assert cli("compare", sweep, "--metric", "planted", "--ascending", *baseline, f"out={tmp_path / 'o'}")[0] == 0
    table = pd.read_csv(tmp_path / "o" / "ranking.csv")
    assert (table["setting"][0], set(table["against"]), table["told_apart"].sum()) == (
        "temperature=0.0",
        {"temperature=0.0"},
        2,
    )
    assert "Settings by planted" in (tmp_path / "o" / "report.html").read_text()
    assert (tmp_path / "o" / "figures" / "metric_by_setting.pdf").is_file()
    assert "needs references" in cli("compare", sweep, "--metric", "chrf")[2]
    assert "Did you mean planted" in cli("compare", sweep, "--metric", "plantd")[2]


@pytest.mark.usefixtures("unrendered_charts")
def test_only_the_same_questions_are_paired(run, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"question\n{name} one\n{name} two\n")
    common = (f"prompts.path={tmp_path / 'a.csv'}", "sampling.max_new_tokens=1")
    wordings = run(*common, "prompts.format='{question}','Q: {question}'")
    assert list(harness.compare(wordings.path, metric="length").ranking["turns"]) == [2, 2]
    other = run(*common, f"prompts.path={tmp_path / 'b.csv'}", "sampling.temperature=1")
    with pytest.raises(InputError, match="no prompt with length in common"):
        harness.compare(run(*common).path, other.path, metric="length")
    both = run(*common, f"prompts.path={tmp_path / 'a.csv'},{tmp_path / 'b.csv'}", "sampling.temperature=0,1")
    assert list(harness.compare(both.path, metric="length").ranking["turns"]) == [4, 4]
    with pytest.raises(InputError, match="these make 1"):
        harness.compare(run(*common, "sampling.temperature=1", "seed=0,1").path, metric="length")


@pytest.mark.parametrize("of_shares", [True, False])
def test_equal_settings_seldom_have_a_winner_and_intervals_cover(of_shares):
    random, settings, prompts, trials = np.random.default_rng(1), 5, 20, 300
    false_winners = misses = 0
    for _ in range(trials):
        ease = random.uniform(0.1, 0.7, prompts)
        shape = (settings + 1, prompts)
        values = 1.0 * (random.random(shape) < ease) if of_shares else ease + random.exponential(0.3, shape)
        if of_shares:
            values[-1] = random.random(prompts) < ease + 0.2
        else:
            values[-1] += 0.2
        means = values[:-1].mean(axis=1)
        widest = values[means.argmax()] - values[means.argmin()]
        false_winners += difference_interval(widest, np.ones(prompts), of_shares, math.comb(settings, 2)).low > 0
        true = difference_interval(values[-1] - values[0], np.ones(prompts), of_shares)
        misses += not true.low <= 0.2 <= true.high
    assert false_winners / trials <= 0.06
    assert 0 < misses / trials <= 0.07


def test_a_few_wins_are_no_proof():
    def low(wins, of_shares):
        return difference_interval([1] * wins + [0] * (20 - wins), [1] * 20, of_shares).low

    # An exact sign test gives p = 0.0625 for five wins and no loss, and 0.031 for six.
    assert low(5, True) < 0 < low(6, True)
    assert math.isnan(low(5, False))
    assert low(6, False) > 0


def test_more_samples_of_the_same_prompts_prove_no_more():
    wins = np.array([1] * 2 + [0] * 18)
    assert difference_interval(8 * wins, [8] * 20, True) == pytest.approx(difference_interval(wins, [1] * 20, True))


@pytest.mark.usefixtures("unrendered_charts")
def test_an_interval_of_lengths_ends_at_the_length_limit(run):
    results = run("prompts.limit=2", "sampling.max_new_tokens=6,8")
    for number in (0, 1):
        edit_journal(run_folder(results, number), lambda turns: turns[0].update(response_ids=[5]))
    ranked = harness.compare(results.path, metric="length")
    assert list(ranked.summary["length_high"]) == sorted(ranked.ranking["mean_high"]) == [6, 8]


@pytest.mark.usefixtures("unrendered_charts")
def test_compare_points_a_sampling_sweep_to_a_metric(sweep):
    with pytest.raises(InputError, match=r"Every run has cache=full.*--metric NAME"):
        harness.compare(sweep)
