"""Where the weights are, how they are stored, and which kernel reads them."""

import dataclasses
import importlib.util

import accelerate
import peft
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM

import harness
from harness import InputError
from harness.analysis.caveats import idle_gpus
from harness.cache.paged import attention
from harness.engine.models import placement, weights
from harness.engine.models.checkpoint import open_checkpoint
from harness.settings import ModelSettings
from tests.driving import answer_of, chat_ids, journal, manifest, pretend_gpus, stock_greedy
from tests.models import (
    END,
    EOS,
    byte_tokenizer,
    encoder_tokenizer,
    save,
    save_adapter,
    tiny_encoder_decoder,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("no_table_files")

QUICK = ("prompts.limit=1", "sampling.max_new_tokens=10")
IDS = chat_ids(byte_tokenizer(), "Hello")


def stock_tokens(model, ids=IDS):
    return stock_greedy(model, ids, 10, eos_token_id=[EOS, END])


def chat_tokens(folder, **model):
    loaded = harness.ChatModel({"model": {"name": folder, "device": "cpu", **model}})
    return answer_of(loaded, "Hello", max_new_tokens=10, repetition_penalty=1.0).response_ids


def test_a_model_partly_on_disk_gives_the_tokens_of_generate(run):
    results = run(*QUICK, "model.max_cpu_memory=null,150KB", "cache=full,sink", "cache.budget=16")
    summary = results.summary
    runs = {
        key: number
        for number, key in enumerate(zip(summary["cache"], summary["model.max_cpu_memory"].notna(), strict=True))
    }
    offloaded = manifest(results, runs["full", True])
    assert offloaded["placement"].keys() == {"cpu", "disk"}
    assert offloaded["weights_bytes"] == 4 * tiny_model().num_parameters()
    for turn in journal(results, runs["full", True]):
        assert turn["response_ids"] == stock_tokens(tiny_model(), turn["context"])
    in_memory, on_disk = (
        [turn["response_ids"] for turn in journal(results, runs["sink", way])] for way in (False, True)
    )
    assert in_memory == on_disk
    assert any("offloaded" in caveat for caveat in results.caveats)


def test_the_other_back_ends_run_offloaded(tmp_path):
    bloom, t5 = tiny_model("bloom"), tiny_encoder_decoder()
    assert chat_tokens(save(tmp_path / "bloom", bloom), max_cpu_memory="1KB") == stock_tokens(bloom)
    expected = stock_greedy(t5, encoder_tokenizer().encode("Hello"), 10)
    assert chat_tokens(save(tmp_path / "t5", t5, encoder_tokenizer()), max_cpu_memory="120KB") == expected


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox"])
def test_8_bit_weights_give_the_tokens_of_torchao_s_own_model(tmp_path, architecture):
    model = tiny_model(architecture)
    folder, adapter = save(tmp_path / "m", model), save_adapter(tmp_path / "a", model)
    quantize_(model.base_model, Int8WeightOnlyConfig(set_inductor_config=False))
    assert chat_tokens(folder, load_8bit=True) == stock_tokens(model)
    assert torch.get_float32_matmul_precision() == "highest"

    for part in model.base_model.modules():
        if isinstance(part, torch.nn.Linear):
            part.weight = torch.nn.Parameter(part.weight.dequantize())
    merged = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    assert chat_tokens(folder, load_8bit=True, adapters=adapter) == stock_tokens(merged)


def test_8_bit_weights_can_be_offloaded(tiny_folder, monkeypatch):
    expected, load = chat_tokens(tiny_folder, load_8bit=True), weights._from_pretrained

    def offloading(*arguments):
        model = load(*arguments)
        accelerate.cpu_offload(model.model.layers[1], torch.device("cpu"))
        model.hf_device_map = {"": "cpu"}
        return model

    monkeypatch.setattr(weights, "_from_pretrained", offloading)
    assert chat_tokens(tiny_folder, load_8bit=True) == expected


def test_a_gpu_run_that_would_use_no_gpu_is_refused_and_idle_gpus_are_named(tiny_folder, monkeypatch):
    checkpoint = open_checkpoint(ModelSettings(name=str(tiny_folder), device="cpu"))
    on_gpu = checkpoint.settings.model_copy(update={"device": "cuda", "cpu_offloading": True})
    monkeypatch.setattr(weights, "weight_limits", lambda settings: {"cpu": 10**9})
    monkeypatch.setattr(weights, "devices_of", lambda settings: [torch.device("cpu")])
    with pytest.raises(InputError, match="the CPU would do all the work"):
        weights.load_weights(dataclasses.replace(checkpoint, settings=on_gpu))
    assert "only 1 of the 2" in idle_gpus({"cuda:0": 9, "cpu": 1}, 2)


def test_8_bit_weights_are_another_run_and_counted_as_stored(run):
    summary = run(*QUICK, "model.load_8bit=false,true").summary
    linear = [part.weight for part in tiny_model().model.modules() if isinstance(part, torch.nn.Linear)]
    saved, rows = sum(3 * weight.numel() for weight in linear), sum(map(len, linear))
    assert saved - 8 * rows <= summary["weights_bytes"].iloc[0] - summary["weights_bytes"].iloc[1] <= saved - 4 * rows


def test_a_model_with_nothing_to_quantise_is_refused(tmp_path):
    with pytest.raises(InputError, match="has none"):
        chat_tokens(save(tmp_path, tiny_model("gpt2")), load_8bit=True)


def test_the_kernel_asked_for_is_the_one_used_and_recorded(run, monkeypatch):
    calls, fused = [], attention.scaled_dot_product_attention
    monkeypatch.setattr(attention, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k))
    eager = run(*QUICK, "model.attention=eager")
    assert (eager.summary["attention"].item(), calls) == ("eager", [])
    sdpa = run(*QUICK, "model.attention=sdpa")
    assert (sdpa.summary["attention"].item(), bool(calls)) == ("sdpa", True)
    assert eager.turns["response"].tolist() == sdpa.turns["response"].tolist()


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("llama", {"model.attention": "flash_attention_2", "cache": "sink"}, "cannot serve cache=sink"),
        ("llama", {"model.attention": "flash_attention_2"}, "needs a CUDA GPU"),
        ("gemma2", {"model.attention": "sdpa"}, "Use model.attention=auto"),
        ("bloom", {"model.attention": "sdpa"}, "Use model.attention=auto"),
        ("llama", {"model.num_gpus": 2}, "model.num_gpus applies to CUDA GPUs"),
        ("llama", {"model.max_gpu_memory": "1GiB"}, "model.max_gpu_memory applies to CUDA GPUs"),
        ("llama", {"model.cpu_offloading": True}, "model.cpu_offloading applies to CUDA GPUs"),
        ("llama", {"model.max_cpu_memory": 13}, "with its unit"),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, architecture, settings, message):
    with pytest.raises(InputError, match=message):
        harness.ChatModel({"model.name": save(tmp_path, tiny_model(architecture)), "model.device": "cpu"} | settings)


def test_a_model_that_is_too_large_is_refused_before_it_is_read(tiny_folder, monkeypatch):
    monkeypatch.setattr(weights, "free_bytes", lambda device: 1000)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: pytest.fail("it was read"))
    with pytest.raises(InputError, match=r"(?s)too large for cpu: its weights take 0.2 MB.*model.load_8bit=true"):
        chat_tokens(tiny_folder)


@pytest.mark.parametrize(
    ("settings", "package", "extra"), [({"load_8bit": True}, "torchao", "int8"), ({"adapters": "a/b"}, "peft", "lora")]
)
def test_an_absent_extra_is_named(tiny_folder, monkeypatch, settings, package, extra):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == package else find_spec(name))
    with pytest.raises(InputError, match=rf"pip install '.\[{extra}\]'"):
        chat_tokens(tiny_folder, **settings)


def test_each_gpu_gets_its_limit_and_the_cpu_only_when_asked(monkeypatch):
    pretend_gpus(monkeypatch, 4)
    monkeypatch.setattr(placement, "free_bytes", lambda device: 10**10)
    spread = ModelSettings(name="m", device="cuda:1", num_gpus=2, max_gpu_memory="2GiB")
    assert placement.weight_limits(spread) == {1: 2**31, 2: 2**31}
    offloading = ModelSettings(name="m", device="cuda:0", cpu_offloading=True, max_cpu_memory="3GB")
    assert placement.weight_limits(offloading) == {0: 85 * 10**8, "cpu": 3 * 10**9}
    with pytest.raises(InputError, match="more than the 3 from cuda:1 on"):
        placement.check_placement(spread.model_copy(update={"num_gpus": 4}), runs_here=True)
