"""Paired timing, throughput and the busy machine, on a clock whose truth is known."""

import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import harness
from harness import contention
from harness.cli import main
from harness.contention import Contention, ContentionMeter
from harness.engine import paired_timing
from harness.engine.loaded_model import ModelSlot
from harness.providers.local import forcing_memory, timing_plan
from harness.providers.local import paired_timing as pair_timer
from harness.providers.local.sides import SavedSides
from harness.providers.local.teacher_forcing import TeacherForcingPass
from harness.runner.observer import Silence
from harness.views.tables import comparison_notes
from tests.driving import journal, run_folder, write_prompts
from tests.internals import headline, recorder

pytestmark = pytest.mark.usefixtures("unrendered_charts", "no_table_files", "no_page")

TALK = ("prompts.limit=3", "sampling.max_new_tokens=12", "sampling.min_new_tokens=12", "cache.budget=16")
TIMED = (*TALK, "runner.compare=true")
PLANNED = [
    (module, name, getattr(module, name))
    for module, name in (
        (timing_plan, "_LAP_STEPS"),
        (timing_plan, "_LEAST_S"),
        (pair_timer, "_PRECISION"),
        (pair_timer, "_MOST_WAITED"),
    )
]


def evicts(feeds):
    return feeds[0].cache.retention.budget == 16


def is_timed_batch(feeds):
    """The checks at load decode too, but have no prompts."""
    return len(feeds) > 1 and all(len(feed.token_ids) == 1 and feed.cache.prompts for feed in feeds)


def interval_of(results):
    (row,) = results.comparison.to_dict("records")
    return [row[f"decode_speed_ratio{end}"] for end in ("_low", "", "_high")]


def laps_of(results, number=1):
    (timing,) = json.loads((run_folder(results, number) / "timings.json").read_text()).values()
    return timing["laps"]


@pytest.fixture
def whole_timings(monkeypatch):
    """The times that users get, which the other tests cut short."""
    for planned in PLANNED:
        monkeypatch.setattr(*planned)


@pytest.mark.parametrize("slowdown", [1, 1.1])
def test_the_ratio_is_the_caches_own_while_the_machine_drifts_and_stalls(
    run, clock, monkeypatch, whole_timings, slowdown
):
    draws = np.random.default_rng(0)
    saved = run("cache=full,sink", *TALK, "runner.batch_size=1")
    passes = iter(range(10**6))
    waits = []

    def cost(feeds):
        is_decoding = feeds[0].stop == len(feeds[0].stream)
        load = 1 + (is_decoding and next(passes) // 70 % 2)
        seconds = 0.01 * load * draws.lognormal(0, 0.02) * (slowdown if evicts(feeds) else 1)
        waits.append(3 * seconds if draws.random() < 0.1 else 0)
        return seconds + waits[-1]

    clock.cost = cost
    monkeypatch.setattr(paired_timing, "waited_seconds", lambda: sum(waits))
    low, ratio, high = interval_of(harness.compare(saved.path))
    assert ratio == pytest.approx(1 / slowdown, rel=0.015)
    assert 0.97 / slowdown < low <= 1 / slowdown <= high < 1.03 / slowdown


@pytest.mark.parametrize("counts_calls", [False, True])
@pytest.mark.parametrize("period", [4, 16, 32])
def test_work_that_a_cache_does_every_few_steps_counts(run, clock, whole_timings, period, counts_calls):
    saved = run("cache=full,sink", *TALK, "runner.batch_size=1")
    calls = itertools.count()

    def cost(feeds):
        step = next(calls) if counts_calls and evicts(feeds) else feeds[0].cache.length
        return 0.01 + 0.01 * period * (evicts(feeds) and step % period == 0)

    clock.cost = cost
    assert interval_of(harness.compare(saved.path)) == pytest.approx([0.5] * 3)


@pytest.mark.parametrize(("spread", "is_precise"), [(0.2, True), (1.5, False)])
def test_timing_goes_on_until_it_is_within_five_percent_or_twenty_seconds_have_passed(
    run, clock, whole_timings, spread, is_precise
):
    saved = run("cache=full,sink", *TALK, "runner.batch_size=1")
    draws = np.random.default_rng(0)
    clock.cost = lambda feeds: 0.01 * draws.lognormal(0, spread)
    started = clock.now
    results = harness.compare(saved.path)
    low, ratio, high = interval_of(results)
    assert high <= 1.05 * ratio if is_precise else 10 < clock.now - started < 22
    assert (len(laps_of(results)) > 4, high <= 1.05 * ratio) == (True, is_precise)
    assert ("times as fast" in headline(results)) == (not low <= 1 <= high)


def test_snapshots_that_memory_cannot_hold_are_timed_as_they_come(run, clock, monkeypatch, whole_timings):
    saved = run("cache=full,sink", *TALK, "runner.batch_size=1")
    monkeypatch.setattr(forcing_memory, "_FOR_SNAPSHOTS", 0)
    clock.cost = lambda feeds: 0.02 if evicts(feeds) else 0.01
    assert interval_of(harness.compare(saved.path)) == pytest.approx([0.5] * 3)


def test_a_run_s_own_clock_has_no_say(run, clock):
    clock.cost = lambda feeds: 0.03 if evicts(feeds) else 0.01
    saved = run("cache=full,sink", *TALK, "runner.batch_size=1")
    assert saved.summary["decode_tokens_per_s"].tolist() == pytest.approx([100, 100 / 3])
    assert saved.comparison["decode_speed_ratio"].isna().all()
    assert "The speed ratio is missing for 1 of the compared runs. The command `compare` measures it." in saved.caveats
    clock.cost = lambda feeds: 0.01
    assert interval_of(harness.compare(saved.path)) == pytest.approx([1, 1, 1])
    assert interval_of(harness.load(saved.path)) == pytest.approx([1, 1, 1])


def test_both_caches_decode_the_baseline_s_tokens_in_turns_at_the_run_s_batch_size(run, clock):
    saved = run("cache=full,sink", *TALK, "runner.batch_size=2")
    steps = []

    def watching(feeds):
        if is_timed_batch(feeds):
            steps.append((evicts(feeds), [(feed.cache.length, *feed.token_ids) for feed in feeds]))
        return 0.01

    clock.cost = watching
    (row,) = harness.compare(saved.path).comparison.to_dict("records")
    assert (row["timed_batch_size"], len(steps) > 2 * row["timed_steps"]) == (2, True)
    firsts, seconds = steps[::2], steps[1::2]
    assert all(one[0] != other[0] and one[1] == other[1] for one, other in zip(firsts, seconds, strict=True))
    assert np.mean([is_sink for is_sink, _ in firsts]) == pytest.approx(0.5, abs=0.1)
    streams = [turn["context"] + turn["response_ids"] for turn in journal(saved, 0)]
    assert set(steps[0][1]) <= {pair for stream in streams for pair in enumerate(stream)}


def test_every_strategy_and_quantised_cache_gets_a_ratio(run, clock):
    sweep = (*TIMED, "prompts.limit=1", "sampling.max_new_tokens=4", "sampling.min_new_tokens=4")
    for caches, count in ((["cache=glob(*)"], 13), (["cache=full,sink", "cache.bits=null,4"], 3)):
        assert run(*caches, *sweep).comparison["decode_speed_ratio"].tolist() == pytest.approx([1] * count)


def test_runs_that_shared_batches_are_timed_at_the_size_that_each_has_alone(run, clock):
    clock.cost = lambda feeds: 0.01 if evicts(feeds) else 0.02
    results = run("cache=full,sink", "sampling.temperature=1", "seed=0,1", *TIMED)
    assert results.summary["shared_batch"].all()
    assert results.summary["throughput_tokens_per_s"].isna().all()
    assert results.comparison["decode_speed_ratio"].tolist() == pytest.approx([2, 2])
    assert results.comparison["timed_batch_size"].tolist() == [3, 3]


def test_ratios_from_batches_of_different_sizes_name_no_winner(run, clock):
    saved = run("cache=full,sink,window", *TALK, "runner.batch_size=2")

    def cramped(feeds):
        if is_timed_batch(feeds) and feeds[0].cache.retention.sinks:
            raise torch.OutOfMemoryError("CUDA")
        return 0.005 if feeds[0].cache.retention.sinks else 0.01

    clock.cost = cramped
    results = harness.compare(saved.path)
    assert results.comparison["timed_batch_size"].tolist() == [1, 2]
    assert any("The speed ratios are for batches of 1 to 2" in caveat for caveat in results.caveats)
    contenders = results.standings.contenders("decode_speed_ratio")
    verdict = results.standings.verdict_by_intervals("decode_speed_ratio", contenders, lowest_first=False)
    assert verdict.objection == "the runs were timed in batches of different sizes"


@pytest.mark.usefixtures("with_page")
def test_a_batch_that_does_not_fit_twice_is_halved_and_named(run, clock):
    saved = run("cache=full,sink", *TALK, "runner.batch_size=3")

    def cramped(feeds):
        if is_timed_batch(feeds):
            raise torch.OutOfMemoryError("CUDA")
        return 0.01

    clock.cost = cramped
    results = harness.compare(saved.path)
    assert results.comparison["timed_batch_size"].item() == 1
    assert any("is for batches of 1, since two batches of 3 did not fit" in caveat for caveat in results.caveats)


@pytest.mark.parametrize(("sweep_s", "timed"), [(1, 0), (150, 1), (300, 2), (600, 2)])
def test_timing_keeps_to_its_share_and_leaves_the_rest_to_compare(run, clock, whole_timings, sweep_s, timed):
    draws = np.random.default_rng(0)
    clock.cost = lambda feeds: 0.5 * draws.lognormal(0, 0.3)
    saved = run("cache=full,sink,window", *TALK, "runner.batch_size=1")
    forcing = TeacherForcingPass(ModelSlot(print), Silence(), SavedSides())
    forcing.run(saved.pairs, None)
    started = clock.now
    forcing.run(saved.pairs, timing_plan.Allowance(sweep_s))
    spent = clock.now - started
    assert harness.load(saved.path).comparison["decode_speed_ratio"].notna().sum() == timed
    assert 0.1 * sweep_s * bool(timed) <= spent <= 0.3 * sweep_s


def test_methods_that_only_pick_a_prompt_s_tokens_share_a_timing_for_each_size(run, clock):
    draws = np.random.default_rng(0)
    clock.cost = lambda feeds: 0.01 * draws.lognormal(0, 0.3)
    caches = ("cache=full,keydiff,knorm,h2o", "cache.ratio=0.25,0.5", "cache.schedule=after_prompt")
    results = run(*caches, *TALK[1:3], "prompts.limit=1", "runner.compare=true")
    assert any("share one timing" in note for note in comparison_notes(results))
    alike = (
        results.comparison.groupby("decode_speed_ratio")[["cache", "cache.ratio"]].agg(frozenset).to_numpy().tolist()
    )
    methods = ({"keydiff", "knorm"}, {"h2o"})  # H2O goes on adding up attention
    assert set(map(tuple, alike)) == {(frozenset(names), frozenset([r])) for names in methods for r in (0.25, 0.5)}


@pytest.mark.usefixtures("with_table_files", "with_page")
def test_a_released_folder_has_no_ratio_until_compare_measures_one(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "formats" / "1", tmp_path / "1"))
    folder = Path("results")
    before = harness.load(folder).comparison
    assert main(["compare", str(folder), "model.name=model"]) == 0
    after = harness.load(folder).comparison
    assert (before["decode_speed_ratio"].isna().all(), after["decode_speed_ratio"].notna().any()) == (True, True)
    assert after["kl"].dropna().tolist()[:1] == before["kl"].dropna().tolist()[:1]


def test_a_damaged_timing_is_made_again(run, clock):
    saved = run("cache=full,sink", *TIMED)
    (run_folder(saved, 1) / "timings.json").write_text('{"a": ')
    assert harness.load(saved.path).comparison["decode_speed_ratio"].isna().all()
    assert harness.compare(saved.path).comparison["decode_speed_ratio"].item() == pytest.approx(1)
    assert laps_of(saved)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_throughput_is_all_the_tokens_over_all_the_steps(run, clock, monkeypatch, batch_size):
    begin = recorder.RunRecorder.begin
    monkeypatch.setattr(recorder.RunRecorder, "begin", lambda *given: setattr(clock, "now", 0.0) or begin(*given))
    (row,) = run(*TALK[:3], f"runner.batch_size={batch_size}").summary.to_dict("records")
    assert row["throughput_tokens_per_s"] == pytest.approx(72 / clock.now)
    assert row["decode_tokens_per_s"] == pytest.approx(100)


@pytest.mark.usefixtures("with_page")
def test_throughput_is_shown_only_for_batches(cli, tmp_path):
    for batch_size in (1, 2):
        out = tmp_path / str(batch_size)
        _, output, _ = cli(*TALK[:3], f"runner.batch_size={batch_size}", "runner.report=true", f"out={out}")
        shown = ["Throughput is" in text for text in (output, (out / "report.html").read_text())]
        assert shown == [batch_size > 1] * 2


@pytest.mark.usefixtures("with_page")
def test_a_busy_machine_is_named_beside_the_run_s_own_times(cli, monkeypatch, tmp_path):
    readings = iter([Contention(10.0, 0.1), Contention(10.0, 4.0)])
    monkeypatch.setattr(recorder, "ContentionMeter", lambda: SimpleNamespace(read=lambda: next(readings)))
    given = ("-m", "cache=full,sink", *TALK, "runner.batch_size=1", "runner.report=true")
    _, output, notes = cli(*given, "--verbose")
    assert "was busy" not in "".join(cli(*given)[1:])  # the short form has no run's own times
    assert ("sink (busy machine)" in output, "full (busy machine)" in output) == (True, False)
    assert "The machine was busy during sink: it waited for a core during 40% of its time." in " ".join(notes.split())
    assert harness.load(tmp_path / "out").summary["disturbed_share"].tolist() == [0.01, 0.4]
    assert "busy machine" in (tmp_path / "out" / "report.html").read_text()


def test_the_meter_sums_its_threads_waits_and_the_hypervisor_s_share(monkeypatch, tmp_path):
    def set_state(seconds, waits, user, steal):
        for thread, wait in waits.items():
            (tmp_path / thread).mkdir(exist_ok=True)
            (tmp_path / thread / "schedstat").write_text(f"5 {int(wait * 1e9)} 7\n")
        monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: seconds))
        monkeypatch.setattr(contention.psutil, "cpu_times", lambda: SimpleNamespace(user=user, system=0, steal=steal))

    monkeypatch.setattr(contention, "_THREADS", tmp_path)
    assert ContentionMeter().read() is None
    set_state(100, {"1": 3}, user=50, steal=5)
    meter = ContentionMeter()
    set_state(110, {"1": 4, "2": 0.5}, user=68, steal=7)
    assert meter.read() == pytest.approx((10, 1.5 + 1))


def test_memory_that_others_hold_on_a_gpu_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 20 * 10**9)
    for free, foreign in ((59, 0), (30, 30)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free * 10**9, 80 * 10**9))
        assert contention.foreign_gpu_bytes(torch.device("cuda")) == foreign * 10**9


@pytest.mark.parametrize("batch_size", [1, 24])
def test_the_rare_steps_that_close_a_group_count_for_their_share(run, clock, batch_size):
    clock.cost = lambda feeds: 0.01 + 0.01 * any(feed.cache.has_group_to_close for feed in feeds)
    lengths = (f"sampling.{end}_new_tokens=65" for end in ("min", "max"))
    batch = (f"prompts.limit={batch_size}", f"runner.batch_size={batch_size}")
    results = run("cache.bits=null,4", "prompts=reading", *batch, *lengths, "runner.compare=true")
    exact, quantised = results.summary["decode_tokens_per_s"]  # this clock has no drift
    tolerance = 0.001 if batch_size == 1 else 0.06  # how the rows of one batch fall is a matter of chance
    assert interval_of(results)[1] == pytest.approx(quantised / exact, rel=tolerance)
    assert quantised < 0.98 * exact


@pytest.mark.usefixtures("with_page")
def test_a_timing_for_which_memory_ran_out_is_named_and_tried_again(run, clock, capsys, monkeypatch):
    saved = run("cache=full,sink", *TALK, "runner.batch_size=1")

    def cramped(*arguments, **named):
        raise torch.OutOfMemoryError("CUDA")

    with monkeypatch.context() as patch:
        patch.setattr(pair_timer, "time_lap", cramped)
        assert any("speed ratio is missing" in caveat for caveat in harness.compare(saved.path).caveats)
    assert "memory ran out while sink was being timed" in capsys.readouterr().err
    assert interval_of(harness.compare(saved.path)) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(("lengths", "fewest"), [((9, 9, 9, 9), 1), ((1, 1, 1, 30), 3)])
def test_few_conversations_stand_for_all_only_if_they_are_as_long(run, tmp_path, lengths, fewest):
    texts = ([f"Tide {number} came in. " * length] for number, length in enumerate(lengths))
    prompts = write_prompts(tmp_path / "p.jsonl", *texts)
    (baseline,) = run(f"prompts.path={prompts}", *TALK[1:3]).runs
    usual = np.mean([place.position for place in timing_plan.places_of(baseline)])
    for sample in timing_plan._samples(baseline).values():
        timed = timing_plan.places_of(baseline, only=sample)
        assert np.mean([place.position for place in timed]) == pytest.approx(usual, rel=0.12)
        assert len({place.conversation for place in timed}) >= fewest
    assert fewest > 1 or len(timed) == 12 == 12 * len(sample)


def test_the_plan_knows_a_step_and_a_token_from_a_batch_of_questions_on_one_context(run, clock, tmp_path):
    clock.cost = lambda feeds: 0.01 + 0.002 * sum(len(feed.token_ids) for feed in feeds if len(feed.token_ids) > 1)
    records = ({"context": "The tide came in. " * 30, "question": f"Why {number}?"} for number in range(8))
    (baseline,) = run(f"prompts.path={write_prompts(tmp_path / 'p.jsonl', *records)}", *TALK[1:3]).runs
    assert timing_plan._usual_step_s(baseline) == pytest.approx(0.01)
    assert timing_plan._token_s(baseline) == pytest.approx(0.002, rel=0.2)
