import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import T5Config

from harness import InputError
from harness.engine.hardware import choose_device, choose_dtype
from tests.driving import manifest
from tests.models import byte_tokenizer, save, tiny_model


@pytest.mark.parametrize(
    ("capability", "stored", "expected"),
    [
        ((9, 0), torch.bfloat16, "bfloat16"),
        ((9, 0), torch.float32, "bfloat16"),
        ((9, 0), torch.float16, "float16"),
        ((7, 5), torch.bfloat16, "float16"),
    ],
)
def test_auto_takes_sixteen_bits_on_a_gpu(monkeypatch, capability, stored, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_dtype("auto", choose_device("auto"), stored) == expected


def test_the_manifest_and_config_record_what_auto_chose(run, tmp_path):
    folder = save(tmp_path / "m", tiny_model().to(torch.bfloat16))
    results = run(
        f"model.name={folder}", "model.dtype=auto,bfloat16", "prompts.message=Hi", "sampling.max_new_tokens=2"
    )
    first = manifest(results)
    assert (first["dtype"], first["device"], first["resolved_from"]["model.dtype"]) == ("float32", "cpu", "auto")
    config = yaml.safe_load((results.path / "runs" / first["run_id"] / "config.yaml").read_text())
    assert (config["model"]["dtype"], config["template"]["kind"]) == ("float32", "tokenizer")
    assert results.summary["weights_bytes"].tolist() == [size * tiny_model().num_parameters() for size in (4, 2)]


def test_an_absent_device_is_refused(run):
    with pytest.raises(InputError, match="cuda:99 is not on this machine"):
        run("model.device=cuda:99")


def test_folders_that_are_not_usable_models_are_refused(run, tmp_path, tiny_folder):
    T5Config().save_pretrained(tmp_path / "t5")
    tiny_model().save_pretrained(tmp_path / "no_tokenizer")
    tiny_model().config.save_pretrained(tmp_path / "no_weights")
    byte_tokenizer().save_pretrained(tmp_path / "no_weights")
    weights = save(tmp_path / "partial") / "model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "lm_head" not in name}, weights)
    (save(tmp_path / "damaged") / "tokenizer.json").write_text("{}")
    for name, message in {
        "damaged": "cannot be loaded",
        "absent": "There is no folder",
        ".": "no config.json",
        "t5": "only decoder-only",
        "no_tokenizer": "tokenizer",
        "no_weights": "cannot be loaded",
        "partial": "lacks 1 weights, such as lm_head",
    }.items():
        with pytest.raises(InputError, match=message):
            run(f"model.name={tmp_path / name}")
    with pytest.raises(InputError, match="revision applies to hub ids"):
        run("model.revision=main")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_gives_the_cpu_s_losses(run):
    common = ("task=score", "prompts.limit=4", "cache=full,window,sink,recompute", "cache.budget=16")
    on_cpu, on_gpu = run(*common), run(*common, "model.device=cuda", "model.dtype=float32")
    assert on_gpu.tokens["nll"].tolist() == pytest.approx(on_cpu.tokens["nll"].tolist(), abs=1e-3)
    assert (on_gpu.summary["peak_memory_bytes"] > on_gpu.summary["weights_bytes"]).all()
    half = run(*common, "model.device=cuda")
    assert half.summary["perplexity"].tolist() == pytest.approx(on_cpu.summary["perplexity"].tolist(), rel=0.1)
