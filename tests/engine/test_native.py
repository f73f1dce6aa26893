import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import harness
from harness import InputError
from harness.cache import H2O, Full, Sink, SnapKV
from harness.engine.backends.base import Feed
from harness.engine.cpu_kernels import decoder, jit
from harness.engine.cpu_kernels import decoder as linears
from harness.engine.cpu_kernels import linear as pointwise
from harness.engine.cpu_kernels.attention import attend_prompt, attend_tokens
from harness.engine.cpu_kernels.linear import as_weights, empty, project
from harness.engine.cpu_kernels.openmp import HAS_TEAM
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import open_checkpoint
from harness.engine.native import FAMILIES
from harness.settings import ModelSettings
from tests.driving import backend_for, feed, journal, logits_under, manifest, stock_logits
from tests.models import random_ids, save, tiny_model

pytestmark = pytest.mark.skipif(not HAS_TEAM, reason="the native kernels need torch's OpenMP on Linux")

IDS = random_ids(40)
QUICK = ("prompts.limit=2", "sampling.max_new_tokens=8")


def loaded(folder, **settings):
    return LoadedModel(open_checkpoint(ModelSettings(name=str(folder), device="cpu", **settings)))


def with_biases(model):
    """They start at zero, and norms at one, which would hide a fault."""
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 110), st.integers(1, 3))
@example(rows=69, width=64, tokens=3, threads=2)  # a single token reads such rows in several streams
def test_a_linear_layer_of_any_shape_equals_float64_and_no_token_depends_on_another(
    dtype, rows, width, tokens, threads
):
    torch.manual_seed(0)
    weights, bias, inputs = torch.randn(rows, width).to(dtype), torch.randn(rows), torch.randn(tokens, width)
    linear, out, alone = (as_weights(weights), bias.numpy()), empty(tokens, rows), empty(min(tokens, 1), rows)
    project(linear, inputs.numpy(), out, threads)
    np.testing.assert_allclose(out, inputs.double() @ weights.double().T + bias, atol=2e-5)
    project(linear, inputs[-1:].numpy(), alone, 1)
    np.testing.assert_array_equal(alone, out[-1:])


def test_exp_is_within_two_units_in_the_last_place_and_keeps_nan():
    numbers = np.linspace(-87, 88, 20_001, dtype=np.float32)
    np.testing.assert_allclose(list(map(pointwise.exp, numbers)), np.exp(numbers.astype(float)), rtol=2 * 2**-23)
    assert np.isnan(pointwise.exp(np.float32("nan")))


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=80))
def test_the_largest_float(values):
    assert pointwise.largest(np.float32(values)) == max(values)


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_stay_in_16_bits_and_give_the_logits_of_stock_float32(tmp_path, family):
    dtype = torch.float16 if family == "gpt_neox" else torch.bfloat16
    folder = save(tmp_path, with_biases(tiny_model(family)).to(dtype))
    model, stock = loaded(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert model.compute_path == ("fused" if family in ("llama", "mistral", "qwen2", "qwen3") else "mixed")
    assert model.weights_bytes < 0.53 * 4 * stock.num_parameters()
    for chunk_size in (1, 7):
        logits = logits_under(model.backend(Full()), Full(), IDS, chunk_size)
        torch.testing.assert_close(logits, stock_logits(stock, IDS), atol=5e-4, rtol=0)


def test_weights_are_never_rounded_on_a_config_s_word(tmp_path):
    config = save(tmp_path, model := tiny_model()) / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    assert '"bfloat16"' in config.read_text()
    logits = logits_under(loaded(tmp_path).backend(Full()), Full(), IDS, 7)
    torch.testing.assert_close(logits, stock_logits(model, IDS), atol=5e-4, rtol=0)


@pytest.mark.parametrize("head_dim", [8, 24, 88])
@torch.inference_mode()
def test_decoding_equals_torch_s_attention_and_is_the_same_in_any_batch(head_dim):
    model = with_biases(tiny_model(head_dim=head_dim, attention_bias=True, mlp_bias=True))
    backend, strategy = backend_for(model), Sink(budget=12, sinks=2)
    assert (backend.is_fused, backend.kernel) == (True, "native")
    alone = logits_under(backend, strategy, IDS, 1)
    torch.testing.assert_close(
        alone, logits_under(backend_for(model, native=False), strategy, IDS, 1), atol=5e-4, rtol=0
    )

    decoding, other, chunked = (backend.new_cache(kind.retention()) for kind in (strategy, Full(), strategy))
    feed(backend, decoding, IDS[:30], 1)
    feed(backend, other, IDS[:5], 5)
    together = backend.forward([Feed(chunked, IDS, 9, 0), Feed(other, IDS, 6, 1), Feed(decoding, IDS, 31, 1)])[2]
    assert torch.equal(together[0], alone[30])


def test_a_decoder_that_gives_other_logits_is_passed_over(monkeypatch, tiny_folder):
    norm = decoder._norm
    monkeypatch.setattr(decoder, "_norm", lambda module: (norm(module)[0], 10.0))
    assert loaded(tiny_folder).compute_path == "mixed"


def test_wrong_products_are_refused(monkeypatch, tiny_folder):
    monkeypatch.setattr(linears, "project", lambda linear, inputs, out, threads: out.fill(0))
    with pytest.raises(InputError, match=r"model\.kernels=torch"):
        loaded(tiny_folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_saving_over_a_checkpoint_leaves_the_loaded_model_as_it_was(tmp_path, dtype):
    backend = loaded(save(tmp_path, tiny_model().to(dtype))).backend(Full())
    before = logits_under(backend, Full(), IDS, 7)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(5000))
    assert torch.equal(logits_under(backend, Full(), IDS, 7), before)


def doubled(number):
    return 2 * number


def test_compiled_kernels_are_kept_by_signature_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch):
    def hits(*numbers):
        fresh = jit.kernel()(doubled)
        assert [fresh(number) for number in numbers] == [2 * number for number in numbers]
        return sum(fresh.stats.cache_hits.values())

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert [hits(3), hits(1.5), hits(1.5, 3)] == [0, 0, 2]
    first, _ = tmp_path.glob("*/*")
    first.write_bytes(first.read_bytes()[:-100] + bytes(100))
    assert [hits(1.5, 3), hits(1.5, 3)] == [1, 2]
    monkeypatch.setattr(jit, "_version", lambda: "another")
    assert hits(3) == 0


@pytest.mark.usefixtures("unrendered_charts")
def test_every_cache_takes_one_path_and_kernel_and_gets_a_speed_ratio(run):
    results = run("cache=full,sink,h2o,snapkv", "cache.bits=null,4", "cache.budget=16", "runner.batch_size=1", *QUICK)
    assert results.summary[["compute_path", "attention"]].to_numpy().tolist() == [["fused", "native"]] * 8
    assert harness.compare(results.path).comparison["decode_speed_ratio"].notna().sum() == 7


def test_the_kernels_can_be_turned_off_and_give_the_same_tokens(run):
    results = run("model.kernels=auto,torch", "sampling=nucleus", *QUICK)
    assert [(manifest(results, n)["compute_path"], manifest(results, n)["attention"]) for n in (0, 1)] == [
        ("fused", "native"),
        ("torch", "sdpa"),
    ]
    native, portable = ([turn["response_ids"] for turn in journal(results, number)] for number in (0, 1))
    assert native == portable


@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", ""], ids=["avx2", "baseline"])
def test_older_cpus_with_no_compiler(tmp_path, features):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU lacks AVX2")
    program = (
        "import torch; from harness.engine.cpu_kernels import linear, vectors; assert vectors.LANES < 16\n"
        "w = torch.randn(37, 45).to(torch.float16 if vectors.READS_FLOAT16 else torch.bfloat16)\n"
        "x, out = torch.randn(13, 45), linear.empty(13, 37)\n"
        "linear.project((linear.as_weights(w), linear.empty(0)), x.numpy(), out, 2)\n"
        "torch.testing.assert_close(torch.from_numpy(out), x @ w.float().T)\n"
        "import numba; from harness.cache.paged import pool as q\n"
        "codes, scales = q.quantise_keys(x[:, :32] * torch.logspace(-6, 3, 32), torch.ones(13, dtype=torch.bool), 4)\n"
        "unpack, out = vectors.unpack_codes(by_channel=True), linear.empty(1, 32)\n"
        "arrays = codes.numpy(), scales.view(1, -1).view(torch.int16).numpy(), out\n"
        "numba.njit(lambda a, b, c: unpack(a, 5, b, 0, c, 0))(*arrays)\n"
        "assert torch.equal(torch.from_numpy(out[0]), q.dequantise_keys(codes[5], scales, 4))"
    )
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | target | {"PATH": ""}, check=True)


def test_one_compiled_form_of_attention_serves_every_cache_so_that_none_is_compiled_while_timed():
    for architecture in ("llama", "mistral", "gpt_neox"):
        backend = backend_for(tiny_model(architecture))
        for strategy in (Sink(budget=8, bits=4), H2O(budget=8), SnapKV(budget=8, bits=8)):
            for chunk_size in (1, 7):
                logits_under(backend, strategy, IDS, chunk_size)
    assert (len(attend_tokens.signatures), len(attend_prompt.signatures)) == (1, 1)


def test_torch_s_kernels_need_no_numba(tiny_folder, tmp_path):
    words = [
        f"model.name={tiny_folder}",
        "model.kernels=torch",
        "model.device=cpu",
        "cache=full,h2o",
        "cache.budget=16",
    ]
    words += ["sampling=nucleus", *QUICK, "runner.report=false", f"out={tmp_path}/out"]
    program = (
        "import sys; sys.modules['numba'] = sys.modules['llvmlite'] = None; import harness\n"
        "from tests.processes import shorten_timings; shorten_timings()\n"
        f"results = harness.run({words}); assert results.comparison['kl'].item() > 0"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
