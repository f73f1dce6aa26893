"""`cache=kvpress` on tiny models. The oracle is the press's own `compress`, in a hook on stock transformers."""

import gc
import random
import re
import shlex
import sys
import weakref
from contextlib import ExitStack
from pathlib import Path

import kvpress
import numpy as np
import pytest
import torch
from kvpress.presses import expected_attention_with_stats, kvzap_press, qfilter_press
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import harness
from examples.chunkkv import ChunkKV
from harness.analysis.baselines import Pair
from harness.analysis.breakdown import swept_dimensions
from harness.cache.retention import shared_retention
from harness.cache.strategies.keydiff import KeyDiff
from harness.cache.strategies.kvpress import KVPress
from harness.cli import main
from harness.engine.backends.base import Feed
from harness.engine.loop import Engine
from harness.providers.local.timing_plan import _doing_the_same
from harness.records import PromptSpan
from harness.store import manifest as manifests
from harness.views.charts.styles import RunStyles
from tests.cache import presses
from tests.cache.turns import new_cache
from tests.driving import backend_for, feed, manifest, tokens_by_turn, write_prompts
from tests.models import VOCABULARY, encoder_tokenizer, random_ids, save, tiny_encoder_decoder, tiny_model

PAGE = (Path(__file__).parents[2] / "docs" / "kvpress.md").read_text()
PROMPT = 150
# No token comes twice, since its keys would differ in length only by rounding in the first layer.
IDS = random.Random(0).sample(range(4, VOCABULARY), PROMPT + 4)
SMALL = ("prompts.limit=2", "sampling.max_new_tokens=4")
MINE = "tests.cache.presses"


def subclasses(base):
    return {found for child in base.__subclasses__() for found in (child, *subclasses(child))}


def kvpress_s(base):
    return sorted(found.__name__ for found in subclasses(base) if found.__module__.startswith("kvpress."))


SCORERS = kvpress_s(kvpress.ScorerPress)
ARGUMENTS = {
    "CriticalKVPress": {"press": {"_target_": "kvpress.SnapKVPress"}},
    "LagKVPress": {"lag_size": 16},  # its ranks tie from block to block
    "PyramidKVPress": {"window_size": 8, "beta": 4},
    "CURPress": {"use_random_leverage": True},
    "LeverageScorePress": {"sketch_dimension": 4},
    "CompactorPress": {"sketch_dimension": 4, "chunk_size": 64},
}


def strategy(name, arguments=None, **keys):
    target = name if "." in name else f"kvpress.{name}"
    return KVPress(press={"_target_": target, **(arguments or ARGUMENTS.get(name, {}))}, **keys)


def their_press(name, ratio):
    if name == "CriticalKVPress":
        return kvpress.CriticalKVPress(kvpress.SnapKVPress(ratio))
    return getattr(kvpress, name)(ratio, **ARGUMENTS.get(name, {}))


@torch.inference_mode()
def their_logits(model, press):
    """Those of the tokens after the prompt, and the number that each layer kept."""
    cache = DynamicCache()

    def compress(module, _, kwargs, output):
        torch.manual_seed(int(np.random.SeedSequence([0, module.layer_idx, PROMPT]).generate_state(1)[0]))
        layer = cache.layers[module.layer_idx]
        given = (kwargs["hidden_states"], layer.keys, layer.values, output[1], kwargs)
        layer.keys, layer.values = press.compress(module, *given)

    model.set_attn_implementation("eager" if isinstance(press, kvpress.ObservedAttentionPress) else "sdpa")
    press.post_init_from_model(model)
    with ExitStack() as hooks:
        for layer in model.model.layers:
            layer.self_attn.rotary_emb = model.model.rotary_emb
            hooks.enter_context(layer.self_attn.register_forward_hook(compress, with_kwargs=True))
        model(torch.tensor([IDS[:PROMPT]]), cache=cache)
    kept = [layer.keys.shape[2] for layer in cache.layers]
    steps = (
        model(torch.tensor([[IDS[place]]]), cache=cache, position_ids=torch.tensor([[place]]))
        for place in range(PROMPT, len(IDS))
    )
    return torch.cat([step.logits[0] for step in steps]), kept


def prompted_cache(backend, method, tokens=PROMPT):
    cache = backend.new_cache(method.retention())
    cache.prompts = [PromptSpan(0, tokens)]
    return cache


def our_logits(backend, method):
    cache = prompted_cache(backend, method)
    logits = feed(backend, cache, IDS, 64)[PROMPT:]
    return logits, (cache.groups[0].held[:, 0] - len(logits)).tolist()


def assert_as_kvpress(model, name, native=True):
    logits, kept = our_logits(backend_for(model, native), strategy(name, ratio=0.6))
    expected, their_kept = their_logits(model, their_press(name, 0.6))
    assert kept == their_kept
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.fixture
def made_up_weights(monkeypatch):
    """In place of those that three presses download."""
    torch.manual_seed(1)
    zap = kvzap_press.KVzapModel(kvzap_press.KVzapConfig(input_dim=32, output_dim=2, n_modules=2, hidden_dim=8))
    statistics = expected_attention_with_stats.ExpectedAttentionStats(2, 4, 8, "", "", 1, 1, 4)
    statistics.query_mean.data.normal_()
    statistics.query_cov.data += 0.1 * torch.eye(8)
    for weights in (zap, statistics, qfilter_press.QFilters(2, 2, 8)):
        monkeypatch.setattr(type(weights), "from_pretrained", lambda name, weights=weights: weights)


@pytest.fixture(scope="module")
def backend():
    return backend_for(tiny_model())


@pytest.fixture
def calls():
    presses.calls.clear()
    yield presses.calls
    presses.calls.clear()


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", SCORERS)
def test_every_scorer_keeps_what_it_does_in_kvpress(name, native, made_up_weights):
    assert len(SCORERS) == 19
    assert_as_kvpress(tiny_model(), name, native)


@pytest.mark.parametrize("architecture", ["llama_yarn", "qwen2", "qwen3", "phi3"])
def test_the_queries_of_kvpress_s_other_models_are_rebuilt(architecture):
    assert_as_kvpress(tiny_model(architecture), "ExpectedAttentionPress")


@pytest.mark.parametrize("architecture", ["cohere", "smollm3", "gpt_neox", "gpt2", "qwen3_5"])
def test_a_model_whose_queries_kvpress_gets_wrong_takes_only_the_other_presses(architecture):
    backend = backend_for(tiny_model(architecture))
    with pytest.raises(harness.InputError, match="SnapKVPress computes queries and keys as Llama does"):
        our_logits(backend, strategy("SnapKVPress", ratio=0.5))
    expected, _ = our_logits(backend, KeyDiff(ratio=0.5))
    torch.testing.assert_close(our_logits(backend, strategy(f"{MINE}.Noting", ratio=0.5))[0], expected)


@torch.inference_mode()
def test_a_sliding_layer_has_the_hidden_states_and_angles_of_the_tokens_that_it_holds(calls):
    model = tiny_model("gemma3", sliding_window=100)
    backend = backend_for(model)
    our_logits(backend, strategy(f"{MINE}.Noting", ratio=0.5))
    for call, held in zip(calls[1:], (100, PROMPT), strict=True):
        assert call["keys"].shape[2] == held
        keys = kvpress.utils.get_prerope_key_states(call["module"], call["hidden_states"])
        cos, sin = call["position_embeddings"]
        rotated = keys * cos + torch.cat([-keys[..., 4:], keys[..., :4]], dim=-1) * sin
        torch.testing.assert_close(rotated, call["keys"], atol=1e-4, rtol=0)
    assert our_logits(backend, strategy("NonCausalAttnPress", ratio=0.5))[1] == [75, 75]
    with pytest.raises(harness.InputError, match="layer 0 keeps only the last 100 of the 150 keys"):
        our_logits(backend, strategy("ObservedAttentionPress", ratio=0.5))


@pytest.mark.parametrize(
    "keys",
    [
        {"budget": 20},
        {"threshold": -0.3},
        {"ratio": 0.5, "allocation": "pyramid"},
        {"ratio": 0.5, "allocation": "global"},
        {"budget": 12, "schedule": "periodic", "interval": 4},
        {"budget": 12, "bits": 8},
    ],
    ids=str,
)
def test_a_press_follows_our_keys_through_several_turns_as_our_own_method_does(backend, keys):
    methods = (strategy("KeyDiffPress", **keys), KeyDiff(**keys))
    caches = [new_cache(backend, method.retention()) for method in methods]
    ours, expected = (feed(backend, cache, IDS[:80], 16) for cache in caches)
    assert caches[0].evicted == caches[1].evicted > 0
    torch.testing.assert_close(ours, expected)


def test_a_press_is_told_the_true_positions_and_the_ratio_that_gives_the_budget(backend, calls):
    method = strategy(f"{MINE}.Noting", budget=13, schedule="periodic", interval=5)
    feed(backend, new_cache(backend, method.retention()), IDS[:76], 16)
    first_layer = calls[1::2]
    spans = [(int(call["cache_position"][0]), int(call["cache_position"][-1]) + 1) for call in first_layer]
    assert spans == [(0, 30), (30, 35), (35, 40), (41, 44), (44, 49), (50, 70), (70, 75)]
    assert {kvpress.utils.compute_n_kept(call["keys"].shape[2], call["ratio"]) for call in first_layer} == {13}
    assert all(call["attentions"] is None for call in first_layer)


class SameExpectation(kvpress.ExpectedAttentionPress):
    def score(self, *given):
        return super().score(*given)


@pytest.mark.parametrize("target", ["kvpress.ExpectedAttentionPress", f"{__name__}.SameExpectation"])
def test_expected_attention_looks_ahead_from_the_stream_s_end_in_a_later_turn(target):
    backend = backend_for(tiny_model())
    cache = backend.new_cache(KVPress(press={"_target_": target}, budget=12).retention())
    cache.prompts = [PromptSpan(0, 30), PromptSpan(40, 60)]
    shown = []
    backend._model.model.rotary_emb.register_forward_pre_hook(lambda _, given: shown.append(given[1][0].tolist()))
    feed(backend, cache, IDS[:62], 16)
    assert [positions[0] for positions in shown if len(positions) == 512] == [30, 30, 60, 60]


@pytest.mark.parametrize("ratio", [0.25, 0.8])
@pytest.mark.parametrize("name", ["LagKVPress", "StreamingLLMPress"])
@torch.inference_mode()
def test_tied_scores_are_shared_among_the_heads_as_ada_kv_shares_them(backend, name, ratio):
    cache = prompted_cache(backend, strategy(name, ratio=ratio, allocation="heads"))
    feed(backend, cache, IDS[: PROMPT + 1], 64)
    model = tiny_model()
    model.set_attn_implementation("sdpa")
    stock = model(torch.tensor([IDS[:PROMPT]]), cache=DynamicCache()).cache
    for layer, states, held in zip(model.model.layers, stock.layers, cache.groups[0].slot_positions(), strict=True):
        kvpress.AdaKVPress(their_press(name, ratio)).compress(
            layer.self_attn, None, states.keys, states.values, None, {}
        )
        _, heads, places = layer.self_attn.masked_key_indices
        for head, positions in enumerate(held.tolist()):
            assert set(range(PROMPT)) - set(positions) == set(places[heads == head].tolist())


@pytest.mark.parametrize(
    ("inner", "tokens", "ratio"), [("KeyDiffPress", 86, 0.2), ("KeyDiffPress", 18, 0.5), ("SnapKVPress", 85, 0.6)]
)
def test_the_chunkkv_example_equals_kvpress_s_at_awkward_lengths(backend, monkeypatch, inner, tokens, ratio):
    monkeypatch.setitem(globals(), "PROMPT", tokens)
    monkeypatch.setitem(globals(), "IDS", random_ids(tokens + 3))
    theirs, ours = kvpress.KeyDiffPress(ratio), {"_target_": "harness.cache.KeyDiff"}
    if inner == "SnapKVPress":
        theirs = kvpress.SnapKVPress(ratio, window_size=30)
        ours = {"_target_": "harness.cache.SnapKV", "window": 30, "pooling": 5, "pool": "mean"}
    cache = prompted_cache(backend, ChunkKV(ratio=ratio, inner=ours), tokens)
    expected, _ = their_logits(tiny_model(), kvpress.ChunkKVPress(theirs))
    torch.testing.assert_close(feed(backend, cache, IDS, 64)[tokens:], expected, atol=1e-3, rtol=0)


def test_the_ratio_gives_kvpress_s_count_for_any_budget():
    method = strategy("KeyDiffPress")
    for held in range(1, 300):
        for budget in range(1, held + 1):
            assert int(held * (1 - method._ratio_for(None, budget, held))) == budget


def test_a_press_gets_contiguous_tensors_in_the_model_s_dtype_and_the_weights_if_asked(calls):
    backend = backend_for(tiny_model().to(torch.bfloat16), native=False)
    our_logits(backend, strategy(f"{MINE}.Noting", ratio=0.3, attentions=True))
    call = calls[1]
    tensors = [call[name] for name in ("hidden_states", "keys", "values", "attentions")]
    assert all(
        each.dtype == torch.bfloat16 and each.is_contiguous() for each in (*tensors, *call["position_embeddings"])
    )
    assert (call["ratio"], call["attentions"].shape) == (0.3, (1, 4, PROMPT, PROMPT))


def test_weights_that_are_stored_in_16_bits_are_shown_in_float32(made_up_weights):
    narrow = tiny_model().to(torch.bfloat16)
    backend = backend_for(narrow.float())
    for parameter in backend._model.parameters():
        if parameter.ndim == 2 and backend.is_fused:
            parameter.data = parameter.data.bfloat16()
    for name in ("CriticalKVPress", "QFilterPress", "ExpectedAttentionStatsPress"):
        logits, _ = our_logits(backend, strategy(name, ratio=0.6))
        torch.testing.assert_close(logits, their_logits(narrow, their_press(name, 0.6))[0], atol=1e-3, rtol=0)


@torch.inference_mode()
def test_what_a_press_changes_or_draws_reaches_no_fork_or_other_row():
    methods = [strategy(f"{MINE}.Unruly", ratio=ratio, seed=seed) for ratio, seed in ((0.5, 0), (0.7, 0), (0.5, 1))]
    methods += [methods[0], strategy("SnapKVPress", ratio=0.5)]
    alone = [our_logits(backend_for(tiny_model(), native=False), method)[0] for method in methods]
    backend = backend_for(tiny_model(), native=False)
    prefill = backend.new_cache(shared_retention([method.retention() for method in methods]))
    feed(backend, prefill, IDS[:PROMPT], 64)
    forks = [prompted_cache(backend, method) for method in methods]
    for fork, method in zip(forks, methods, strict=True):
        fork.copy_from(prefill)
        method._prepare(backend._model)
    states = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
    together = backend.forward([Feed(fork, IDS, len(IDS), 4) for fork in forks])
    assert states == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    assert not torch.allclose(alone[0], alone[2])


@pytest.mark.parametrize("native", [True, False])
def test_a_press_may_run_the_model_to_set_itself_up(native):
    model = tiny_model()
    logits, _ = our_logits(backend_for(model, native), strategy(f"{MINE}.Calibrated", ratio=0.5))
    torch.testing.assert_close(logits, their_logits(model, presses.Calibrated(0.5))[0], atol=1e-3, rtol=0)


def test_presses_may_lie_in_a_list(backend):
    inner = [{"_target_": "kvpress.KnormPress"}, {"_target_": "kvpress.KeyDiffPress"}]
    method = strategy(f"{MINE}.Mixture", {"presses": inner, "weights": [0, 2]}, ratio=0.5)
    torch.testing.assert_close(our_logits(backend, method), our_logits(backend, KeyDiff(ratio=0.5)))


def test_a_press_is_set_up_once_before_any_step_and_is_freed_with_its_model(run, calls, monkeypatch):
    models, steps_under_way, step = [], [], Engine.step

    def noted_step(engine):
        steps_under_way.append(True)
        events = step(engine)
        steps_under_way.pop()
        return events

    monkeypatch.setattr(Engine, "step", noted_step)

    def set_up(press, model):
        models.append((weakref.ref(model.model.norm.weight), any(steps_under_way)))
        press.model = model

    monkeypatch.setattr(presses.Noting, "post_init_from_model", set_up)
    run("cache=kvpress", f"cache.press._target_={MINE}.Noting", "cache.budget=8,12", *SMALL)
    calls.clear()
    gc.collect()
    assert [(weight(), was_timed) for weight, was_timed in models] == [(None, False)]


@pytest.mark.parametrize("architecture", ["llama", "falcon", "t5"])
def test_kvpress_s_patches_reach_no_run_and_stay_for_a_script(architecture, run, tmp_path, monkeypatch):
    made = (tiny_encoder_decoder(), encoder_tokenizer()) if architecture == "t5" else (tiny_model(architecture),)
    words = (f"model.name={save(tmp_path / 'model', *made)}", "model.kernels=torch", *SMALL)
    expected = run(*words)
    # As its import does, here after the harness has registered its own attention function.
    kvpress.attention_patch.patch_attention_functions()
    patched = dict(ALL_ATTENTION_FUNCTIONS)
    assert patched["harness"].__module__ == patched["sdpa"].__module__ == "kvpress.attention_patch"
    monkeypatch.setattr(torch.nn.Module, "masked_key_indices", property(), raising=False)  # a patch would set it
    results = run(*words)
    assert manifest(results)["backend"] == manifest(expected)["backend"]
    assert results.tokens[["token_id", "nll"]].equals(expected.tokens[["token_id", "nll"]])
    assert dict(ALL_ATTENTION_FUNCTIONS) == patched


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "cache.press._target_ must name a press"),
        ("cache.press.window_size=8", "cache.press._target_ must name a press"),
        ("=kvpress.SnapKvPress", "Did you mean kvpress.SnapKVPress?"),
        ("=SnapKVPress", "Did you mean kvpress.SnapKVPress?"),
        ("=kvpress.ScorerPress", "has no `score`"),
        ("=pathlib.Path", "is no press"),
        (
            "=kvpress.SnapKVPress cache.press.window=8",
            "window is no argument of SnapKVPress. Did you mean window_size?",
        ),
        (
            "=kvpress.SnapKVPress cache.press.window_size=8.5",
            "window_size=8.5 is not valid: it must be a valid integer",
        ),
        ("=kvpress.CURPress cache.press.leverage_type=keys", "it must be 'key', 'value', 'kv_avg' or 'kv_product'"),
        ("=kvpress.SnapKVPress cache.press.compression_ratio=0.5", "Use cache.ratio=0.5"),
        ("=kvpress.CriticalKVPress", "cache.press.press._target_ needs a value"),
        ("=kvpress.CriticalKVPress cache.press.press.window_size=8", "cache.press.press._target_ must name a press"),
        (
            "=kvpress.CriticalKVPress cache.press.press._target_=kvpress.TOVAPress "
            "cache.press.press.compression_ratio=0.5",
            "Use cache.ratio=0.5",
        ),
        ("=kvpress.AdaKVPress", "cache.allocation=heads"),
        ("=kvpress.DecodingPress", "cache.schedule=periodic"),
        ("=kvpress.DMSPress", "cache.threshold"),
        ("=kvpress.KVzipPress", "cache=kvzip"),
        ("=kvpress.ChunkKVPress", "examples/chunkkv.py"),
        ("=kvpress.MergingPress", "examples/merging.py"),
        (f"={MINE}.Compressing", "has a `compress` of its own"),
        (f"={MINE}.Hooking", "has a `forward_hook` of its own"),
        ("=kvpress.CompactorPress cache.schedule=periodic", "CompactorPress only supports prefill"),
        ("=kvpress.SnapKVPress cache.schedule=periodic cache.interval=64", "use a cache.interval above 64"),
        ("=kvpress.PyramidKVPress cache.threshold=0.1", "cache.threshold would ignore"),
        ("=kvpress.PyramidKVPress cache.allocation=pyramid", "drop cache.allocation=pyramid"),
    ],
)
def test_a_press_that_cannot_run_is_refused_before_the_model_loads(run, loads, words, message):
    with pytest.raises(harness.InputError, match=re.escape(message)):
        run("cache=kvpress", *re.sub("^=", "cache.press._target_=", words).split())
    assert loads == []


def test_every_other_press_is_refused():
    for name in set(kvpress_s(kvpress.BasePress)) - {"ScorerPress", *SCORERS}:
        with pytest.raises(ValueError, match=f"{name} is no ScorerPress"):
            strategy(name)


def test_the_error_for_a_missing_kvpress_has_the_documented_line(run, monkeypatch):
    monkeypatch.setattr("harness.cache.presses.building.is_importable", lambda name: name != "fire")
    line = re.search("^pip install .*", PAGE, re.MULTILINE)[0]
    assert line.endswith(f"kvpress=={manifests.installed_version('kvpress')}")
    with pytest.raises(harness.InputError, match=re.escape(line)):
        run("cache=kvpress", "cache.press._target_=kvpress.KeyDiffPress")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", r"Faulty.score gave \[1, 2, 150, 8\] in layer 0.* here \[1, 2, 150\]"),
        ("nan", "Faulty.score gave NaN in layer 0"),
        (
            "other",
            r"Faulty failed in layer 0, which holds 150 tokens: KeyError: 'other'\nIt was raised in .*presses.py",
        ),
        ("setup", "Faulty failed in post_init_from_model: OSError: no weights for this model"),
        ("hook", "Faulty failed in post_init_from_model: it leaves hooks on the model"),
    ],
)
def test_a_press_s_fault_is_named(backend, fault, message):
    with pytest.raises(harness.InputError, match=message):
        our_logits(backend, strategy(f"{MINE}.Faulty", {"fault": fault}, ratio=0.5))


def test_a_press_that_fails_fails_only_its_own_run(run, tmp_path):
    prompts = write_prompts(tmp_path / "two.jsonl", ["Why is the sky blue?", "And at dusk?"])
    names = ("KeyDiffPress", "SnapKVPress", "NonCausalAttnPress", "ObservedAttentionPress")
    # The messages alone fit this budget, so planning cannot foresee a second compression.
    words = ("cache=kvpress", "cache.budget=22", f"prompts.path={prompts}", "sampling.max_new_tokens=4")
    results = run(*words, f"cache.press._target_={','.join(f'kvpress.{name}' for name in names)}")
    assert results.summary["status"].tolist() == ["done", "failed", "failed", "failed"]
    assert list(results.labels.values()) == list(names)
    errors = [manifest(results, number)["error"] for number in (1, 2, 3)]
    assert re.search("SnapKVPress failed in layer 0.* should be greater than the window size 64", errors[0])
    assert all(f"{name} only supports prefill" in error for name, error in zip(names[2:], errors[1:], strict=True))
    alone = tokens_by_turn(run(*words, "cache.press._target_=kvpress.KeyDiffPress"))
    assert alone.items() <= tokens_by_turn(results).items()


def test_presses_are_named_drawn_and_timed_apart(run):
    inner = (
        "cache.press._target_=kvpress.CriticalKVPress",
        "cache.press.press._target_=kvpress.KnormPress,kvpress.CURPress",
    )
    results = run("cache=kvpress", *inner, "cache.ratio=0.5", *SMALL)
    names = ["CriticalKVPress+KnormPress", "CriticalKVPress+CURPress"]
    assert list(results.labels.values()) == names
    assert len({RunStyles(results).of_run(run_id)["color"] for run_id in results.labels}) == 2
    assert [dimension.name for dimension in swept_dimensions(results)] == ["cache"]
    assert (
        len(_doing_the_same(Pair(run=each, baseline=results.runs[0], other_differences=()) for each in results.runs))
        == 2
    )


def test_only_a_run_with_a_press_is_held_to_kvpress_s_version(run, monkeypatch):
    results = run("cache=full,kvpress", "cache.press._target_=kvpress.KeyDiffPress", "cache.ratio=0.5", *SMALL)
    assert [manifest(results, number)["versions"].get("kvpress") for number in (0, 1)] == [None, "0.5.5"]
    monkeypatch.setattr(manifests, "installed_version", lambda package: "0.6.0")
    checks = harness.verify(results.path, [f"out={results.path}-again"]).runs
    assert [list(check.changes) for check in checks] == [[], ["kvpress was 0.5.5, now 0.6.0"]]


def test_the_documented_press_is_swept_compared_and_verified_from_its_folder(
    tiny_folder, elsewhere, no_page, capsys, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "200")
    file = Path("my_press.py")
    file.write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    sweep, verify = map(shlex.split, re.findall("^harness (.*)", PAGE, re.MULTILINE))
    assert main([*sweep, f"model.name={tiny_folder}", "model.device=cpu"]) == 0
    assert "ValueNormPress" in capsys.readouterr().out
    comparison = harness.load("outputs/my_press").comparison
    assert comparison["kl"].nunique() == 4
    assert (comparison["kl"] > 0).all()
    file.unlink()
    del sys.modules["my_press"]
    assert main(verify[:-1]) == 2
    assert main(verify) == 0
    (rerun,) = set(Path("outputs").iterdir()) - {Path("outputs/my_press")}
    assert tokens_by_turn(harness.load(rerun)) == tokens_by_turn(harness.load("outputs/my_press"))


def test_a_run_that_fails_again_as_it_did_verifies(run, cli, tmp_path):
    prompts = write_prompts(tmp_path / "two.jsonl", ["Why is the sky blue? " * 20, "And at dusk?"])
    words = ("cache=kvpress", "cache.press._target_=kvpress.SnapKVPress", "cache.ratio=0.5", f"prompts.path={prompts}")
    saved = run(*words, "sampling.max_new_tokens=4")
    assert (saved.summary["status"].tolist(), len(saved.turns)) == (["failed"], 1)
    status, output, _ = cli("rerun", saved.path, "--verify", f"out={tmp_path / 'again'}")
    assert (status, "It failed again" in output, "Verdict: identical" in output) == (0, True, True)
    status, output, _ = cli("rerun", saved.path, "--verify", "cache.press.window_size=4000", f"out={tmp_path / 'b'}")
    assert (status, "the rerun failed" in output, "Rounding" in output) == (1, True, False)


@pytest.mark.parametrize(
    ("words", "is_refused"),
    [
        ("cache.ratio=0.5 cache.schedule=after_prompt", True),
        ("cache.budget=4 cache.schedule=after_prompt", True),
        ("cache.ratio=0.5 prompts.conversation=continuous", True),
        ("cache.budget=400 cache.schedule=after_prompt", False),
        ("cache.ratio=0.5 cache.schedule=before_question", False),
    ],
)
def test_a_second_compression_by_a_prefill_only_press_is_refused_while_planning(cli, tmp_path, words, is_refused):
    record = {"context": "The sky is blue by day, and red at dusk.", "question": ["When is it blue?", "And red?"]}
    prompts = write_prompts(tmp_path / "two.jsonl", record, record)
    press = ("cache=kvpress", "cache.press._target_=kvpress.LeverageScorePress")
    status, _, printed = cli(*press, f"prompts.path={prompts}", *words.split(), "--dry-run")
    assert (status, "only supports prefill" in printed) == (2 * is_refused, is_refused)


def test_a_press_that_is_no_dataclass_is_told_so():
    with pytest.raises(ValueError, match="Put @dataclass above"):
        strategy(f"{MINE}.Undecorated", {"n_sink": 2})
