"""`runner.batch_size=max`, against the sizes that the caches really reach, on a clock whose truth is known."""

import json
import re

import pytest
import torch

import harness
from harness import InputError
from harness.engine.jobs import ForcedGeneration
from harness.engine.loop import Engine
from harness.providers.local import interleaving
from harness.views.tables import speed_display
from tests.internals import headline

SPEED = ("task=speed", "task.lengths=[40]", "task.repeats=1", "sampling.max_new_tokens=4")
MAX = (*SPEED, "runner.batch_size=max")


@pytest.fixture
def token_bytes(tiny_folder):
    config = json.loads((tiny_folder / "config.json").read_text())
    return 2 * 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]


@pytest.fixture
def row_peaks(monkeypatch):
    """The largest size of each cache of a trial, read after every step."""
    peaks = {}
    step = Engine.step

    def watched(engine):
        jobs = [job for job in engine._running if isinstance(job, ForcedGeneration) and job.context_tokens == 40]
        events = step(engine)
        peaks.update({job: max(peaks.get(job, 0), job.cache.peak_bytes) for job in jobs})
        return events

    monkeypatch.setattr(Engine, "step", watched)
    return peaks


def test_each_run_gets_the_most_rows_that_fit_at_each_length(run, clock, token_bytes):
    clock.cost = lambda feeds: 0.01
    memory = 5 * 43 * token_bytes
    caches = ("cache=full,sink,keydiff", "cache.budget=16", "task.lengths=[20,40]", "task.repeats=2")
    results = run(*MAX, *caches, f"runner.max_cache_memory={memory}B")
    table = results.speed
    # The full cache ends with three tokens of the answer, and KeyDiff reads the prompt whole.
    rows = [215 // tokens for tokens in (23, 43, 16, 16, 20, 40)]
    assert (table["batch_size"].tolist(), set(table["cache_memory_bytes"])) == (rows, {memory})
    assert results.turns.groupby(["cache", "meta.length"], sort=False)["batch_size"].max().tolist() == rows
    assert table["throughput_tokens_per_s"].tolist() == pytest.approx([100 * count for count in rows])
    assert table["throughput_ratio"].tolist()[2:] == pytest.approx([13 / 9, 13 / 5, 10 / 9, 5 / 5])
    assert "1,300.0 tokens a second with sink (13 rows), 500.0 with" in headline(results)
    assert "The first is 2.60 times the full cache's throughput." in headline(results)
    assert {"rows", "throughput ratio"} < set(speed_display(results).headings)
    assert not [caveat for caveat in results.caveats if "do not compare" in caveat]
    assert run(*MAX, f"runner.max_cache_memory={memory - 1}B").speed["batch_size"].tolist() == [4]


@pytest.mark.parametrize(
    "cache",
    [
        "cache=full cache.bits=4",
        "cache=sink cache.budget=48 cache.bits=2",
        "cache=h2o cache.budget=48 cache.bits=4 cache.schedule=every_token",
        "cache=snapkv cache.budget=36 cache.allocation=heads",
        "cache=recompute cache.budget=16",
        "cache=rkv cache.budget=44 cache.interval=8",
        "cache=keydiff cache.schedule=periodic cache.budget=44 cache.interval=8 cache.bits=4",
        "cache=keydiff cache.threshold=-0.3",
        "cache=keydiff cache.threshold=-0.4 cache.schedule=periodic cache.interval=16",
    ],
)
def test_the_rows_fit_and_one_more_would_not(run, row_peaks, token_bytes, cache):
    sweep = (*SPEED, *cache.split(), "sampling.max_new_tokens=36")
    memory = 330 * token_bytes
    (row,) = run(*sweep, "runner.batch_size=max", f"runner.max_cache_memory={memory}B").speed.to_dict("records")
    assert len(row_peaks) == row["batch_size"]
    assert row["batch_size"] * row["cache_bytes"] <= sum(row_peaks.values()) <= memory
    row_peaks.clear()
    run(*sweep, f"runner.batch_size={row['batch_size'] + 1}")
    assert sum(row_peaks.values()) > memory


def test_a_long_answer_peaks_at_its_length_or_at_the_budget_and_an_interval(run, token_bytes):
    sweep = ("task.lengths=[4]", "sampling.max_new_tokens=61", "cache=full,rkv", "cache.budget=12", "cache.interval=4")
    table = run(*MAX, *sweep, f"runner.max_cache_memory={130 * token_bytes}B").speed
    assert (table["cache_bytes"].tolist(), table["batch_size"].tolist()) == (
        [64 * token_bytes, 16 * token_bytes],
        [2, 8],
    )


@pytest.mark.parametrize("cache", ["cache=full", "cache=rkv cache.budget=16 cache.interval=2"])
def test_many_rows_read_their_prompts_in_waves_and_decode_together(run, clock, token_bytes, cache):
    steps = []
    clock.cost = lambda feeds: steps.append([len(feed.token_ids) for feed in feeds]) or 0.01
    peak = token_bytes * (43 if cache == "cache=full" else 40)
    (row,) = run(*MAX, *cache.split(), f"runner.max_cache_memory={70 * peak}B").speed.to_dict("records")
    assert steps[-7:] == [[39] * 32, [39] * 32, [39] * 6, *[[1] * 70] * 4]
    assert (row["cache_bytes"], row["ttft_s"]) == (peak, pytest.approx(0.04))
    assert row["throughput_tokens_per_s"] == pytest.approx(70 * 4 / 0.07)


def test_a_batch_that_does_not_fit_is_never_made_smaller(cli, clock, token_bytes, tmp_path):
    def cramped(feeds):
        if len(feeds) > 4:
            raise torch.OutOfMemoryError("CUDA")
        return 0.01

    clock.cost = cramped
    memory = f"runner.max_cache_memory={42 * token_bytes}B"
    status, _, notes = cli("-m", *MAX, "cache=full,sink", "cache.budget=8,16", memory)
    table = harness.load(tmp_path / "out").speed
    assert (status, table["status"].tolist()) == (0, ["no row fits", "out of memory", "measured"])
    assert table["batch_size"].tolist() == [0, 5, 2]
    assert re.search("no row of full fits.*cannot hold 5 rows of sink budget=8", " ".join(notes.split()))


def test_the_default_memory_is_one_for_all_and_stays_with_the_runs(run, stop_after, monkeypatch, tmp_path):
    free = 4_000_000
    monkeypatch.setattr(interleaving, "free_bytes", lambda device: free)
    out = f"out={tmp_path / 'out'}"
    sweep = (*MAX, "task.lengths=[20,40]", "cache=full,sink", "cache.budget=16", out)
    with stop_after(1):
        run(*sweep)
    (memory,) = harness.load(tmp_path / "out").speed["cache_memory_bytes"]
    assert 0 < memory < free / 2
    free *= 3
    run(*sweep)
    table = run(*sweep, "cache=window").speed
    assert (len(table), set(table["cache_memory_bytes"]), set(table["status"])) == (6, {memory}, {"measured"})
    assert table["batch_size"].tolist() == (memory // table["cache_bytes"]).tolist()
    assert harness.verify(tmp_path / "out", [f"out={tmp_path / 'again'}"]).verdict == "identical"
    assert harness.load(tmp_path / "again").speed["batch_size"].tolist() == table["batch_size"].tolist()
    assert run(*MAX).speed["cache_memory_bytes"].item() > memory


def test_a_cpu_says_beforehand_that_it_will_take_long(cli, clock, token_bytes):
    clock.cost = lambda feeds: 100
    _, _, notes = cli(*MAX, "task.repeats=2", f"runner.max_cache_memory={5 * 43 * token_bytes}B")
    assert "up to 5 rows, these trials may take a CPU about 0:16:40" in " ".join(notes.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("runner.batch_size=max",), "needs task=speed"),
        (("runner.max_cache_memory=1GB",), "goes with runner.batch_size=max"),
        ((*SPEED, "runner.batch_size=2", "runner.max_cache_memory=1GB"), "goes with runner.batch_size=max"),
        *(((*MAX, f"runner.max_cache_memory={size}"), "such as 40GB") for size in ("40", "0GB", "-1GB", "muchB")),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)


def test_a_method_that_counts_for_itself_is_planned_by_what_it_was_seen_to_hold(run, monkeypatch):
    planned = []
    monkeypatch.setattr(
        interleaving, "default_memory", lambda usable, trials: planned.extend(row for row, _ in trials) or 20_000
    )
    periodic = ("cache=keydiff", "cache.schedule=periodic", "cache.interval=8", "cache.threshold=2")
    run(*MAX, *periodic, "task.lengths=[4]", "sampling.max_new_tokens=60")
    assert [row.sizes.seen_tokens for row in planned] == [9]  # an interval and a token, of the 63 that it was fed
