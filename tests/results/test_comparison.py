import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import harness
from harness import InputError
from harness.cache import TOVA
from harness.views.charts.heat_maps import by_category_and_turn
from tests.cache.naive import NaiveCache
from tests.driving import journal, run_folder, stock_logits, write_prompts
from tests.internals import PackedBackend, headline
from tests.models import (
    encoder_tokenizer,
    save,
    save_adapter,
    sentencepiece_tokenizer,
    tiny_encoder_decoder,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("unrendered_charts")

TALK = ("prompts.limit=3", "sampling.max_new_tokens=8", "runner.batch_size=1", "model.attention=eager")
COMPARED = ("runner.compare=true", "cache.budget=16")


def naive_figures(baseline_logits, logits, targets):
    baseline, compared = (torch.distributions.Categorical(logits=side.double()) for side in (baseline_logits, logits))
    targets = torch.tensor(targets)
    figures = {
        "kl": torch.distributions.kl_divergence(baseline, compared),
        "top1_agreement": (baseline_logits.argmax(-1) == logits.argmax(-1)).double(),
        "nll_delta": baseline.log_prob(targets) - compared.log_prob(targets),
    }
    return pd.DataFrame({name: values.numpy() for name, values in figures.items()})


def assert_figures(row, expected):
    for name, value in expected.mean().items():
        assert row[name] == pytest.approx(value, abs=2e-4)
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]


@pytest.mark.parametrize("conversation", ["separate", "continuous"])
def test_the_figures_equal_a_naive_computation(run, conversation):
    stops = "sampling.stop=[" + ",".join(f"'{letter}{end}'" for letter in "aeiorst" for end in " et") + "]"
    settings = (*TALK, *COMPARED, stops, f"prompts.conversation={conversation}", "cache.positions=original")
    results, model = run("cache=full,sink,snapkv", *settings), tiny_model()
    baseline, summary = journal(results, 0), results.summary
    assert "stop" in {turn["finish_reason"] for turn in baseline[:-1]}
    for number, row in enumerate(results.comparison.to_dict("records"), start=1):
        parts, prompts = [], {}
        for turn in baseline:
            prompts.setdefault(turn["conversation"], []).append(range(turn["kept_tokens"], len(turn["context"])))
            naive = NaiveCache(
                model, row["cache"], 16, prompts=prompts[turn["conversation"]], sinks=4, window=8, pooling=7
            )
            ids, count = turn["context"] + turn["response_ids"][:-1], len(turn["response_ids"])
            parts.append(
                naive_figures(stock_logits(model, ids)[-count:], naive.logits(ids)[-count:], turn["response_ids"])
            )
        assert_figures(row, pd.concat(parts))
        journalled = journal(results, number)
        turns = results.paired_turns.query(f"run_id == '{row['run_id']}'")
        assert turns["kl"].tolist() == pytest.approx([part["kl"].mean() for part in parts], abs=2e-4)
        same = [one["response"] == other["response"] for one, other in zip(journalled, baseline, strict=True)]
        assert (turns["same_response"].tolist(), row["same_response"]) == (same, np.mean(same))
        for one, other, index in zip(journalled, baseline, turns["first_divergence"], strict=True):
            if one["response"] != other["response"]:
                assert one["response_ids"][:index] == other["response_ids"][:index]
                assert one["response_ids"][index] != other["response_ids"][index]
        assert (row["baseline_run_id"], row["paired_tokens"]) == (summary["run_id"][0], summary["response_tokens"][0])
        assert (row["resampled"], row["tells_nothing"]) == (
            "prompts" if conversation == "separate" else "blocks",
            False,
        )
        assert row["cache_bytes_ratio"] == pytest.approx(summary["cache_bytes"][number] / summary["cache_bytes"][0])
    saved = pd.read_csv(results.path / "comparison.csv")
    assert saved["kl"].tolist() == pytest.approx(harness.load(results.path).comparison["kl"].tolist())


def test_a_budget_longer_than_the_stream_tells_nothing(run, capsys):
    comparison = run("cache=glob(*)", *TALK, *COMPARED, "cache.budget=500", "prompts.limit=2").comparison
    assert len(comparison) == 13
    assert comparison[["top1_agreement", "same_response", "tells_nothing"]].eq(1).all(axis=None)
    assert (comparison["kl"] < 1e-9).all()
    assert comparison.set_index("cache").loc[["sink", "window"], ["kl", "kl_high", "nll_delta"]].eq(0).all(axis=None)
    assert "tells nothing about eviction" in capsys.readouterr().err


def test_each_cache_meets_the_unquantised_full_run_of_its_own_settings(run):
    results = run("cache=full,sink", "cache.bits=null,4", "sampling.temperature=0,1", *COMPARED, *TALK[:2])
    summary, comparison = results.summary.set_index("run_id"), results.comparison
    baselines = summary.loc[comparison["baseline_run_id"]]
    assert (len(comparison), set(baselines["cache"]), baselines["cache.bits"].isna().all()) == (6, {"full"}, True)
    assert baselines["sampling.temperature"].tolist() == comparison["sampling.temperature"].tolist()
    assert ((comparison["kl"] > 1e-4) & ~comparison["tells_nothing"]).all()
    assert comparison["decode_speed_ratio"].notna().all()


@pytest.fixture(scope="module")
def short_sighted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    (folder / "text.txt").write_text("The ferry left the harbour at dawn, and by noon it was gone. " * 20)
    model = save(folder / "model", tiny_model(max_position_embeddings=64))
    return f"model.name={model}", "task=score", f"prompts.path={folder / 'text.txt'}", "task.max_tokens=150"


def test_past_the_trained_context_there_is_loss_and_no_kl(run, short_sighted):
    sweep = (*short_sighted, "cache=full,sink", *COMPARED, "cache.positions=original")
    results = run(*sweep, "runner.on_overflow=continue")
    (row,), ids = results.comparison.to_dict("records"), journal(results)[0]["context"]
    naive = NaiveCache(tiny_model(), "sink", 16, sinks=4).logits(ids[:63])
    assert_figures(row, naive_figures(stock_logits(tiny_model(), ids[:63]), naive, ids[1:64]))
    past = results.tokens.query("position >= 64").groupby("cache")["nll"].mean()
    assert (row["paired_tokens"], row["past_context_tokens"], row["resampled"]) == (149, 86, "blocks")
    assert [row["past_context_nll"], row["baseline_past_context_nll"]] == pytest.approx([past["sink"], past["full"]])
    assert results.aligned_pairs[0].decoding_caches_within() == tuple(
        results.summary["cache_bytes"][0] * n // 149 for n in (16, 63)
    )
    assert headline(results).startswith("Against full, sink (budget=16, sinks=4) saved 75% of the cache memory")
    assert "These figures cover only the trained context." in headline(results)
    reversed_roles = harness.compare(
        run(*sweep, "runner.on_overflow=continue", "cache.positions=cache").path, baseline={"cache": "sink"}
    )
    assert reversed_roles.comparison["past_context_tokens"].item() == 86
    stopped = run(*sweep, "cache.positions=cache").comparison.iloc[0]
    assert (stopped["paired_tokens"], stopped["past_context_tokens"]) == (63, 0)


def test_a_run_that_scores_a_part_is_compared_on_that_part(run, short_sighted, tmp_path):
    common = (*short_sighted, "runner.on_overflow=continue", "runner.compare=true", f"out={tmp_path / 'out'}")
    run(*common)
    results = run(*common, "cache=recompute", "cache.budget=16", "task.score_from=1,50")
    whole, part = (rows for _, rows in results.tokens.query("cache == 'recompute'").groupby("task.score_from"))
    assert part["nll"].tolist() == pytest.approx(whole["nll"].tolist()[49:], abs=1e-5)
    assert results.comparison["paired_tokens"].tolist() == [149, 100]
    assert results.aligned_pairs[1].tokens.kl[:14].tolist() == pytest.approx(
        results.aligned_pairs[0].tokens.kl[49:63].tolist(), abs=1e-5
    )
    assert "closest" not in headline(results).lower()  # the two were measured on other tokens
    assert harness.verify(run_folder(results, 2), [f"out={tmp_path / 'again'}"]).verdict == "identical"
    with pytest.raises(InputError, match="leaves nothing"):
        run(*short_sighted, "task.score_from=100")


def test_turns_that_overflowed_are_not_compared(run, short_sighted):
    talk = ("prompts.conversation=continuous", "sampling.max_new_tokens=8", "prompts.limit=3")
    results = run(short_sighted[0], "cache=full,sink", *talk, *COMPARED)
    row, ran = results.comparison.iloc[0], results.turns.query("cache == 'full' and response_tokens > 0")
    assert (row["paired_turns"], row["paired_tokens"]) == (len(ran), ran["response_tokens"].sum())
    assert 0 < len(ran) < 6


def test_answers_past_the_context_or_after_a_truncation_are_not_passed_off_as_quality(run, short_sighted):
    talk = (short_sighted[0], "prompts.conversation=continuous", "sampling.max_new_tokens=4", "prompts.limit=3")
    past = run(*talk, "cache=full,sink", *COMPARED, "runner.on_overflow=continue")
    assert (past.comparison["past_context_tokens"].item() > 0, "perplexity" in headline(past)) == (True, False)
    assert any("favour their author" in note for note in past.caveats)
    cut = run(*talk, "cache=full,sink", *COMPARED, "cache.budget=64", "runner.on_overflow=truncate")
    assert (cut.summary["evicted_tokens"][1] > 0, cut.comparison["tells_nothing"].item()) == (True, True)


def test_a_category_s_kl_is_weighted_by_its_tokens_within_the_context(run, short_sighted, tmp_path):
    texts = [
        {"turns": ["The tide came in. " * count], "category": kind} for count, kind in ((4, "a"), (30, "a"), (4, "b"))
    ]
    prompts = f"prompts.path={write_prompts(tmp_path / 'p.jsonl', *texts)}"
    results = run(*short_sighted, prompts, "cache=full,sink", *COMPARED, "runner.on_overflow=continue")
    within = results.aligned_pairs[0].within
    kl = within.kl[within.row < 2]
    assert next(by_category_and_turn(results)).data.loc[0, ["tokens", "kl"]].tolist() == pytest.approx(
        [len(kl), kl.mean()]
    )


def test_a_failed_run_is_named_and_spares_the_comparison_of_the_rest(run, monkeypatch):
    score = TOVA.score_batch
    monkeypatch.setattr(
        TOVA, "score_batch", lambda self, held: 1 / 0 if held.position.max() > 70 else score(self, held)
    )
    results = harness.compare(run("cache=full,tova,sink", *TALK, "cache.budget=16", "cache.schedule=every_token").path)
    assert results.comparison["kl"].notna().tolist() == [False, True]
    assert [note.split(",")[0] for note in results.caveats] == ["tova: its status is failed"]


def test_teacher_forcing_holds_only_a_chunk_of_logits(run, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("The ferry left the harbour at dawn. " * 100)
    saved = run("task=score", f"prompts.path={tmp_path / 'text.txt'}", "task.max_tokens=1000", "cache=full,sink")
    wanted, forward = [], PackedBackend.forward
    monkeypatch.setattr(
        PackedBackend,
        "forward",
        lambda self, feeds: wanted.append(sum(f.num_logits for f in feeds)) or forward(self, feeds),
    )
    assert harness.compare(saved.path).comparison["paired_tokens"].item() == 999
    assert (max(wanted), sum(wanted) >= 2 * 999) == (128, True)


def test_compare_works_across_folders_and_warns_of_other_differences(run, cli, tmp_path, loads):
    together = run("cache=full,sink", *TALK, *COMPARED).comparison
    full, sink = (
        run(*TALK),
        run("cache=sink", "cache.budget=16", *TALK, "sampling.repetition_penalty=1.1", "runner.batch_size=2"),
    )
    status, output, notes = cli("compare", full.path, sink.path, "--verbose")
    assert (status, "Against full" in output, "steps taken in turns" in output) == (0, True, True)
    assert "also differs from its baseline full in sampling.repetition_penalty, runner.batch_size" in " ".join(
        notes.split()
    )
    loads.clear()
    apart = harness.compare(sink.path, full.path)
    assert (apart.comparison["kl"].item(), loads) == (together["kl"].item(), [])
    assert apart.comparison["timed_batch_size"].item() == 1
    assert not (sink.path / "report.html").exists()


def test_a_comparison_that_was_skipped_or_cut_short_is_finished_by_compare(run, tmp_path):
    expected = run("cache=full,sink", *TALK, *COMPARED).comparison["kl"].item()
    saved = run("cache=full,sink", *TALK, "cache.budget=16")
    assert (saved.comparison["kl"].isna().all(), any("`compare` adds" in note for note in saved.caveats)) == (
        True,
        True,
    )
    assert harness.compare(saved.path).comparison["kl"].item() == expected
    file = run_folder(saved, 1) / "followed.jsonl"
    file.write_bytes(file.read_bytes()[:-40])
    assert harness.load(saved.path).comparison["kl"].isna().all()
    moved = shutil.move(saved.path, tmp_path / "moved")
    harness.compare(moved)
    assert pd.read_csv(moved / "comparison.csv")["kl"].item() == pytest.approx(expected)
    program = (
        f"import harness, sys; print(harness.load({str(moved)!r}).comparison['kl'].item(), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [str(expected), "False"]


def test_any_setting_can_be_the_baseline(run, cli, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny_model())
    saved = run(*TALK, f"model.adapters=[],[{adapter}]", "sampling.temperature=0,1")
    by_model = harness.compare(saved.path, baseline={"model.adapters": []}).comparison
    assert (len(by_model), by_model["other_differences"].isna().all(), (by_model["kl"] > 0.1).all()) == (2, True, True)
    by_sampling = harness.compare(saved.path, baseline={"sampling.temperature": 0}).comparison
    assert (by_sampling["kl"].isna().all(), by_sampling["same_response"].tolist()) == (True, [0, 0])
    assert cli("compare", saved.path, "--baseline", "sampling=greedy", "--baseline", "model.adapters=[]")[0] == 0


def test_other_kinds_of_model_can_be_compared_where_they_share_a_vocabulary(run, tiny_folder, tmp_path, capsys):
    t5 = save(tmp_path / "t5", tiny_encoder_decoder(), encoder_tokenizer())
    saved = run(*TALK, f"model.name={t5}", "model.dtype=float32,bfloat16")
    row = harness.compare(saved.path, baseline={"model.dtype": "float32"}).aligned_pairs[0].tokens
    assert row.baseline_nll.tolist() == pytest.approx(saved.tokens["nll"][: len(row)].tolist(), abs=1e-3)
    assert row.kl.mean() > 0
    other = save(tmp_path / "other", tiny_model(), sentencepiece_tokenizer())
    saved = run(*TALK, f"model.name={tiny_folder},{other}")
    comparison = harness.compare(saved.path, baseline={"model": str(tiny_folder)}).comparison
    assert comparison[["kl", "first_divergence_p50"]].isna().all(axis=None)
    assert "other vocabularies" in capsys.readouterr().err


def test_one_run_in_two_folders_stays_two_runs_and_other_prompts_are_not_paired(run, tmp_path):
    sweep = ("cache=full,sink", *TALK, *COMPARED)
    one, again = run(*sweep), run(*sweep)
    comparison = harness.compare(one.path, again.path, one.path).comparison
    assert comparison["baseline_run_id"].tolist() == [one.summary["run_id"][0] + end for end in ("", "@2")]
    files = [write_prompts(tmp_path / f"{word}.jsonl", [word]) for word in ("Hello", "Bye")]
    apart = harness.compare(
        run(f"prompts.path={files[0]}", *TALK).path, run(f"prompts.path={files[1]}", *TALK, "cache=sink").path
    )
    assert (apart.comparison["paired_turns"].item(), any("no turn in common" in note for note in apart.caveats)) == (
        0,
        True,
    )


def test_what_cannot_be_compared_is_refused(run, cli, tmp_path):
    saved = run("cache=sink,window", "cache.budget=8,16", *TALK, "prompts.limit=1", "cache.positions=original")
    tova = run("cache=tova", *TALK, "prompts.limit=1")
    for words, message in [
        ([saved.path], "No run has cache=full. These runs have cache=sink,window."),
        ([tova.path, *(run_folder(saved, n) for n in (0, 1)), "--baseline", "cache=sink"], "equally well"),
        ([tova.path, "--baseline", "cache=tova"], "none is left to compare"),
        ([saved.path, "--baseline", "cache.budgt=8"], "No run has cache.budgt"),
        ([saved.path, "--baseline", "sink"], "KEY=VALUE"),
        ([saved.path, "cache=sink"], "--baseline cache="),
        ([saved.path, "--baseline", "cache=sink", f"out={tova.path}"], "holds runs"),
        ([tmp_path / "absent"], "no folder"),
        ([], "needs the folder"),
    ]:
        status, _, notes = cli("compare", *words)
        assert (status, message in notes) == (2, True), notes
    pairs = harness.compare(saved.path, baseline={"cache": "sink"}).pairs
    assert [(pair.run.spec.by_key["cache.budget"], pair.baseline.spec.by_key["cache.budget"]) for pair in pairs] == [
        (8, 8),
        (16, 16),
    ]


def test_a_saved_run_s_outside_code_needs_trust_to_be_compared(run, cli):
    saved = run("cache=full,sink", *TALK, "cache.budget=16")
    file = run_folder(saved, 1) / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["settings"]["cache._target_"] = "this.Zen"
    file.write_text(json.dumps(manifest))
    status, _, notes = cli("compare", saved.path)
    assert (status, "--trust-code" in notes, "this" in sys.modules) == (2, True, False)


def test_teacher_forcing_batches_conversations_and_halves_the_batch_when_memory_runs_out(run, monkeypatch):
    sweep = ("cache=full,h2o", "cache.budget=16", "prompts.limit=5", "sampling.max_new_tokens=5", "runner.batch_size=1")
    rows, forward, saved = [], PackedBackend.forward, [run(*sweep).path for _ in range(2)]
    monkeypatch.setattr(PackedBackend, "forward", lambda self, feeds: rows.append(len(feeds)) or forward(self, feeds))
    batched = harness.compare(saved[0]).paired_turns
    assert max(rows) == 4

    def cramped(self, feeds):
        if len(feeds) > 1 and feeds[0].stop > 20:
            raise torch.OutOfMemoryError("CUDA")
        return forward(self, feeds)

    monkeypatch.setattr(PackedBackend, "forward", cramped)
    assert harness.compare(saved[1]).paired_turns["kl"].tolist() == pytest.approx(batched["kl"].tolist(), rel=1e-3)
