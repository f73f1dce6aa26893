"""What a method of the user's own may read, choose and rewrite, against the stock model and plain tensors."""

import math
from typing import ClassVar

import pytest
import torch
from transformers import DynamicCache

from harness import InputError
from harness.cache import H2O, RKV, UNBOUNDED, KeyDiff, KNorm, PromptScored, Reads, Scored, Sink, SnapKV, Wrapped
from harness.cache.retention import shared_retention
from harness.cache.strategies import rkv
from harness.engine.backends.graphs import DecodeGraphs
from harness.records import PromptSpan
from tests.cache.test_schedules import IDS, assert_close, backend, model, new_cache
from tests.driving import backend_for, feed
from tests.engine.test_device import answers, engine_with, step_costs
from tests.simulated import DEVICE, simulated


class Spy(PromptScored):
    tokens: int = UNBOUNDED
    seen: ClassVar[list] = []

    def reads(self):
        return Reads(hidden_states=self.tokens)

    def score(self, prompt):
        self.seen.append((prompt.layer, prompt.tokens, prompt.hidden_states, prompt.module))
        return prompt.positions

    def layer_budget(self, prompt):
        return prompt.tokens


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("chunk_size", [1, 7])
@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (UNBOUNDED, [(0, 20), (20, 24), (24, 28), (30, 33), (33, 37)]),
        (6, [(14, 20), (18, 24), (22, 28), (30, 33), (31, 37)]),
    ],
)
@torch.inference_mode()
def test_hidden_states_are_the_stock_attention_modules_inputs(native, chunk_size, tokens, expected):
    Spy.seen.clear()
    strategy = Spy(tokens=tokens, schedule="periodic", interval=4)
    store = new_cache(backend(native), strategy, [PromptSpan(0, 20), PromptSpan(30, 33)])
    feed(backend(native), store, IDS[:40], chunk_size)
    stock = model()(torch.tensor([IDS]), output_hidden_states=True).hidden_states

    assert [(stop - len(hidden), stop) for layer, stop, hidden, _ in Spy.seen if layer == 0] == expected
    for number, stop, hidden, module in Spy.seen:
        layer = model().model.layers[number]
        assert_close(hidden, layer.input_layernorm(stock[number])[0, stop - len(hidden) : stop])
        assert_close(hidden @ module.q_proj.weight.T, layer.self_attn.q_proj(hidden))


@torch.inference_mode()
def test_a_module_of_16_bit_weights_reads_in_float32_and_cannot_change_the_model():
    Spy.seen.clear()
    packed = backend_for(model().__class__(model().config).bfloat16())
    feed(packed, new_cache(packed, Spy(), [PromptSpan(0, 9)]), IDS[:10], 10)
    *_, hidden, module = Spy.seen[0]
    module.added = torch.nn.Identity()
    assert packed.layers[0].module.q_proj.weight.dtype == torch.bfloat16
    assert not hasattr(packed.layers[0].module, "added")
    assert_close(hidden @ module.q_proj.weight.T, module.q_proj(hidden))


class Same(PromptScored):
    inner: Wrapped = KeyDiff()

    def score(self, prompt):
        return prompt.scores_of(self.inner)


@pytest.mark.parametrize(
    ("method", "options"), [(H2O, {}), (RKV, {}), (Sink, {}), (SnapKV, {"window": 4, "pool": "mean"})]
)
@pytest.mark.parametrize("schedule", [{"schedule": "after_prompt"}, {"schedule": "periodic", "interval": 3}])
def test_a_wrapped_score_keeps_what_its_method_does(method, options, schedule):
    wrapper = Same(budget=24, inner={"_target_": method.target(), **options}, **schedule)
    plain = method(budget=24, **options, **schedule)
    assert_close(*(feed(backend(), new_cache(backend(), strategy), IDS, 7) for strategy in (wrapper, plain)))


class ThirdsHalved(KeyDiff):
    """Head 0 keeps every third token, and the others keep layer + 2. Kept values are halved, and keys turned round."""

    def choose_tokens(self, prompt, scores):
        is_kept = prompt.positions < prompt.layer + 2
        is_kept[0] = prompt.positions[0] % 3 == 0
        return is_kept

    def rewrite_states(self, prompt, is_kept):
        assert is_kept.equal(self.choose_tokens(prompt, None))
        return -prompt.keys, prompt.values / 2


@torch.inference_mode()
def test_chosen_tokens_stay_with_their_new_states_and_the_shared_prefill_is_untouched():
    strategy = ThirdsHalved(schedule="after_prompt")
    prefill = backend().new_cache(shared_retention([strategy.retention()]))
    feed(backend(), prefill, IDS[:40], 40)
    store = new_cache(backend(), strategy, [PromptSpan(0, 40)])
    store.copy_from(prefill)
    logits = feed(backend(), store, IDS[:41], 1)

    stock = DynamicCache(config=model().config)
    model()(torch.tensor([IDS[:40]]), cache=stock)
    hooks = []
    for number, (states, layer) in enumerate(zip(stock.layers, model().model.layers, strict=True)):
        states.keys, states.values = -states.keys, states.values / 2
        is_seen = torch.stack([torch.arange(41) % 3 == 0, torch.arange(41) < number + 2])
        is_seen[:, 40] = True
        mask = torch.where(is_seen, 0, -math.inf).repeat_interleave(2, dim=0)[None, :, None]
        hooks.append(
            layer.self_attn.register_forward_pre_hook(
                lambda _, args, kwargs, mask=mask: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
            )
        )
    expected = model()(torch.tensor([IDS[40:41]]), cache=stock).logits[0]
    for hook in hooks:
        hook.remove()
    assert_close(logits, expected)
    assert_close(feed(backend(), prefill, IDS[:41], 1), model()(torch.tensor([IDS[:41]])).logits[0, 40:])


class ShortKeys(Scored):
    def score(self, held):
        assert (held.positions >= 0).all()
        return -held.keys.norm(dim=-1)


@pytest.mark.parametrize("allocation", ["heads", "global"])
def test_a_score_for_one_row_serves_heads_that_hold_unequally_many(allocation):
    settings = {"budget": 20, "schedule": "periodic", "interval": 3, "allocation": allocation}
    strategies = (ShortKeys(**settings), KNorm(**settings))
    assert_close(*(feed(backend(), new_cache(backend(), strategy), IDS, 7) for strategy in strategies))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": "while_decoding"}, "choose_tokens applies when a cache is compressed"),
        ({"allocation": "heads"}, "cache.allocation would have no effect"),
        ({"threshold": 0.0}, "cache.threshold would have no effect"),
        ({"bits": 8}, "which cache.bits stores as codes"),
    ],
)
def test_settings_that_a_hook_would_override_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ThirdsHalved(**settings)


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("choose_tokens", lambda self, prompt, scores: scores.topk(3).indices, r"gave \[2, 3\] of torch.int64"),
        ("rewrite_states", lambda self, prompt, is_kept: prompt.values, "must give keys and values"),
        ("rewrite_states", lambda self, prompt, is_kept: (prompt.keys, prompt.values / 0), "NaN or infinity"),
        ("score", lambda self, prompt: prompt.hidden_states, "must return Reads\\(hidden_states=N\\)"),
    ],
)
def test_a_hook_s_wrong_result_is_named(hook, function, message):
    wrong = type("Wrong", (Same,), {"__module__": __name__, hook: function})
    with pytest.raises(InputError, match=message):
        feed(backend(), new_cache(backend(), wrong(ratio=0.5)), IDS, 84)


def test_a_user_s_field_may_be_called_threshold():
    class Newest(Scored):
        threshold: float = 1e9

        def score(self, held):
            return held.positions

    strategies = (Newest(budget=20, schedule="periodic"), Sink(budget=20, sinks=0, schedule="periodic"))
    assert_close(*(feed(backend(), new_cache(backend(), strategy), IDS, 7) for strategy in strategies))


def test_a_subclass_may_give_the_interval_and_the_threshold_other_defaults():
    class Often(Same):
        interval: int = 3

    class Strict(KeyDiff):
        threshold: float | None = -0.2

    pairs = [
        (Often(budget=20, schedule="periodic"), KeyDiff(budget=20, schedule="periodic", interval=3)),
        (Strict(), KeyDiff(threshold=-0.2)),
    ]
    for pair in pairs:
        assert_close(*(feed(backend(), new_cache(backend(), strategy), IDS, 7) for strategy in pair))


def test_a_user_s_threshold_that_ours_would_hide_is_refused():
    class Knobs:
        threshold: float = 2.0

    for bases, members in (((ShortKeys, Knobs), {}), ((ShortKeys,), {"threshold": lambda self: 2.0})):
        with pytest.raises(InputError, match=r"clashes with cache\.threshold"):
            type("Clashing", bases, {"__module__": __name__, **members})


class ByHiddenStates(PromptScored):
    def reads(self):
        return Reads(queries=2, hidden_states=UNBOUNDED)

    def score(self, prompt):
        direction = prompt.hidden_states.mean(dim=0)[: prompt.keys.shape[2]] + prompt.queries.mean(dim=(0, 1, 2))
        return prompt.keys @ direction


@pytest.mark.parametrize("method", [RKV, ByHiddenStates])
def test_steps_that_log_are_replayed_as_graphs(monkeypatch, method):
    strategy = method(budget=16, schedule="periodic", interval=10)
    with simulated(monkeypatch) as device:
        packed = device.backend_for(model())
        expected = answers(engine_with(packed, strategy, 3, 24))
        packed.graphs = DecodeGraphs(DEVICE)
        assert answers(engine_with(packed, strategy, 3, 24)) == expected
        assert packed.graphs.replays == 23


@pytest.mark.parametrize("tokens", [1, 40, 200])
def test_r_kv_s_search_finds_the_newest_similar_key_however_far_back_it_is(monkeypatch, tokens):
    monkeypatch.setattr(rkv, "_COSINES", 1000)
    keys = torch.nn.functional.normalize(torch.randn(3, tokens, 20, generator=torch.Generator().manual_seed(0)), dim=2)
    expected = [
        [
            max((n for n, cosine in enumerate(row) if cosine > 0.5 and n != own), default=0)
            for own, row in enumerate(head)
        ]
        for head in (keys @ keys.mT).tolist()
    ]
    assert rkv._newest_similar(keys).tolist() == expected
    with simulated(monkeypatch):
        assert rkv._newest_similar(keys.to(DEVICE)).tolist() == expected


@pytest.mark.parametrize("method", [KeyDiff, RKV])
@pytest.mark.parametrize(
    ("architecture", "allocation"), [("llama", "uniform"), ("llama", "heads"), ("gemma2", "global")]
)
def test_a_gpu_that_scores_layers_together_keeps_what_a_cpu_does(monkeypatch, method, architecture, allocation):
    strategy = method(budget=16, schedule="periodic", interval=5, allocation=allocation)
    on_cpu = engine_with(backend(False, architecture), strategy, 2, 12, on=torch.device("cpu"))
    expected = answers(on_cpu)
    with simulated(monkeypatch) as device:
        assert answers(engine_with(device.backend_for(model(architecture)), strategy, 2, 12)) == expected


def test_r_kv_compresses_without_waiting_for_the_device(monkeypatch):
    with simulated(monkeypatch) as device:
        engine = engine_with(device.backend_for(model()), RKV(budget=16, interval=4), 2, 12)
        assert step_costs(device, engine, 10)[1] == 1
