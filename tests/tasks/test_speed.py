"""`task=speed`, on a clock whose truth is known."""

import shutil

import pandas as pd
import pytest
import torch

import harness
from harness import InputError
from harness.providers.local import interleaving
from harness.views.tables import speed_display
from tests.driving import edit_journal, run_folder
from tests.internals import headline
from tests.models import save, tiny_model

SPEED = ("task=speed", "task.lengths=[16,48]", "task.repeats=2", "sampling.max_new_tokens=4")


def by_tokens(feeds):
    """A millisecond for each token that is fed, and a tenth of one for each that is held."""
    return sum(1e-3 * len(feed.token_ids) + 1e-4 * feed.cache.tokens for feed in feeds)


def test_the_table_has_each_run_s_times_and_memory_at_each_length(run, clock):
    clock.cost = by_tokens
    results = run(*SPEED, "cache=full,sink", "cache.budget=8", "runner.batch_size=1,3")
    assert len(results.speed) == 8
    token_bytes = results.speed["cache_bytes"].min() // 8
    for row in results.speed.to_dict("records"):
        rows, length = row["runner.batch_size"], row["context_tokens"]
        held = [length, length + 1, length + 2] if row["cache"] == "full" else [8] * 3
        decoding = rows * sum(1e-3 + 1e-4 * tokens for tokens in held)
        assert (row["ttft_s"], row["token_s"]) == pytest.approx((rows * length * 1e-3, decoding / 3))
        assert row["throughput_tokens_per_s"] == pytest.approx(4 * rows / (row["ttft_s"] + decoding))
        assert (row["token_s_low"], row["token_s_high"]) == pytest.approx((row["token_s"],) * 2)
        assert row["cache_bytes"] == token_bytes * (length + 3 if row["cache"] == "full" else 8)
        assert (row["batch_size"], row["repeats"], row["peak_memory_bytes"] > 0) == (rows, 2, True)
    assert pd.read_csv(results.path / "speed.csv")["token_s"].tolist() == pytest.approx(list(results.speed["token_s"]))


def test_runs_take_turns_on_the_same_tokens_and_every_second_repeat_goes_backwards(run, clock):
    prompts = []

    def watching(feeds):
        if len(feeds[0].token_ids) in (17, 41):
            prompts.append((len(feeds[0].token_ids), feeds[0].cache.retention.budget == 8, tuple(feeds[0].token_ids)))
        return 0.01

    clock.cost = watching
    run(*SPEED, "task.lengths=[17,41]", "cache=full,sink", "cache.budget=8")
    forwards = [(17, False), (17, True), (41, False), (41, True)]
    assert [prompt[:2] for prompt in prompts] == forwards + forwards[::-1]
    assert len({prompt[2] for prompt in prompts}) == 2


def test_a_length_that_does_not_fit_is_recorded_and_the_rest_go_on(run, clock, tmp_path):
    def cramped(feeds):
        if feeds[0].cache.tokens > 40:
            raise torch.OutOfMemoryError("CUDA")
        return 0.01

    clock.cost = cramped
    model = save(tmp_path / "short", tiny_model(max_position_embeddings=64))
    results = run(*SPEED, f"model.name={model}", "task.lengths=[100,48,16]", "cache=full,sink", "cache.budget=8")
    assert results.summary["status"].tolist() == ["done", "done"]
    assert results.speed["status"].tolist() == ["measured", "out of memory", "past the context", *["measured"] * 3]
    assert results.speed["token_s"].notna().tolist() == [True, False, False, True, True, True]


def test_a_cpu_does_not_try_what_its_memory_cannot_hold(run, monkeypatch):
    monkeypatch.setattr(interleaving, "free_bytes", lambda device: 1000)
    assert set(run(*SPEED).speed["status"]) == {"out of memory"}


def test_a_stopped_sweep_goes_on_and_verifies(run, stop_after, tmp_path):
    sweep = (*SPEED, "cache=full,recompute", "cache.budget=8", f"out={tmp_path / 'out'}")
    with stop_after(3):
        run(*sweep)
    before = harness.load(tmp_path / "out").turns
    results = run(*sweep)
    assert (len(before), results.speed["repeats"].tolist()) == (3, [2] * 4)
    assert set(before["ttft_s"]) < set(results.turns["ttft_s"])
    assert harness.verify(results.path, [f"out={tmp_path / 'again'}"]).verdict == "identical"


@pytest.mark.parametrize("setting", ["model.kernels=auto", "model.kernels=torch", "model.load_8bit=true"])
def test_random_weights_need_only_a_config(run, tiny_folder, tmp_path, setting):
    (tmp_path / "bare").mkdir()
    shutil.copy(tiny_folder / "config.json", tmp_path / "bare")
    real = run(*SPEED, setting)
    random = run(*SPEED, setting, f"model.name={tmp_path / 'bare'}", "model.random_weights=true")
    same = ["status", "weights_bytes", "compute_path", "cache_bytes", "guarded_tokens"]
    assert random.summary[same].equals(real.summary[same])


def test_the_experiment_prints_a_table_and_draws_its_figures(cli, tmp_path):
    sweep = ("experiment=speed", *SPEED[1:], "cache.budget=8,12", "runner.batch_size=1,2", "runner.report=true")
    status, output, _ = cli(*sweep)
    assert (status, "Speed by context length" in output, "After 48 tokens" in output) == (0, True, True)
    figures = {path.stem for path in (tmp_path / "out" / "figures").glob("*.pdf")}
    assert figures == {"speed_by_context", "speed_by_batch_size", "speed_by_budget"}
    assert "no answers to compare" in cli("compare", tmp_path / "out")[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*SPEED, "task.lengths=[8,8]"), "names a length twice"),
        ((*SPEED, "task.lengths=[]"), "task.lengths"),
        ((*SPEED, "task.repeats=0"), "task.repeats"),
        ((*SPEED, "sampling.max_new_tokens=1"), "at least 2"),
        ((*SPEED, "cache=rkv", "cache.interval=3"), "none of the compressions.*at least 5"),
        ((*SPEED, "sampling.num_beams=2"), "sampling.num_beams does not apply"),
        ((*SPEED, "sampling.suppress_tokens=[999999]"), "sampling.suppress_tokens has 999999"),
        ((*SPEED, "prompts.limit=2"), "feeds random tokens"),
        (("model.random_weights=true",), "use task=speed"),
    ],
)
def test_what_would_be_ignored_or_mean_nothing_is_refused(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)


def test_a_first_step_counts_unless_its_journal_says_that_it_ran_without_its_cuda_graph(run, clock):
    clock.cost = lambda feeds: 0.03 if feeds[0].cache.length in (16, 48) else 0.01
    results = run(*SPEED)
    assert (results.speed["token_s"] > 0.011).all()

    def mark(turns):
        for turn in turns:
            turn["measures"]["capturing_tokens"] = [1]

    edit_journal(run_folder(results), mark)
    table = harness.load(results.path).speed
    assert table["token_s"].tolist() == pytest.approx([0.01, 0.01])
    assert table["throughput_tokens_per_s"].tolist() == pytest.approx([100, 100])


@pytest.mark.parametrize("new_tokens", [10, 17, 18, 23])
def test_a_periodic_cache_s_step_holds_its_share_of_a_compression(run, clock, new_tokens):
    # It holds its budget and a whole interval only as it is about to compress.
    clock.cost = lambda feeds: 0.01 + 0.8 * (feeds[0].cache.evicted == feeds[0].cache.length - 24)
    sweep = ("task.lengths=[16]", "cache=rkv", "cache.budget=16", "cache.interval=8")
    (token_s,) = run(*SPEED, *sweep, f"sampling.max_new_tokens={new_tokens}").speed["token_s"]
    assert token_s == pytest.approx(0.01 + 0.1 * (new_tokens - 2) / (new_tokens - 1))


def test_runs_that_were_timed_apart_are_not_said_to_have_taken_turns(run, tmp_path):
    together = run(*SPEED, "cache=full,sink", f"out={tmp_path / 'out'}")
    assert "The runs took turns." in speed_display(together).caption
    apart = run(*SPEED, "cache=window", f"out={tmp_path / 'out'}")
    assert "not timed together" in speed_display(apart).caption
    assert [any("not all timed in turns" in note for note in one.caveats) for one in (together, apart)] == [False, True]


def test_the_headline_says_when_the_times_cannot_be_told_apart(run, clock):
    sweep = ("task=speed", "task.lengths=[24]", "task.repeats=3", "sampling.max_new_tokens=3", "cache=full,sink")
    assert "do not tell these apart" in headline(run(*sweep))
    clock.cost = lambda feeds: 0.01 if feeds[0].cache.retention.is_plain else 0.02
    assert "10.0 ms with full and 20.0 ms with sink. " in headline(run(*sweep))
