import importlib.util

import pytest
import torch
from transformers import AutoModelForCausalLM

import harness
from harness.cache import H2O, Full, Sink
from harness.engine.backends.fast_paths import use_triton
from tests.driving import backend_for, journal, manifest, stock_greedy
from tests.engine.test_device import engine_with
from tests.models import END, EOS, encoder_tokenizer, save, save_adapter, tiny_encoder_decoder, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SCORING = ("task=score", "prompts.limit=4", "cache=full,window,sink,recompute", "cache.budget=16")
QUICK = ("prompts.limit=2", "sampling.max_new_tokens=10")
ON_GPU = ("model.device=cuda", "model.dtype=float32")


def assert_same_losses(one, other, tolerance=1e-3):
    assert one.tokens["nll"].tolist() == pytest.approx(other.tokens["nll"].tolist(), abs=tolerance)


def test_a_gpu_gives_the_cpu_s_losses(run):
    on_cpu, on_gpu = run(*SCORING), run(*SCORING, *ON_GPU)
    assert_same_losses(on_gpu, on_cpu)
    assert (on_gpu.summary["peak_memory_bytes"] > on_gpu.summary["weights_bytes"]).all()
    half = run(*SCORING, "model.device=cuda")
    assert half.summary["perplexity"].tolist() == pytest.approx(on_cpu.summary["perplexity"].tolist(), rel=0.1)


@pytest.mark.parametrize("kind", ["beams", "encoder-decoder", "adapter", "8 bits"])
def test_a_gpu_gives_the_cpu_s_tokens(run, tmp_path, kind):
    if kind == "8 bits":
        pytest.importorskip("torchao")
    overrides = {
        "beams": lambda: ["sampling=beam", "cache=sink", "cache.budget=16"],
        "encoder-decoder": lambda: [f"model.name={save(tmp_path / 't5', tiny_encoder_decoder(), encoder_tokenizer())}"],
        "adapter": lambda: [f"model.adapters={save_adapter(tmp_path / 'adapter', tiny_model())}"],
        "8 bits": lambda: ["model.load_8bit=true"],
    }[kind]()
    on_cpu, on_gpu = run(*QUICK, *overrides), run(*QUICK, *overrides, *ON_GPU)
    assert on_gpu.turns["response"].tolist() == on_cpu.turns["response"].tolist()


def test_a_gpu_gives_the_cpu_s_comparison_of_every_strategy(run):
    sweep = (*QUICK, "cache=full,sink,h2o,tova,snapkv,random", "cache.bits=null,8", "cache.budget=16")
    on_cpu, on_gpu = (run(*sweep, "runner.compare=true", *device).comparison for device in ((), ON_GPU))
    assert on_gpu["kl"].tolist() == pytest.approx(on_cpu["kl"].tolist(), rel=0.1, abs=1e-3)


def test_samples_verify_on_the_other_kind_of_device_and_in_other_batches(run, tmp_path):
    for device, draws, other in (("cpu", "host", "cuda"), ("cuda", "device", "cpu")):
        saved = run(*QUICK, "sampling=nucleus", "sampling.samples=2", "model.dtype=float32", f"model.device={device}")
        assert manifest(saved)["draws"] == draws
        elsewhere = [f"model.device={other}", "runner.batch_size=1", f"out={tmp_path / other}"]
        assert harness.verify(saved.path, elsewhere).verdict != "different"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_the_store_serves_and_a_cache_that_evicts_nothing_has_no_kl(run, dtype):
    sweep = (*QUICK, "cache=full,sink,h2o", "cache.budget=900", "runner.chunk_size=16", "runner.compare=true")
    results = run(*sweep, "model.device=cuda", f"model.dtype={dtype}")
    assert (manifest(results)["backend"], results.comparison["kl"].tolist()) == ("packed", [0, 0])


def test_eight_bits_on_a_float16_checkpoint_give_finite_logits(run, tmp_path):
    pytest.importorskip("torchao")
    name = f"model.name={save(tmp_path / 'half', tiny_model().half())}"
    summary = run(*QUICK, name, "model.device=cuda", "model.load_8bit=true").summary
    assert summary[["status", "guarded_tokens"]].to_numpy().tolist() == [["done", 0]]


def test_the_default_path_gives_the_tokens_of_torch_s_plain_steps(run):
    sweep = (*QUICK, *ON_GPU, "cache=full,sink,h2o,snapkv", "cache.bits=null,4", "cache.budget=16", "prompts.limit=3")
    plain, default = run(*sweep, "model.kernels=torch", "model.cuda_graphs=false"), run(*sweep)
    for results, path in ((plain, ("sdpa", "torch")), (default, ("triton", "cuda_graphs"))):
        assert set(zip(results.summary["attention"], results.summary["compute_path"], strict=True)) == {path}
    assert default.turns["response"].tolist() == plain.turns["response"].tolist()


@pytest.mark.parametrize("strategy", [Full(), Sink(budget=16), H2O(budget=16), Sink(budget=16, bits=4)], ids=str)
def test_a_decode_step_waits_for_the_gpu_twice_at_most(strategy):
    backend = backend_for(tiny_model().to("cuda", torch.bfloat16))
    assert use_triton(backend) is None
    engine = engine_with(backend, strategy, 4, 40, on=torch.device("cuda"))
    engine.step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for _ in range(34):
            with pytest.warns(UserWarning, match="synchroniz") as waits:
                engine.step()
            assert len(waits) <= 2
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_peak_memory_tells_a_small_cache_from_a_large_one(run, tmp_path):
    name = f"model.name={save(tmp_path / 'deep', tiny_model(num_hidden_layers=16, head_dim=64))}"
    text = (f"prompts.message={'~' * 1000}", "task=score", "runner.chunk_size=32")
    summary = run(name, *text, *ON_GPU, "cache=full,sink", "cache.budget=64").summary
    assert -summary["peak_memory_bytes"].diff().iloc[1] > -0.8 * summary["cache_bytes"].diff().iloc[1]


def test_layers_left_in_main_memory_give_the_same_losses(run):
    offloaded = run(*SCORING, *ON_GPU, "model.max_gpu_memory=150KB", "model.cpu_offloading=true")
    assert manifest(offloaded)["placement"].keys() == {"cuda:0", "cpu"}
    assert_same_losses(offloaded, run(*SCORING))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_layers_on_two_gpus_give_the_same_losses(run, tmp_path):
    deep = f"model.name={save(tmp_path / 'deep', tiny_model(num_hidden_layers=16))}"
    spread = run(*SCORING, deep, *ON_GPU, "model.num_gpus=2")
    assert manifest(spread)["placement"].keys() == {"cuda:0", "cuda:1"}
    assert_same_losses(spread, run(*SCORING, deep, *ON_GPU))


@pytest.mark.skipif(importlib.util.find_spec("flash_attn") is None, reason="needs flash-attn")
def test_flash_attention_gives_the_tokens_of_generate_with_that_kernel(run, tiny_folder):
    kernel = "flash_attention_2"
    results = run(
        "prompts.message=Hello", QUICK[1], "model.device=cuda", "model.dtype=float16", f"model.attention={kernel}"
    )
    stock = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype="float16", attn_implementation=kernel).cuda()
    (turn,) = journal(results)
    assert results.summary["attention"].item() == kernel
    assert manifest(results)["backend"] == "packed"
    assert turn["response_ids"] == stock_greedy(stock, turn["context"], 10, eos_token_id=[EOS, END])
