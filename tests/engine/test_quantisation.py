"""Checkpoints that come quantised, and model.load_4bit."""

import importlib.util
import json

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers import quantizer_awq

from harness import InputError
from harness.cache import Full, Retention
from harness.engine.backends.base import Feed
from harness.engine.loaded_model import LoadedModel
from harness.engine.models import quantisation, weights
from harness.engine.models.checkpoint import open_checkpoint
from harness.settings import ModelSettings
from tests.driving import journal, manifest, pretend_gpus, stock_greedy
from tests.models import END, EOS, random_ids, save, save_adapter, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

IDS = random_ids(20)
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def opened(folder, **settings):
    return open_checkpoint(ModelSettings(name=str(folder), device="cpu", kernels="torch", **settings))


@torch.inference_mode()
def assert_same_logits(loaded, stock, tolerance=1e-3):
    backend = loaded.backend(Full())
    cache = backend.new_cache(Retention())
    ours = torch.cat([backend.forward([Feed(cache, IDS, stop, stop - cache.length)])[0] for stop in (18, 19, 20)])
    torch.testing.assert_close(ours, stock(torch.tensor([IDS])).logits[0], atol=tolerance, rtol=0)


def restate(folder, stated, tensors=None):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def file_bytes(folder):
    return sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())


def rounded_to_nf4(model):
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bnb.quantize_4bit(layer.weight.data, quant_type="nf4", compress_statistics=True)
            layer.weight.data = bnb.dequantize_4bit(*packed)
    return model


def save_fp8(folder, stated=FP8, scale_name="weight_scale_inv"):
    """Returns the model that the saved codes and scales stand for."""
    model = tiny_model()
    tensors = dict(model.state_dict())
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.data.unflatten(1, (-1, 16)).unflatten(0, (-1, 16)).abs().amax((1, 3)) / 448
            spread = torch.kron(scales, torch.ones(16, 16))
            codes = (layer.weight.data / spread).to(torch.float8_e4m3fn)
            tensors |= {f"{name}.weight": codes, f"{name}.{scale_name}": scales}
            layer.weight.data = codes.float() * spread
    restate(save(folder, model), stated, tensors)
    return model


def test_4_bits_are_another_run_with_nf4_s_tokens_and_size(run):
    results = run("prompts.limit=1", "sampling.max_new_tokens=6", "model.load_4bit=false,true", "model.kernels=torch")
    model = rounded_to_nf4(tiny_model())
    for turn in journal(results, 1):
        assert turn["response_ids"] == stock_greedy(model, turn["context"], 6, eos_token_id=[EOS, END])
    counts = [layer.weight.numel() for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)]
    # Half a byte a weight, and a byte for each 64. A layer also has two floats, and tables of 16 and 256.
    packed = sum(count // 2 + count // 64 + 4 * (2 + 16 + 256) for count in counts)
    assert manifest(results, 1)["placement"] == {"cpu": 4 * (model.num_parameters() - sum(counts)) + packed}


def test_an_adapter_acts_on_4_bit_weights(tiny_folder, tmp_path):
    adapter = save_adapter(tmp_path, tiny_model())
    merged = peft.PeftModel.from_pretrained(rounded_to_nf4(tiny_model()), adapter).merge_and_unload()
    assert_same_logits(LoadedModel(opened(tiny_folder, load_4bit=True, adapters=str(adapter))), merged)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_random_4_bit_weights_have_the_size_of_real_ones(tmp_path, architecture):
    folder = save(tmp_path, tiny_model(architecture))
    real, random = (LoadedModel(opened(folder, load_4bit=True, random_weights=flag)) for flag in (False, True))
    assert random.weights_bytes == real.weights_bytes < file_bytes(folder)


def test_a_4_bit_checkpoint_computes_in_the_recorded_dtype_and_counts_its_scales(tiny_folder, tmp_path):
    stated = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    folder = save(tmp_path, AutoModelForCausalLM.from_pretrained(tiny_folder, quantization_config=stated))
    loaded, size = LoadedModel(opened(folder)), file_bytes(folder)
    with (folder / "model.safetensors").open("r+b") as file:  # as a trainer might during a run
        file.write(bytes(size))
    assert_same_logits(loaded, rounded_to_nf4(tiny_model()))
    assert size - 14 * 200 < loaded.weights_bytes < size  # the file also describes each layer in a line of JSON


def test_a_checkpoint_that_was_saved_in_another_dtype_runs_in_the_recorded_one(tiny_folder, tmp_path, monkeypatch):
    stated = BitsAndBytesConfig(load_in_4bit=True)
    save(tmp_path, AutoModelForCausalLM.from_pretrained(tiny_folder, quantization_config=stated, dtype="float16"))
    whole, half = (LoadedModel(opened(tmp_path, dtype=dtype)) for dtype in ("auto", "bfloat16"))
    assert whole.token_bytes == 2 * half.token_bytes

    monkeypatch.setattr(quantisation, "_cast_plain_weights", lambda model, dtype: None)
    with pytest.raises(InputError, match="keeps it in float16, not float32"):
        LoadedModel(opened(tmp_path))


def test_llm_int8_runs_in_16_bits(tmp_path):
    restate(save(tmp_path), {"quant_method": "bitsandbytes", "load_in_8bit": True})
    assert opened(tmp_path).settings.dtype == "bfloat16"
    with pytest.raises(InputError, match="runs in bfloat16 here"):
        opened(tmp_path, dtype="float32")


def test_an_8_bit_checkpoint_gives_stock_logits_and_counts_its_scales(tiny_folder, tmp_path):
    stated = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    folder = save(tmp_path, AutoModelForCausalLM.from_pretrained(tiny_folder, quantization_config=stated))
    loaded = LoadedModel(opened(folder))
    assert_same_logits(loaded, AutoModelForCausalLM.from_pretrained(folder))
    assert loaded.weights_bytes == file_bytes(folder) - 14  # a byte names each layer's format


def test_fp8_on_a_cpu_is_dequantised_and_counted_so(tmp_path, monkeypatch):
    model = save_fp8(tmp_path)
    loaded = LoadedModel(opened(tmp_path))
    assert_same_logits(loaded, model)
    assert loaded.placement == {"cpu": 4 * model.num_parameters()}
    assert_same_logits(LoadedModel(opened(tmp_path, max_cpu_memory="150KB")), model)

    monkeypatch.setattr(weights, "free_bytes", lambda device: file_bytes(tmp_path) + 1000)
    with pytest.raises(InputError, match="once they are dequantised") as refusal:
        LoadedModel(opened(tmp_path))
    assert "model.load_" not in str(refusal.value)


def test_mxfp4_on_a_cpu_is_dequantised_and_needs_no_kernel_from_the_hub(tmp_path):
    model = tiny_model("gpt_oss", intermediate_size=32)
    tensors = dict(model.state_dict())
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, weight.mT.shape, dtype=torch.uint8)
            weight.data = (E2M1[codes.long()] / 8).mT
            del tensors[name]
            tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4)[:, :, None].contiguous()
            tensors[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 3, dtype=torch.uint8)
    loaded = LoadedModel(opened(restate(save(tmp_path, model), {"quant_method": "mxfp4"}, tensors)))
    assert_same_logits(loaded, model)
    assert loaded.weights_bytes == 4 * model.num_parameters()


@pytest.mark.parametrize("stated", [None, {"quant_method": "fp8"}])
def test_scales_that_transformers_would_leave_out_are_refused(tmp_path, stated):
    save_fp8(tmp_path, stated, "weight_scale")
    with pytest.raises(InputError, match="would leave out scales"):
        LoadedModel(opened(tmp_path))


@pytest.mark.parametrize(
    ("stated", "settings", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, {}, "Run: pip install gptqmodel$"),
        ({"quant_method": "gptq", "bits": 4}, {}, "Run: pip install gptqmodel optimum$"),
        ({"quant_method": "compressed-tensors"}, {}, "Run: pip install compressed-tensors$"),
        ({"load_in_4bit": True}, {}, r"pip install '.\[bitsandbytes\]'"),
        ({"quant_method": "aqlm"}, {}, "quantised by aqlm, and cannot be loaded: .*pip install aqlm"),
        ({"quant_method": "exl2"}, {}, "cannot read .its quant_method is exl2"),
        ({"bits": 4, "group_size": 64}, {}, "transformers cannot read"),
        (FP8 | {"kv_cache_scheme": {"num_bits": 8}}, {}, "also quantises its cache"),
        (FP8, {"random_weights": True}, "Name its unquantised model"),
        (FP8, {"load_8bit": True}, "quantised already, so model.load_8bit"),
        ({"quant_method": "torchao"}, {}, "quantised by torchao, and cannot be loaded"),
        (None, {"load_4bit": True}, r"model.load_4bit needs the extra bitsandbytes"),
    ],
)
def test_what_cannot_load_is_refused_from_the_config_alone(tmp_path, monkeypatch, stated, settings, message):
    absent, find_spec = ("gptqmodel", "optimum", "compressed_tensors", "bitsandbytes"), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name in absent else find_spec(name))
    (restate(save(tmp_path), stated) / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        opened(tmp_path, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load_8bit": True}, "drop model.load_8bit or model.load_4bit"),
        ({"max_cpu_memory": "1GB"}, "drop model.load_4bit or model.max_cpu_memory"),
        ({"cpu_offloading": True}, "drop model.load_4bit or model.cpu_offloading"),
    ],
)
def test_keys_that_4_bits_rule_out_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ModelSettings(name="m", load_4bit=True, **settings)


@pytest.mark.parametrize(("architecture", "message"), [("falcon", "has none"), ("mamba", "cannot run on")])
def test_an_architecture_that_4_bits_cannot_serve_is_refused(tmp_path, architecture, message):
    with pytest.raises(InputError, match=f"model.load_4bit.* {message}"):
        LoadedModel(opened(save(tmp_path, tiny_model(architecture)), load_4bit=True))


def planned_beside_a_gpu(monkeypatch, stated, capability=(9, 0), **settings):
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    config = tiny_model().config
    config.quantization_config = stated
    asked = ModelSettings(name="m", **{"device": "cuda"} | settings)
    return quantisation.plan_quantisation(config, asked, "bfloat16", runs_here=True)


def test_fp8_stays_small_only_on_a_gpu_that_has_it_and_then_cannot_be_offloaded(monkeypatch):
    assert planned_beside_a_gpu(monkeypatch, FP8).stays_small
    assert not planned_beside_a_gpu(monkeypatch, FP8, (8, 0)).stays_small
    assert not planned_beside_a_gpu(monkeypatch, FP8, device="cpu").stays_small
    with pytest.raises(InputError, match=r"Drop model\.cpu_offloading"):
        planned_beside_a_gpu(monkeypatch, FP8, cpu_offloading=True)


def test_a_quantiser_s_own_dtype_is_taken_for_auto_and_refused_for_another(monkeypatch):
    monkeypatch.setattr(quantisation, "_PACKAGES", {})
    monkeypatch.setattr(quantizer_awq, "is_gptqmodel_available", lambda: True)
    awq = {"quant_method": "awq", "bits": 4}
    assert planned_beside_a_gpu(monkeypatch, awq).dtype == "float16"
    with pytest.raises(InputError, match=r"runs in float16 here\. Use model\.dtype=auto"):
        planned_beside_a_gpu(monkeypatch, awq, dtype="bfloat16")
