"""KL in 16 bits: the float32 head, the floor that rounding leaves, and that nothing below it is ranked."""

import json
import shutil

import pytest
import torch

import harness
from harness.cache import Retention
from harness.engine import rounding
from harness.engine.backends.graphs import DecodeGraphs
from harness.engine.rounding import float32_logits
from harness.engine.teacher_forcing import ForcedConversation, ForcedTurn, Side, teacher_force
from harness.providers.local import teacher_forcing
from harness.records import PromptSpan
from harness.views.charts.tradeoffs import quality_against_memory
from tests.driving import journal, run_folder
from tests.internals import display_tables, headline, pivot
from tests.models import tiny_model
from tests.simulated import DEVICE, simulated

pytestmark = pytest.mark.usefixtures("no_table_files", "no_page")

IDS = torch.arange(5, 45)[None]


def mean_kl(baseline, other):
    sides = (torch.distributions.Categorical(logits=logits.double()) for logits in (baseline, other))
    return torch.distributions.kl_divergence(*sides).mean().item()


@torch.inference_mode()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_head_is_taken_in_float32_a_block_at_a_time_and_is_still_capped(monkeypatch, dtype):
    model = tiny_model("gemma2", final_logit_softcapping=2.0, head_dim=8).to(dtype)
    hidden = model.model(IDS).last_hidden_state.double()
    expected = 2 * torch.tanh(hidden @ model.lm_head.weight.double().T / 2)
    monkeypatch.setattr(rounding, "HEAD_BLOCK", 100 * 32)
    widths, linear = [], torch.nn.functional.linear

    def watched(inputs, weight, *bias):
        widths.extend([len(weight)] * (weight.dtype == torch.float32))
        return linear(inputs, weight, *bias)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    with float32_logits(model):
        exact = model(IDS).logits
    assert (exact - expected).abs().max() < 1e-5 < (model(IDS).logits - expected).abs().max()
    assert widths == [100] * 5 + [12]


@torch.inference_mode()
def test_a_head_that_is_offloaded_or_not_a_plain_layer_is_left_alone():
    from accelerate import cpu_offload

    class Adapted(torch.nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    offloaded, adapted = (tiny_model(tie_word_embeddings=False).bfloat16() for _ in range(2))
    cpu_offload(offloaded.lm_head, torch.device("cpu"))
    adapted.lm_head.__class__ = Adapted
    for model in (offloaded, adapted):
        with float32_logits(model):
            logits = model(IDS).logits
        assert torch.equal(logits, model(IDS).logits)


@pytest.fixture(scope="module")
def saved(tiny_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("rounding")
    sweep = ["cache=full,sink,window,h2o", "cache.budget=12", "model.dtype=bfloat16", "runner.report=false"]
    short = ["prompts.limit=4", "sampling.max_new_tokens=6", "runner.batch_size=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teacher_forcing, "plan_timings", lambda *_: [])  # slow in 16 bits, and not needed here
        return harness.run([f"model.name={tiny_folder}", "model.device=cpu", f"out={home / 'out'}", *sweep, *short])


@torch.inference_mode()
def test_the_floor_is_near_the_kl_between_two_of_transformers_own_kernels(saved):
    models = [tiny_model().bfloat16() for _ in range(2)]
    for model, kernel in zip(models, ("eager", "sdpa"), strict=True):
        model.set_attn_implementation(kernel)
    logits = [[], []]
    for turn in journal(saved, 0):
        ids = torch.tensor([turn["context"] + turn["response_ids"][:-1]])
        for model, found in zip(models, logits, strict=True):
            hidden = model.model(ids).last_hidden_state[0, -len(turn["response_ids"]) :]
            found.append(hidden.float() @ model.lm_head.weight.float().T)
    (floor,) = set(saved.comparison["kl_floor"])
    assert 1 / 3 < floor / mean_kl(*map(torch.cat, logits)) < 3
    assert not saved.comparison["within_rounding"].any()


def edited(saved, folder, floor, **kl_by_cache):
    path = shutil.copytree(saved.path, folder)
    for number, run in enumerate(saved.runs[1:], start=1):
        file = path / "runs" / run_folder(saved, number).name / "followed.jsonl"
        lines = [json.loads(line) for line in file.read_text().strip().split("\n")]
        for line in lines:
            line["floor"]["kl"] = floor
            if floor is None:
                del line["floor"]
            for turn in line["turns"]:
                turn["kl"] = [kl_by_cache[run.manifest.cache]] * len(turn["kl"])
        file.write_text("\n".join(map(json.dumps, lines)))
    return path


def words(text):
    return " ".join(text.split())


def test_nothing_within_rounding_is_ranked_or_named_the_best(saved, tmp_path, cli):
    path = edited(saved, tmp_path / "out", floor=0.001, sink=0.0015, window=0.0001, h2o=0.5)
    results = harness.load(path)
    assert results.comparison["within_rounding"].tolist() == [True, True, False]
    assert "are within rounding and not ranked: rounding alone gives a KL of 0.0010. That leaves h2o" in headline(
        results
    )
    table = pivot(results, ["cache"], None, ["kl"])
    assert [(row[1].is_best, "within rounding" in row[1].below) for row in table.rows] == [
        (False, True),
        (False, True),
        (False, False),
    ]
    on_page = next(table for table in display_tables(results) if table.name == "comparison")
    assert ([row[0].below for row in on_page.rows], "KL floor" in on_page.headings) == (
        ["within rounding"] * 2 + [""],
        True,
    )
    # Sink and window have one size, so only rounding would put one of them on the frontier alone.
    assert next(quality_against_memory(results)).data["on_frontier"].tolist() == [True, True, True, False]
    ranked = harness.compare(path, metric="kl")
    assert ranked.ranking[["setting", "rank", "told_apart"]].fillna(0).to_numpy().tolist() == [
        ["sink", 0, False],
        ["window", 0, False],
        ["h2o", 3, True],
    ]
    assert headline(ranked) == "No setting is named the best by kl, since the leading figure is within rounding."
    assert harness.compare(path, within={"kl": 0.1}).decision["is_within"].sum() == 2
    output = words(cli("compare", path, "--within", "kl=0.0005", "--verbose")[1])
    assert "no cache is shown to stay within" in output
    assert "its kl and the bound are both within rounding" in output
    assert "(within rounding)" in output


def test_a_comparison_without_a_floor_is_ranked_as_before_and_warned_of(saved, tmp_path):
    results = harness.load(edited(saved, tmp_path / "out", floor=None, sink=0.0015, window=0.0001, h2o=0.5))
    assert results.comparison["kl_floor"].isna().all()
    assert [row[1].is_best for row in pivot(results, ["cache"], None, ["kl"]).rows] == [False, True, False]
    assert any("have no kl_floor" in caveat for caveat in results.caveats)
    assert not any("kl_floor" in caveat for caveat in saved.caveats)


def test_verifying_repeats_the_floor(saved, tmp_path):
    path = shutil.copytree(saved.path, tmp_path / "out")
    folder = path / "runs" / run_folder(saved, 1).name
    file = folder / "followed.jsonl"
    lines = [json.loads(line) | {"floor": {"kl": 0.5, "tokens": 6}} for line in file.read_text().strip().split("\n")]
    file.write_text("\n".join(map(json.dumps, lines)))
    (check,) = harness.verify(folder, [f"out={tmp_path / 'again'}"]).runs
    assert (check.verdict, "kl_floor" in check.first_difference) == ("different", True)


def test_a_graph_neither_skips_the_hooks_nor_keeps_them(monkeypatch):
    def floor_of_one_token():
        turn = ForcedTurn(IDS[0].tolist(), PromptSpan(0, 39), first=39, next_kept=0, pauses={38: lambda *_: None})
        side = Side(backend, Retention(), backend._model)
        (ended,) = teacher_force(
            [side, side], [ForcedConversation(lambda: [turn], lambda: None, 1)], context=99, rows=1
        )
        assert ended.by_turn[0][0].kl == [0]
        return ended.floor

    model = tiny_model()
    with simulated(monkeypatch) as device:
        backend = device.backend_for(model)
        expected = floor_of_one_token()
        backend.graphs = DecodeGraphs(DEVICE)
        assert (floor_of_one_token(), backend.graphs.captures, expected != [0]) == (expected, 0, True)
