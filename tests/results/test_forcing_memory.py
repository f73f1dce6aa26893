"""Teacher forcing fits the memory that is free, and finds the same figures however it is grouped."""

import shutil

import pytest
import torch

import harness
from harness.cache import H2O, KNorm, Retention, Sink, SnapKV
from harness.providers.local import teacher_forcing, timing_plan
from harness.providers.local.cache_sizes import Extent, Load, ModelShape
from harness.providers.local.forcing_memory import plan_groups
from tests.driving import write_prompts
from tests.internals import PackedBackend, PromptSpan
from tests.models import save, tiny_model
from tests.pool_watch import PoolWatch

pytestmark = pytest.mark.usefixtures("no_table_files", "no_page")

LLAMA_8B = ModelShape(
    token_bytes=2 * 32 * 8 * 128 * 2,
    number_bytes=2,
    vocabulary=128_256,
    hidden_size=4096,
    layers=32,
    heads=32,
    kv_heads=8,
)
WEIGHTS_AND_CONTEXT = 16.06e9 + 0.6e9


@pytest.fixture(scope="module", autouse=True)
def few_laps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing_plan, "PLACES", 3)
        patch.setattr(timing_plan, "_decodes_by_size_alone", lambda run: False)  # so that three pairs are timed
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Wide keys and values, so that the caches outweigh all else, as a real model's do."""
    home = tmp_path_factory.mktemp("forcing")
    model = save(home / "model", tiny_model(head_dim=512, num_attention_heads=2, num_key_value_heads=2))
    prompts = write_prompts(home / "p.jsonl", *([f"The {word} came in. " * 20] for word in ("tide", "ferry")))
    sweep = [
        "cache=full,knorm,keydiff,h2o",
        "cache.ratio=0.5",
        "cache.schedule=after_prompt",
        f"prompts.path={prompts}",
    ]
    quick = ["sampling.max_new_tokens=3", "runner.batch_size=1", "runner.compare=false", "runner.report=false"]
    return harness.run(
        [f"model.name={model}", "model.device=cpu", "model.kernels=torch", f"out={home / 'out'}", *sweep, *quick]
    ).path


def compared(saved, folder, free, **limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.commands.analysis._write_results", lambda *_: None)  # the charts take seconds
        patch.setattr(teacher_forcing, "free_bytes", lambda device: free)
        watch = PoolWatch(patch, **limit)
        return harness.compare(shutil.copytree(saved, folder)), watch.peak


@pytest.fixture(scope="module")
def roomy(saved, tmp_path_factory):
    return compared(saved, tmp_path_factory.mktemp("roomy") / "out", free=10**12)


def assert_same_figures(results, expected):
    for name in ("kl", "nll_delta", "top1_agreement"):
        assert results.paired_turns[name].tolist() == pytest.approx(expected.paired_turns[name].tolist(), abs=1e-5)
    assert results.comparison["kl_floor"].notna().all()


def test_the_pools_stay_within_the_free_memory(saved, roomy, tmp_path):
    expected, roomy_peak = roomy
    free = int(0.75 * roomy_peak)
    results, peak = compared(saved, tmp_path / "out", free=free)
    assert free / 3 < peak < free
    assert_same_figures(results, expected)
    assert results.comparison["decode_speed_ratio"].notna().all()


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_sweep_is_compared_in_little_more_than_one_run_took(saved, roomy, tmp_path, capsys, is_foreseen):
    expected, _ = roomy
    # A run of h2o holds its prompt and then the half that it keeps, and its pages are not full.
    limit = int(2.2 * expected.summary["cache_bytes"].max())
    memory = {"free": limit} if is_foreseen else {"free": 10**12, "limit": limit}
    results, peak = compared(saved, tmp_path / "out", **memory)
    assert peak <= limit
    assert_same_figures(results, expected)
    assert "memory ran out while h2o was being timed" in " ".join(capsys.readouterr().err.split())
    assert not list(results.path.glob("runs/*/tmp*"))


def test_a_run_that_fits_in_no_way_is_named_and_spares_the_rest(saved, tmp_path, monkeypatch, capsys):
    forward = PackedBackend.forward

    def cramped(self, feeds):
        if isinstance(feeds[0].cache.retention.compressor, KNorm):
            raise torch.OutOfMemoryError("CUDA")
        return forward(self, feeds)

    monkeypatch.setattr(PackedBackend, "forward", cramped)
    comparison = harness.compare(shutil.copytree(saved, tmp_path / "out")).comparison
    assert comparison["kl"].notna().tolist() == [False, True, True]
    assert "memory ran out while knorm was being compared" in " ".join(capsys.readouterr().err.split())


def planned(retentions, tokens, card_gib, timed_rows):
    turn = Extent(PromptSpan(0, tokens, question_start=tokens - 50), tokens, tokens + 128, 0)
    runs = {number: Load(LLAMA_8B, retention, timed_rows) for number, retention in enumerate(retentions)}
    free = int(card_gib * 2**30 - WEIGHTS_AND_CONTEXT)
    return plan_groups(Load(LLAMA_8B, Retention()), runs, [[turn]], free, "cuda"), free


@pytest.mark.parametrize("timed_rows", [0, 1])
@pytest.mark.parametrize(("tokens", "card_gib"), [(16_000, 24), (128_000, 80)])
def test_a_cache_paper_s_sweep_of_an_8b_model_fits_its_card(tokens, card_gib, timed_rows):
    ratios = [0.5, 0.6, 0.7, 0.8, 0.9, 0.95] * 3
    methods = [
        kind(ratio=ratio, schedule="before_question") for kind, ratio in zip([KNorm, SnapKV] * 9, ratios, strict=True)
    ]
    groups, free = planned([method.retention() for method in methods], tokens, card_gib, timed_rows)
    whole = tokens * 131_072
    assert whole * (1 + sum(1 - ratio for ratio in ratios)) > free  # all at once would not fit
    assert sorted(run for group in groups for run in group.runs) == list(range(18))
    for group in groups:
        kept = [1 - ratios[run] for run in group.runs]
        lap = timed_rows * (1 + max(kept))
        assert 1.125 * whole * (group.rows * (1 + sum(kept)) + lap) < free
    assert len(groups) <= (18 if timed_rows else 4)


def test_small_caches_go_together_and_a_lap_s_rows_do_not_depend_on_their_company():
    retentions = [kind(budget=budget).retention() for kind in (Sink, H2O) for budget in (256, 512, 1024)]
    (together,), _ = planned(retentions, 16_000, 24, timed_rows=0)
    assert len(together.runs) == 6
    groups, _ = planned(retentions, 2_000, 24, timed_rows=64)
    alone = [planned([retention], 2_000, 24, timed_rows=64)[0][0].runs[0].rows for retention in retentions]
    assert [room.rows for group in groups for room in group.runs.values()] == alone
    assert 8 < min(alone) < max(alone) < 64
