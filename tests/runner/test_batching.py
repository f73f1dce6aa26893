"""Runs that share batches and prefill, and the size of those batches."""

import contextlib
import errno
import json

import pytest
import torch

from harness import devices as memory
from harness.analysis.intervals import Estimate
from harness.analysis.standings import Contender
from harness.engine import loaded_model
from harness.providers.local import memory as batch_size
from tests.driving import edit_journal, journal, manifest, run_folder, tokens_by_turn, write_prompts
from tests.internals import PackedBackend, Sampler
from tests.models import save, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

SWEEP = (
    *("template=auto,vicuna", "sampling.temperature=0,0.7,1.0", "sampling.top_p=0.8,0.95", "seed=0,1"),
    *("prompts.limit=4", "sampling.max_new_tokens=6"),
)
SMALL = ("sampling=nucleus", "seed=0,1,2", "prompts.limit=3", "sampling.max_new_tokens=4")
SYSTEM = "template.system='You answer every question briefly, kindly and in plain words.'"


def test_twenty_four_cells_make_eighteen_runs_with_one_load_and_one_table(run, loads, capsys):
    results = run(*SWEEP)
    assert (len(results.summary), len(loads), len(results.turns)) == (18, 1, 18 * 8)
    assert results.turns["shared_batch"].all()
    assert "24 cells make 18 runs" in capsys.readouterr().err
    alone = run(*SWEEP, "runner.batch_size=2")
    assert tokens_by_turn(results) == tokens_by_turn(alone)
    assert not alone.turns[["shared_batch", "shared_prefill_tokens"]].any(axis=None)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", "cache=sink cache.budget=12 runner.chunk_size=1"),
        ("llama", "cache=window,recompute cache.budget=12 template.history=render"),
        ("mistral", "cache=sink cache.budget=7 sampling.samples=1,2"),
        ("falcon", "cache=full"),
        ("mamba", "cache=full"),
    ],
)
def test_sharing_changes_no_token_loss_or_count(run, tmp_path, architecture, overrides):
    name = f"model.name={save(tmp_path / 'm', tiny_model(architecture))}"
    common = (*SMALL, "seed=0,1", "prompts.limit=2", SYSTEM, name, *overrides.split())
    shared, alone = run(*common), run(*common, "runner.batch_size=1")
    assert shared.turns["shared_prefill_tokens"].any()
    assert tokens_by_turn(shared) == tokens_by_turn(alone)
    assert shared.tokens["nll"].tolist() == pytest.approx(alone.tokens["nll"].tolist(), abs=1e-3)
    counts = ["prefill_tokens", "cache_tokens", "cache_bytes", "evicted_tokens"]
    assert shared.turns[counts].equals(alone.turns[counts])


@pytest.mark.parametrize("largest", [32, 2])
def test_each_prompt_and_the_system_prompt_are_encoded_once(run, fed, tmp_path, monkeypatch, largest):
    monkeypatch.setitem(batch_size.LARGEST_AUTO_BATCH, "cpu", largest)
    path = write_prompts(tmp_path / "p.jsonl", ["Why is it dark?"], ["Name a fish."], ["Count to ten."])
    results = run(*SMALL, SYSTEM, f"prompts.path={path}")
    contexts = [turn["context"] for turn in journal(results)]
    opening = next(index for index, ids in enumerate(zip(*contexts, strict=False)) if len(set(ids)) > 1)
    assert opening > 20
    # Each conversation feeds its prompt's last token, and all but the last token of its answer.
    once = opening + sum(len(context) - 1 - opening for context in contexts)
    assert sum(map(sum, fed)) == once + results.turns["response_tokens"].sum()
    assert results.turns["batch_size"].max() == min(9, largest)


def test_caches_never_share_and_each_gets_the_batch_that_it_can_hold(run, monkeypatch):
    common = (
        "cache=full,sink",
        "cache.budget=8",
        "prompts.limit=12",
        "sampling.max_new_tokens=1",
        "runner.chunk_size=8",
    )
    monkeypatch.setattr(batch_size, "free_bytes", lambda device: 2_000_000)
    results = run(*common)
    sizes = results.turns.groupby("cache")["batch_size"].max()
    assert 1 < sizes["full"] < sizes["sink"]
    assert not results.turns["shared_batch"].any()
    assert any(f"use runner.batch_size={sizes['full']:.0f}." in caveat for caveat in results.caveats)
    full, sink = (Contender(name, [run.run_id], Estimate(1.0)) for name, run in zip("ab", results.runs, strict=True))
    for name, objection in (("peak_memory_bytes", "the runs had batches of different sizes"), ("cache_bytes", None)):
        assert results.standings.verdict_by_intervals(name, [sink, full], lowest_first=True).objection == objection
    monkeypatch.setattr(batch_size, "free_bytes", lambda device: 1)
    assert set(run(*common, "prompts.limit=2").turns["batch_size"]) == {1}


def test_a_container_s_memory_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.free_bytes(torch.device("cpu")) > 1_000_000
    (tmp_path / "job" / "memory.max").write_text("1000000\n")
    assert memory.free_bytes(torch.device("cpu")) < 1_000_000


def exhaust_the_cpu():
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_a_gpu():
    raise torch.OutOfMemoryError("CUDA")


def exhaust_the_pages():
    raise OSError(errno.ENOMEM, "Cannot allocate memory")


@pytest.mark.parametrize("exhaust", [exhaust_the_cpu, exhaust_a_gpu, exhaust_the_pages])
def test_auto_backs_off_when_memory_runs_out_and_a_number_does_not(run, monkeypatch, exhaust):
    expected, forward = tokens_by_turn(run(*SMALL)), PackedBackend.forward

    def cramped(self, feeds):
        logits = forward(self, feeds)
        if len(feeds) > 2 and max(feed.stop for feed in feeds) > 60:  # in the second turns
            exhaust()
        return logits

    monkeypatch.setattr(PackedBackend, "forward", cramped)
    results = run(*SMALL)
    assert tokens_by_turn(results) == expected
    assert manifest(results)["batch_limit"] == 2
    assert not any("held some batches" in caveat for caveat in results.caveats)  # shared batches have no times
    fixed = run(*SMALL, "seed=0", "runner.batch_size=3").summary
    assert (fixed["status"].item(), "Lower runner.batch_size" in fixed["error"].item()) == ("failed", True)


def test_a_group_that_backs_off_leaves_the_next_its_own_batch(run, monkeypatch):
    forward = PackedBackend.forward

    def cramped(self, feeds):
        if len(feeds) > 2 and feeds[0].cache.retention.is_plain:
            exhaust_a_gpu()
        return forward(self, feeds)

    monkeypatch.setattr(PackedBackend, "forward", cramped)
    results = run("cache=full,sink", "cache.budget=8", "prompts.limit=4", "sampling.max_new_tokens=1")
    assert results.turns.groupby("cache")["batch_size"].max().to_dict() == {"full": 2, "sink": 4}


def test_a_run_goes_on_without_its_reservation_when_memory_runs_out(run, monkeypatch):
    sweep, reservations = (*SMALL, "seed=0", "runner.batch_size=1"), []
    expected = tokens_by_turn(run(*sweep))

    @contextlib.contextmanager
    def too_much(self, retention, rows, tokens):
        reservations.append(rows)
        yield exhaust_a_gpu()

    monkeypatch.setattr(loaded_model, "has_graphs", lambda backend: True)
    monkeypatch.setattr(PackedBackend, "reserving", too_much)
    assert (tokens_by_turn(run(*sweep)), reservations) == (expected, [1])


def test_a_run_that_is_resumed_with_another_kernel_says_that_its_times_mix(run):
    sweep = (*SMALL, "seed=0", "runner.batch_size=1")
    results = run(*sweep)
    folder = run_folder(results)
    edit_journal(folder, list.pop)
    (folder / "manifest.json").write_text(json.dumps(manifest(results) | {"attention": "triton"}))
    assert "attended by triton, and the rest" in " ".join(manifest(run(*sweep, f"out={results.path}"))["notes"])


def test_a_run_that_fails_spares_those_that_share_its_batch(run, monkeypatch):
    """Pitfall: sweep grammar and failures."""
    sweep = (*SMALL, "seed=0", "sampling.top_k=1,2,3,4")
    expected = tokens_by_turn(run(*sweep))
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "review", lambda self, choice, *_: 1 / 0 if self.settings.top_k == 3 else choice)
        results = run(*sweep)
    assert results.summary["status"].tolist() == ["done", "done", "failed", "done"]
    assert results.summary["error"].iloc[2] == "ZeroDivisionError: division by zero"
    again = run(*sweep, f"out={results.path}")
    assert (tokens_by_turn(again), again.summary["error"].isna().all()) == (expected, True)


def test_a_cache_that_cannot_copy_a_prefill_is_not_timed_beside_one_that_does(run):
    common = ("cache=full,recompute", "cache.budget=8", SYSTEM, "prompts.limit=2", "sampling.max_new_tokens=1")
    assert any("first-token times do not compare" in caveat for caveat in run(*common).caveats)
    assert not any("first-token" in caveat for caveat in run(*common, "runner.batch_size=2").caveats)


def test_auto_passes_32_rows_where_memory_allows(run):
    results = run("sampling=nucleus", "sampling.samples=40", "prompts.message=Hi", "sampling.max_new_tokens=2")
    assert results.turns["batch_size"].max() == 40
