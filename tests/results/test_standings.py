"""Every view names the winner that the saved data give, or none."""

import json
import random
import re
import shutil

import pandas as pd
import pytest

import harness
from harness.analysis.intervals import is_clearly_negative
from harness.analysis.ranking import Order
from harness.views.charts.tradeoffs import quality_against_memory
from harness.views.notebook import results_html
from tests.driving import edit_journal, write_prompts
from tests.internals import curves, headline, pivot, read_bounds

pytestmark = pytest.mark.usefixtures("unrendered_charts")

CACHES = ("full", "sink", "window", "h2o")
PROMPTS = 16


@pytest.fixture(scope="module")
def saved(tiny_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("standings")
    prompts = [
        {"id": number, "turns": [f"Say seven, as in case {number}."], "reference": ["7"]} for number in range(PROMPTS)
    ]
    file = write_prompts(home / "prompts.jsonl", *prompts)
    sweep = [f"cache={','.join(CACHES)}", "cache.budget=12", f"prompts.path={file}", "sampling.max_new_tokens=3"]
    return harness.run(
        [f"model.name={tiny_folder}", "model.device=cpu", f"out={home / 'out'}", "runner.report=false", *sweep]
    )


class Sweep:
    """A copy of the saved sweep, whose answers and divergences a test chooses."""

    def __init__(self, saved, path):
        self.path = shutil.copytree(saved.path, path)
        self.folders = {run.manifest.cache: path / "runs" / run.run_id for run in saved.runs}

    def answer(self, cache, right=(), overflows=()):
        def change(turns):
            for turn in turns:
                number = int(turn["prompt_id"])
                turn["response"] = "7" if number in right else "8"
                turn["finish_reason"] = "eos"
                turn["parsed"] = None
                if number in overflows:
                    turn.update(finish_reason="overflow", response="", response_ids=[])

        edit_journal(self.folders[cache], change)

    def diverge(self, cache, kl_of_line):
        file = self.folders[cache] / "followed.jsonl"
        lines = [json.loads(line) for line in file.read_text().split("\n") if line]
        for number, line in enumerate(lines):
            for turn in line["turns"]:
                turn["kl"] = [kl_of_line(number)] * len(turn["kl"])
        file.write_text("\n".join(map(json.dumps, lines)))

    def stop(self, cache, turns):
        edit_journal(self.folders[cache], lambda journal: journal.__delitem__(slice(turns, None)))
        file = self.folders[cache] / "manifest.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"status": "interrupted"}))


@pytest.fixture
def sweep(saved, tmp_path):
    sweep = Sweep(saved, tmp_path / "sweep")
    for cache in CACHES:
        sweep.answer(cache, right=range(PROMPTS))
    for cache, kl in (("sink", 0.01), ("window", 0.1), ("h2o", 1.0)):
        sweep.diverge(cache, lambda number, kl=kl: kl * (1 + number / 100))
    return sweep


def words(text):
    return " ".join(text.split())


def bold_in_export(cli, sweep, metric):
    file = sweep.path.parent / f"{metric}.md"
    assert (
        cli("export", sweep.path, "--format", "markdown", "--rows", "cache", "--metric", metric, "--to", file)[0] == 0
    )
    return re.findall(r"^\| (\w+) \| \*\*", file.read_text(), re.MULTILINE), file.read_text()


def test_within_never_chooses_a_cache_that_is_clearly_worse_unless_a_bound_allows_it(sweep, cli):
    sweep.answer("full", right=range(5))
    sweep.answer("sink", right=())
    output = words(cli("compare", sweep.path, "--within", "kl=0.05")[1])
    assert "no cache is shown to stay within kl ≤ 0.05" in output
    assert "sink is not chosen, since its accuracy is clearly worse, at 0% against 31%" in output
    output = words(cli("compare", sweep.path, "--within", "kl=0.05", "--within", "accuracy_delta=70%")[1])
    assert "is sink (budget=12, sinks=4)." in output
    assert "Its accuracy was 0%, against the baseline's 31%." in output


@pytest.mark.parametrize(("lost", "prompts", "is_clear"), [(5, 6, True), (3, 3, True), (1, 1, True), (1, 20, False)])
def test_few_prompts_are_enough_to_show_a_clear_loss(lost, prompts, is_clear):
    assert is_clearly_negative([-1] * lost + [0] * (prompts - lost), [1] * prompts) == is_clear


def test_the_worst_turn_s_kl_is_a_column_a_bound_and_a_ranking(sweep, cli):
    sweep.diverge("sink", lambda number: 0.87 if number == 3 else 0.0)
    results = harness.compare(sweep.path, within={"kl_worst_turn": 0.5})
    assert results.comparison["kl_worst_turn"].tolist() == pytest.approx([0.87, 0.115, 1.15])
    assert results.comparison["kl_worst_turn"].tolist() == pytest.approx(
        results.paired_turns.groupby("run_id", sort=False)["kl"].max().tolist()
    )
    assert results.decision.query("is_chosen")["setting"].tolist() == ["window"]
    assert harness.compare(sweep.path, metric="kl_worst_turn").ranking["setting"].tolist() == ["window", "sink", "h2o"]


def test_compare_ranks_by_every_column_of_the_comparison(sweep, cli):
    status, output, _ = cli("compare", sweep.path, "--metric", "kl")
    assert (status, "sink had the lowest kl" in words(output), "clear of every other" in words(output)) == (
        0,
        True,
        True,
    )
    for name in ("top1_agreement", "nll_delta", "same_response", "cache_bytes_ratio", "decode_speed_ratio"):
        ranking = harness.compare(sweep.path, metric=name).ranking
        assert sorted(ranking["mean"]) == pytest.approx(sorted(harness.load(sweep.path).comparison[name]))


def test_a_run_that_overflowed_is_neither_chosen_nor_bold(sweep, cli):
    for cache in ("full", "window", "h2o"):
        sweep.answer(cache, right=())
    sweep.answer("sink", right=range(8), overflows=range(8, PROMPTS))
    decision = harness.compare(sweep.path, within="kl=0.5").decision.set_index("setting")
    assert decision.loc["sink", "reason"] == "it completed only 8 of 16 turns, and its baseline 16 of 16 turns"
    assert list(decision.index[decision["is_chosen"]]) == ["window"]
    for metric in ("accuracy", "kl"):
        bold, text = bold_in_export(cli, sweep, metric)
        assert (bold, "sink leads, and completed only 8 of 16 turns" in text) == ([], True)
    assert "No setting is named the best by accuracy, since sink leads, and completed only 8" in headline(
        harness.load(sweep.path)
    )
    (chart,) = quality_against_memory(harness.load(sweep.path))
    assert "sink" not in set(chart.data.query("on_frontier")["cache"])


def test_figures_cover_only_the_turns_that_all_have(sweep):
    for cache in CACHES:  # the first half is easy
        sweep.answer(cache, right=range(8), overflows=range(8, PROMPTS) if cache == "h2o" else ())
    results = harness.load(sweep.path)
    assert results.summary["accuracy"].tolist() == [0.5, 0.5, 0.5, 1]
    assert curves(results, "cache", "accuracy").data["accuracy"].tolist() == [1, 1, 1, 1]
    assert results.ranking["mean"].tolist() == [1, 1, 1, 1]
    easy = results.paired_turns[results.paired_turns["prompt_id"].astype(int) < 8]
    means = easy.groupby("cache", sort=False).apply(
        lambda rows: (rows["kl"] * rows["paired_tokens"]).sum() / rows["paired_tokens"].sum()
    )
    assert curves(results, "cache", "kl").data["kl"].tolist() == pytest.approx(means.tolist())


def test_of_two_caches_within_the_bound_the_one_that_answered_more_is_chosen(sweep):
    for cache in ("full", "sink"):
        sweep.answer(cache, right=range(PROMPTS), overflows=range(8, PROMPTS))
    results = harness.compare(sweep.path, within="kl=0.5")
    assert results.decision.query("is_chosen")["setting"].tolist() == ["window"]
    assert "sink is not chosen, since another setting completed more of the turns" in headline(results)


def test_a_sweep_that_was_stopped_in_its_comparison_says_so_and_names_no_best(sweep, cli):
    assert bold_in_export(cli, sweep, "kl")[0] == ["sink"]
    (sweep.folders["sink"] / "followed.jsonl").unlink()
    bold, text = bold_in_export(cli, sweep, "kl")
    progress = "3 of 4 runs finished, 1 not yet compared"
    assert (bold, progress in text) == ([], True)
    assert harness.list_runs(sweep.path)["status"].item() == progress
    assert cli("report", sweep.path)[0] == 0
    page = (sweep.path / "report.html").read_text()
    assert (progress in page, "No cache is named the closest to full" in page) == (True, True)
    assert re.search(r'<pre id="resume"[^>]*>[^<]* resume ', page)
    assert harness.resume(sweep.path).completeness.sentence == "4 of 4 runs finished."


def test_a_lead_within_the_intervals_is_not_bold(sweep, cli):
    for cache, right in zip(CACHES, (9, 10, 9, 8), strict=True):
        sweep.answer(cache, right=range(right))
    sweep.diverge("window", lambda number: 0.011 * (1 + (-1) ** number / 2))
    assert bold_in_export(cli, sweep, "accuracy")[0] == bold_in_export(cli, sweep, "kl")[0] == []


def winners_of_views(sweep, results, texts, metric):
    table = pivot(results, ["cache"], None, [metric])
    in_table = [row[0].text for row in table.rows if row[-1].is_best]
    in_table += re.findall(r"(\w+) is clear of every other", table.caption)
    claim = (
        r"(\w+) had the \w+ accuracy, [^.]*clear of every"
        if metric == "accuracy"
        else r"(\w+) (?:\([^)]*\) )?stayed closest"
    )
    found = [in_table, *(re.findall(claim, text) for text in texts)]
    try:
        ranked = headline(harness.compare(sweep.path, metric=metric) if metric == "accuracy" else by_kl(sweep))
    except harness.InputError:  # fewer than two settings are left
        ranked = ""
    return [*found, re.findall(r"(\w+) had the \w+ \w+, .*?clear of every", ranked)]


def by_kl(sweep):
    """As `compare --metric kl`, which would first make up for what is missing."""
    results = harness.Results(sweep.path, order=Order("kl"))
    _ = results.main_ranking
    return results


def test_no_view_names_a_winner_that_the_others_do_not(saved, tmp_path):
    named = {"accuracy": [], "kl": []}
    for seed in range(24):
        draws = random.Random(seed)
        sweep = Sweep(saved, tmp_path / str(seed))
        harmed = {}
        strong = draws.choice(CACHES)
        for cache in CACHES:
            harm = harmed[cache] = draws.choice(["none"] * 5 + ["overflow", "stop", "lose", "double", "uncompared"])
            right = [number for number in range(PROMPTS) if draws.random() < (0.97 if cache == strong else 0.08)]
            sweep.answer(cache, right, draws.sample(range(PROMPTS), 3) if harm == "overflow" else ())
            if cache != "full":
                scale = 4 ** draws.randrange(4)
                sweep.diverge(cache, lambda number, scale=scale, draws=draws: scale * draws.uniform(0.8, 1.2))
            if harm == "stop":
                sweep.stop(cache, draws.randrange(PROMPTS))
            elif harm == "lose":
                edit_journal(sweep.folders[cache], list.pop)
            elif harm == "double":
                edit_journal(sweep.folders[cache], lambda turns: turns.__setitem__(5, turns[2]))
            elif harm == "uncompared" and cache != "full":
                (sweep.folders[cache] / "followed.jsonl").write_text("")
        results = harness.load(sweep.path)
        has_values = {"accuracy": len(results.finished.runs) > 1, "kl": results.finished.comparison["kl"].notna().any()}
        for metrics in results.run_metrics:
            metrics.save()  # as every command does, so that the views need not mark the answers again
        texts = (headline(results), results_html(results), harness.list_runs(sweep.path)["finding"].item())
        for metric in filter(has_values.get, named):
            first, *others = winners_of_views(sweep, results, texts, metric)
            assert others == [first] * len(others), (seed, metric, harmed)
            assert {harmed[cache] for cache in first} <= {"none", "uncompared"}, (seed, metric, harmed)
            named[metric].append(bool(first))
        chosen = harness.Results(sweep.path, bounds=read_bounds("kl=1000")).decision.query("is_chosen")["setting"]
        assert {harmed[cache] for cache in chosen} <= {"none", harmed["full"]} - {"stop", "lose", "double"}
    assert all(3 <= sum(found) <= len(found) - 3 for found in named.values()), named


def test_runs_that_shared_batches_have_no_times_in_their_rows(run):
    shared = run("sampling.temperature=0.5,1", "prompts.limit=2", "sampling.max_new_tokens=3")
    alone = run("sampling.temperature=0.5,1", "prompts.limit=2", "sampling.max_new_tokens=3", "runner.batch_size=2")
    for name in ("turns.csv", "summary.csv"):
        of_shared, of_alone = (
            pd.read_csv(results.path / name).filter(regex="^(ttft|latency|decode_tokens|peak_memory)")
            for results in (shared, alone)
        )
        assert (of_shared.shape[1] >= 4, of_shared.isna().all(axis=None), of_alone.notna().all(axis=None)) == (
            True,
            True,
            True,
        )


def test_compare_in_python_is_told_where_the_model_is_now(run, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    saved = run(
        f"model.name={model}", "cache=full,sink", "cache.budget=8", "prompts.limit=1", "sampling.max_new_tokens=3"
    )
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(harness.InputError, match="model"):
        harness.compare(saved.path)
    with pytest.raises(harness.InputError, match=r"takes only model\.name and model\.device, not seed"):
        harness.compare(saved.path, overrides={"seed": 1})
    assert harness.compare(saved.path, overrides={"model.name": moved}).comparison["kl"].item() > 0
