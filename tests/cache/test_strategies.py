"""The strategies that choose among their tokens, and quantisation, against naive versions."""

import copy
import re
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import InputError
from harness.cache import H2O, TOVA, Full, Random, Scored, Sink, SnapKV
from tests.cache.naive import NaiveCache
from tests.cache.turns import PROMPTS, new_cache
from tests.driving import HAS_KERNELS, backend_for, feed, journal, logits_under, stock_logits, tokens_by_turn
from tests.internals import choose_backend
from tests.models import random_ids, save, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

IDS = random_ids(80)
KINDS = {"h2o": H2O, "tova": TOVA, "random": Random, "snapkv": SnapKV, "sink": Sink, "full": Full}
CHOOSING = ("h2o", "tova", "snapkv", "random")
TALK = ("prompts.limit=2", "sampling.max_new_tokens=10", "cache.budget=16")


@cache
def pair(architecture="llama", native=True, **changes):
    model = tiny_model(architecture, **changes)
    return model, backend_for(model, native)


@st.composite
def options_for(draw, kind):
    budget = draw(st.integers(2, 24))
    by_kind = {
        "h2o": {"recent": st.integers(1, budget)},
        "random": {"seed": st.integers(0, 9)},
        "snapkv": {"window": st.integers(1, budget), "pooling": st.sampled_from([1, 3, 7])},
        "sink": {"sinks": st.integers(0, budget - 1), "positions": st.just("original")},
    }
    return {} if kind == "full" else {"budget": budget} | draw(st.fixed_dictionaries(by_kind.get(kind, {})))


def fed_cache(backend, strategy, chunk_size, ids=IDS):
    store = new_cache(backend, strategy.retention())
    return store, feed(backend, store, ids, chunk_size)


@pytest.mark.parametrize("kind", CHOOSING)
@settings(max_examples=12)
@given(st.data(), st.integers(1, 80), st.sampled_from(["llama", "mistral", "gemma2"]))
def test_a_strategy_equals_its_naive_version(kind, data, chunk_size, architecture):
    options = data.draw(options_for(kind))
    naive = NaiveCache(pair(architecture)[0], kind, prompts=PROMPTS, **options)
    expected = naive.logits(IDS)
    for native in (False, True):
        store, logits = fed_cache(pair(architecture, native)[1], KINDS[kind](**options), chunk_size)
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=0)
    assert store.tokens <= naive.most_seen
    if kind != "snapkv":
        assert store.tokens == naive.most_seen <= options["budget"]
    if architecture == "llama":
        held = naive.held()
        assert store.held_shares().tolist() == [sum(n in head for head in held) / len(held) for n in range(len(IDS))]
        assert store.evicted == len(IDS) - len(held[0])


@cache
def exactly_projected(head_dim):
    """A model whose keys and values are exact in float32, whatever order their sums are taken in.

    Otherwise rounding could flip a code that lies halfway, and the largest error would say nothing.
    """
    model = tiny_model(num_hidden_layers=1, head_dim=head_dim)
    layer = model.model.layers[0]
    layer.input_layernorm = torch.nn.Identity()
    for module in (model.model.embed_tokens, layer.self_attn.k_proj, layer.self_attn.v_proj):
        module.weight.data = (module.weight.data * 256).round() / 256
    model.model.embed_tokens.weight.data *= 4
    return model, [choose_backend(copy.deepcopy(model), IDS, 1024, native=native) for native in (False, HAS_KERNELS)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [8, 4, 2])
@settings(max_examples=4)
@given(st.data(), st.sampled_from([1, 1, 2, 7, 33, 80]), st.sampled_from([64, 24]))
def test_a_quantised_cache_equals_its_naive_version(kind, bits, data, chunk_size, head_dim):
    model, backends = exactly_projected(head_dim)
    options = data.draw(options_for(kind))
    expected = NaiveCache(model, kind, bits=bits, prompts=PROMPTS, **options).logits(IDS)
    for backend in backends:
        logits = fed_cache(backend, KINDS[kind](bits=bits, **options), chunk_size)[1]
        assert (logits - expected).abs().max() < 2e-3


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_quantised_sink_renumbers_and_loses_less_with_more_bits(architecture):
    _, backend = pair(architecture)
    exact = logits_under(backend, Sink(budget=40), IDS, 7)
    eight, four = ((logits_under(backend, Sink(budget=40, bits=bits), IDS, 7) - exact).abs() for bits in (8, 4))
    assert eight[:32].max() < 5e-4 < eight[32:].mean() < four[32:].mean() / 8
    unmoved = logits_under(backend, Sink(budget=40, positions="original"), IDS, 7)
    assert eight[40:].mean() < (unmoved - exact)[40:].abs().mean() / 2


@pytest.mark.parametrize("kind", CHOOSING)
def test_a_cache_that_evicts_nothing_gives_what_full_gives(kind):
    model, backend = pair()
    store, logits = fed_cache(backend, KINDS[kind](budget=80), 7)
    torch.testing.assert_close(logits, stock_logits(model, IDS), atol=5e-4, rtol=0)
    assert (store.evicted, store.peak_bytes) == (0, fed_cache(backend, Full(), 7)[0].peak_bytes)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_quantised_bytes_are_packed_and_count_the_scales(bits):
    _, backend = pair(head_dim=64)
    full = fed_cache(backend, Full(bits=bits), 7, IDS[:65])[0]
    codes = 64 * 2 * 64 * bits // 8
    key_scales = 2 * 64 * 4
    value_scales = 64 * 2 * 4
    newest = 2 * 64 * 4
    assert full.bytes_at(65) == 2 * 2 * (codes + key_scales + value_scales + newest)  # layers and heads
    stored = {name: tensors[0] for name, tensors in full.groups[0].pool.slots.states.items()}
    assert sum(tensor[0].nbytes for tensor in stored.values()) * 2 == codes + value_scales  # two pages


def test_the_scales_of_a_group_are_freed_with_its_last_token():
    _, backend = pair(head_dim=64, num_hidden_layers=1)
    store, _ = fed_cache(backend, H2O(budget=20, bits=4), 7, random_ids(385))
    naive = NaiveCache(pair(head_dim=64, num_hidden_layers=1)[0], "h2o", 20, 4, recent=10)
    naive.logits(random_ids(385)[:-1])
    groups = [len({position // 32 for position in head}) for head in naive.held()]
    assert 1 < max(groups) < 12
    assert store.groups[0].pool.scales.pages_in_use == sum(groups)
    assert store.bytes_at(385) == sum(20 * (64 + 8) + count * 64 * 4 + 2 * 64 * 4 for count in groups)


def test_each_head_counts_its_own_scales():
    _, backend = pair(head_dim=64, num_hidden_layers=1)
    store, _ = fed_cache(backend, Random(budget=96, bits=4), 64, random_ids(385))
    heads = store.groups[0].slot_positions()[0].tolist()
    groups = [len({position // 32 for position in head if 0 <= position < 384}) for head in heads]
    assert len(set(groups)) > 1
    assert store.bytes_at(385) == sum(96 * (64 + 8) + count * 64 * 4 + 2 * 64 * 4 for count in groups)


def test_a_quantised_sink_stays_flat():
    _, backend = pair()
    sizes = {fed_cache(backend, Sink(budget=40, bits=4), 50, random_ids(length))[0].peak_bytes for length in (200, 900)}
    assert len(sizes) == 1


@pytest.mark.parametrize("kind", CHOOSING)
def test_turns_with_stop_strings_in_a_batch_equal_the_naive_version(run, kind):
    options = {"h2o": {"recent": 8}, "snapkv": {"window": 8, "pooling": 7}}.get(kind, {})
    stops = "sampling.stop=[" + ",".join(f"'{letter}{end}'" for letter in "aeiorst" for end in " et") + "]"
    schedule = ["cache.schedule=every_token"] if kind in ("h2o", "tova") else []
    turns = journal(run(f"cache={kind}", *TALK, "prompts.limit=4", stops, *schedule))
    assert max(turn["measures"]["batch_size"] for turn in turns) > 1
    assert "stop" in {turn["finish_reason"] for turn in turns}
    prompts = {}
    for turn in turns:
        prompts.setdefault(turn["conversation"], []).append(range(turn["kept_tokens"], len(turn["context"])))
        naive = NaiveCache(pair()[0], kind, 16, prompts=prompts[turn["conversation"]], **options)
        logits = naive.logits(turn["context"] + turn["response_ids"][:-1])[-len(turn["response_ids"]) :]
        assert logits.argmax(-1).tolist() == turn["response_ids"]


@pytest.mark.parametrize("kind", CHOOSING)
def test_a_rewind_takes_back_evictions_and_closed_groups(kind):
    _, backend = pair()
    strategy = KINDS[kind](budget=12, bits=8)
    store, _ = fed_cache(backend, strategy, 1, IDS[:30])
    store.rewindable_from = 30
    feed(backend, store, IDS[:30] + random_ids(6, seed=1), 1)
    store.rewind(30)
    store.open_turn(len(IDS))
    assert torch.equal(feed(backend, store, IDS, 1), fed_cache(backend, strategy, 1)[1][30:])


def test_a_resumed_sweep_has_the_tokens_and_sizes_of_an_unbroken_one(run, tmp_path, stop_after):
    sweep = (
        "cache=h2o,snapkv",
        "cache.bits=null,8",
        *TALK,
        "prompts.conversation=continuous",
        "sampling.num_beams=1,2",
    )
    sweep += ("runner.batch_size=1", "sampling.max_new_tokens=4")
    for turns in (3, 12, 7):
        with stop_after(turns):
            run(*sweep, f"out={tmp_path / 'broken'}")
    resumed, whole = run(*sweep, f"out={tmp_path / 'broken'}"), run(*sweep)
    assert tokens_by_turn(resumed) == tokens_by_turn(whole)
    columns = ["cache_tokens", "cache_bytes", "evicted_tokens"]
    assert resumed.turns[columns].equals(whole.turns[columns])


def test_snapkv_reports_the_prompt_as_its_peak_and_shrinks_after_it(run):
    results = run("cache=snapkv", *TALK, "prompts.limit=1", "sampling.min_new_tokens=10")
    turn, sizes = results.turns.iloc[0], results.tokens["cache_bytes"][:10]
    assert (turn["cache_tokens"], turn["evicted_tokens"]) == (turn["context_tokens"], turn["context_tokens"] - 16)
    assert (sizes * turn["context_tokens"] / turn["cache_bytes"]).tolist() == [turn["context_tokens"], *range(17, 26)]
    assert "reads a prompt whole" in results.caveats[0]


def test_the_random_control_follows_the_seed(run, capsys):
    results = run("cache=random", *TALK, "seed=0,1")
    assert (results.summary["cache.seed"].tolist(), results.turns["response"].nunique()) == ([0, 1], 8)
    assert "cannot change" not in capsys.readouterr().err


def test_the_documented_strategy_runs_from_outside_the_package(run, tmp_path, monkeypatch):
    _, source = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/caches.md").read_text(), re.S)
    assert len(source.splitlines()) <= 20
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "absent")  # so that the path is put back
    results = run("cache._target_=harness.cache.Full,harness.cache.Sink,mine.KeyNorm", *TALK, "cache.keep=2,15")
    assert results.summary["cache"].tolist() == ["full", "sink", "keynorm", "keynorm"]
    assert results.turns.groupby("run_id", sort=False)["cache_tokens"].max().tolist()[1:] == [16] * 3
    assert results.summary["mean_nll"].nunique() == 4
    (tmp_path / "mine.py").write_text(source.replace("-held.key_lengths", "held.key_lengths"))
    del sys.modules["mine"]
    with pytest.raises(InputError, match="has changed since"):
        run("cache._target_=mine.KeyNorm", *TALK, "cache.keep=2", f"out={results.path}")


def test_a_score_of_the_wrong_shape_is_named():
    class Wrong(Scored):
        def score(self, held):
            return held.keys

    with pytest.raises(InputError, match=r"Wrong.score gave \[2, 4, 8\]"):
        logits_under(pair()[1], Wrong(budget=4), IDS, 7)
    Wrong.score = lambda self, held: held.total_attention * torch.nan
    with pytest.raises(InputError, match="gave NaN"):
        logits_under(pair()[1], Wrong(budget=4), IDS, 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cache=h2o", "cache.recent=300"], "above cache.budget"),
        (["cache=snapkv", "cache.pooling=4"], "odd number"),
        (["cache=snapkv", "task=score"], "compresses after a prompt"),
        (["cache=tova", "cache.positions=cache"], "applies to no run"),
        (["cache=recompute", "cache.bits=8"], "applies to no run"),
        (["cache.bits=3"], "4 or 8"),
        (["cache=h2o", "model.attention=sdpa"], "cannot serve cache=h2o"),
    ],
)
def test_what_cannot_apply_is_refused(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)


def test_a_model_on_its_own_cache_cannot_be_quantised(tmp_path):
    with pytest.raises(InputError, match=r"cache=full with cache.bits=8 cannot run"):
        harness.ChatModel({"model.name": save(tmp_path, tiny_model("bloom")), "cache.bits": 8})


@pytest.mark.usefixtures("with_table_files")
def test_a_quantised_run_verifies_in_other_chunks_within_a_tolerance_of_its_own(run, tmp_path):
    saved = run("cache=sink", "cache.bits=null,8,4", *TALK)
    checks = harness.verify(saved.path, ["runner.chunk_size=5", f"out={tmp_path / 'again'}"]).runs
    assert [(check.tolerance, check.verdict != "different") for check in checks] == [
        (0.01, True),
        (0.25, True),
        (1, True),
    ]
