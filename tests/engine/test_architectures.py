import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import InputError
from harness.cache import Full, Sink, Window
from tests.driving import backend_for, journal, logits_side_by_side, logits_under, manifest, stock_greedy, stock_logits
from tests.models import ARCHITECTURES, END, EOS, random_ids, save, tiny_model

STOCK = {"falcon_alibi", "bloom", "mamba"}
FIXED_POSITIONS = {"gpt2", "opt"}
IDS = random_ids(40)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("native", [True, False])
def test_full_equals_the_stock_model(architecture, native):
    model = tiny_model(architecture)
    backend = backend_for(model, native)
    assert backend.name == ("stock" if architecture in STOCK else "packed")
    for chunk_size in (1, 7):
        actual = logits_under(backend, Full(), IDS, chunk_size)
        torch.testing.assert_close(actual, stock_logits(model, IDS), atol=5e-4, rtol=0)


@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - STOCK - FIXED_POSITIONS))
@pytest.mark.parametrize("native", [True, False])
def test_sink_and_window_equal_encoding_the_kept_tokens(architecture, native):
    model = tiny_model(architecture)
    # With the first layer's attention silenced, keys depend on no other token, and the last layer is under test.
    silenced = tiny_model(architecture)
    for name, parameter in silenced.named_parameters():
        if ".0." in name and name.rpartition(".")[0].endswith(("o_proj", "attention.dense", "out_proj")):
            parameter.data.zero_()
    sizes = list(itertools.product((8, 14), (0, 2)))
    strategies = [Sink(budget=budget, sinks=sinks) if sinks else Window(budget=budget) for budget, sinks in sizes]
    for oracle in (tiny_model(architecture, num_hidden_layers=1), silenced):
        backend = backend_for(oracle, native)
        expected = [stock_logits(oracle, IDS[:sinks] + IDS[sinks - budget :])[-1] for budget, sinks in sizes]
        for chunk_size in (1, 7):
            actual = [logits[-1] for logits in logits_side_by_side(backend, strategies, IDS, chunk_size)]
            torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)
    assert not torch.allclose(stock_logits(model, IDS)[-1], stock_logits(silenced, IDS)[-1], atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_near_to_float32_as_stock_is(dtype):
    model = tiny_model(num_hidden_layers=1)
    kept = IDS[:2] + IDS[-10:]
    exact = stock_logits(model, kept)[-1]
    frequencies = model.model.rotary_emb.inv_freq
    model = model.to(dtype)
    model.model.rotary_emb.inv_freq = frequencies  # from_pretrained leaves these in float32
    stock_error = (stock_logits(model, kept)[-1] - exact).norm()
    for chunk_size in (1, 7):
        ours = logits_under(backend_for(model), Sink(budget=12, sinks=2), IDS, chunk_size)[-1]
        assert (ours - exact).norm() < 3 * stock_error


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_neox", "gptj", "gpt2", "bloom"])
def test_half_precision_follows_stock_in_the_same_dtype(tmp_path, architecture, dtype):
    exact = tiny_model(architecture)
    exact.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    backend, stock = backend_for(model), stock_logits(model, IDS).float()
    assert backend.name == ("stock" if architecture in STOCK else "packed")
    rounding = (stock - stock_logits(exact, IDS)).norm()
    for chunk_size in (1, 40):
        ours = logits_under(backend, Full(), IDS, chunk_size)
        assert ours.dtype == getattr(torch, dtype)
        assert (ours - stock).norm() < 1.5 * rounding


def test_a_model_that_mixes_tokens_outside_attention_is_caught():
    model = tiny_model()
    assert backend_for(model).name == "packed"
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + output.roll(1, dims=1))
    with pytest.raises(InputError, match="fed a piece at a time"):
        backend_for(model)


def test_the_stock_back_end_holds_a_conversation(run, tmp_path):
    model = tiny_model("bloom")
    results = run(f"model.name={save(tmp_path / 'm', model)}", "prompts.limit=2", "sampling.max_new_tokens=6")
    assert manifest(results)["backend"] == "stock"
    for turn in journal(results):
        assert turn["response_ids"] == stock_greedy(model, turn["context"], 6, eos_token_id=[EOS, END])


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("gpt2", ["cache=sink"], "cache.positions=original or cache=recompute"),
        ("gpt2", ["runner.on_overflow=continue"], "learned"),
        ("gptj", ["runner.on_overflow=continue"], "1024 in all"),
        ("falcon_alibi", ["cache=full,sink"], r"\(falcon\) are ALiBi"),
        ("bloom", ["cache=window", "cache.positions=original"], "cache=window cannot run on .*BloomForCausalLM"),
    ],
)
def test_what_cannot_work_is_refused_by_name(run, tmp_path, architecture, overrides, message):
    with pytest.raises(InputError, match=message):
        run(f"model.name={save(tmp_path / 'm', tiny_model(architecture))}", *overrides)
    assert not (tmp_path / "out0").exists()
