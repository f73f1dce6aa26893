"""`compare --within`."""

import shutil

import pandas as pd
import pytest

import harness
from harness import InputError
from harness.views.tables import decision_display
from tests.driving import edit_journal, run_folder
from tests.internals import headline

pytestmark = pytest.mark.usefixtures("unrendered_charts", "no_table_files")

SWEEP = ("cache=full,sink", "prompts.conversation=continuous", "prompts.limit=3", "sampling.max_new_tokens=8")


@pytest.fixture(scope="module")
def saved(tiny_folder, tmp_path_factory):
    place = (f"model.name={tiny_folder}", "model.device=cpu", f"out={tmp_path_factory.mktemp('budgets')}")
    return harness.run([*place, *SWEEP, "cache.budget=8,64,160,2000", "runner.report=false"])


def chosen(results):
    return results.decision.query("is_chosen")["setting"].tolist()


@pytest.mark.usefixtures("no_page")
def test_the_smallest_cache_whose_whole_interval_is_within_is_chosen(saved):
    rows = saved.comparison.query("not tells_nothing").sort_values("cache.budget")
    assert len(rows) == 3
    for bound in (*rows["kl_high"] * 1.001, *rows["kl_high"] * 0.999, *rows["kl"]):
        expected = [f"sink budget={budget}" for budget in rows[rows["kl_high"] <= bound]["cache.budget"]]
        assert chosen(harness.compare(saved.path, within={"kl": bound})) == expected[:1]


def test_with_several_baselines_each_row_names_the_one_that_it_is_held_to(run):
    results = run(*SWEEP, "cache.budget=8", "template=tokenizer,raw")
    table = decision_display(harness.compare(results.path, within="kl=1000"))
    expected = {f"sink template={name} against full template={name}" for name in ("tokenizer", "raw")}
    assert {row[0].text for row in table.rows} == expected


def test_a_cache_that_evicted_nothing_is_not_the_answer(saved):
    results = harness.compare(saved.path, within="kl=1e-9")
    assert headline(results).startswith(
        "Against full, no cache is shown to stay within kl ≤ 1e-09. sink budget=2000 is not chosen, since it evicted"
    )
    assert "not put to the test" in results.decision["reason"].iloc[-1]


def test_a_baseline_whose_journal_has_lost_its_end_is_named_and_decides_nothing(saved, tmp_path):
    copy = harness.load(shutil.copytree(saved.path, tmp_path / "copy"))
    edit_journal(run_folder(copy, 0), list.pop)
    results = harness.compare(copy.path, within="kl=1000")
    assert set(results.decision["reason"]) == {"it or its baseline did not finish"}
    assert any(caveat.startswith("full: its journal stopped after 5 of 6 turns") for caveat in results.caveats)


@pytest.mark.parametrize(
    ("bounds", "is_within"),
    [
        (["top1_agreement=0%"], True),
        (["top1_agreement=100%"], False),
        (["top1_agreement<=100%"], True),
        (["mean_logprob=-1000"], True),
        (["length>=9"], False),
        (["kl=1000", "nll_delta=-1000"], False),
    ],
)
def test_any_column_or_metric_is_bounded_on_its_worse_side(saved, bounds, is_within):
    assert chosen(harness.compare(saved.path, within=bounds)) == ["sink budget=8"] * is_within


@pytest.mark.usefixtures("with_table_files")
def test_the_command_names_the_cache_and_what_it_saves(saved, cli, tmp_path):
    status, output, _ = cli("compare", saved.path, "--within", "kl=1000", f"out={tmp_path / 'choice'}")
    full, smallest = saved.summary["cache_bytes"][:2]
    words = " ".join(output.split())
    assert (status, "the smallest cache within kl ≤ 1000 is sink budget=8 (sinks=4)." in words) == (0, True)
    assert f"It saves {1 - smallest / full:.0%} of the cache memory" in words
    speed = saved.comparison.iloc[0]
    assert ("times as fast" in words) == (not speed["decode_speed_ratio_low"] <= 1 <= speed["decode_speed_ratio_high"])
    assert pd.read_csv(tmp_path / "choice" / "decision.csv")["is_chosen"].tolist() == [True, False, False, False]
    assert "--within &#39;kl&lt;=1000&#39;" in (tmp_path / "choice" / "report.html").read_text()


def test_one_lucky_seed_or_a_figure_without_an_interval_decides_nothing(run):
    seeds = run(*SWEEP, "cache=full,random", "cache.budget=32", "cache.seed=0,1", "runner.compare=true")
    low, high = sorted(seeds.comparison["kl_high"])
    assert [chosen(harness.compare(seeds.path, within={"kl": kl})) for kl in ((low + high) / 2, high)] == [
        [],
        ["random"],
    ]
    assert "too little data" in harness.compare(seeds.path, within="length=0").decision["reason"].item()


@pytest.mark.parametrize(
    ("bound", "message"),
    [
        ("kl", "NAME=NUMBER"),
        ("kl=0,02", "NAME=NUMBER"),
        ("kl=nan", "NAME=NUMBER"),
        ("top1_agrement=0.9", "top1_agreement"),
        ("top1_agreement=95", "Write 0.95 or 95%"),
        ("accuracy=0.5", "needs references"),
    ],
)
def test_a_bound_that_cannot_be_applied_is_refused(saved, bound, message):
    with pytest.raises(InputError, match=message):
        harness.compare(saved.path, within=bound)


def test_a_slower_cache_is_called_slower_and_loses_to_a_faster_one_of_its_size(run, clock):
    clock.cost = lambda feeds: 0.01 + 0.01 * (feeds[0].cache.retention.budget == 16) + 1e-3 * len(feeds[0].token_ids)
    saved = run(*SWEEP, "cache=full,recompute,sink", "cache.budget=16", "runner.batch_size=1")
    results = harness.compare(saved.path, within="kl=1000")
    assert (chosen(results), "takes 91% longer for each token" in headline(results)) == (["sink"], True)
