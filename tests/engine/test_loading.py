import json
import sys

import httpx2
import pytest
import sentencepiece
import torch
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import T5Config, ViTConfig

import harness
from harness import InputError
from harness.devices import choose_device, choose_dtype
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import open_checkpoint
from harness.engine.native import token_chooser
from harness.engine.sampling import choose_tokens
from harness.prompts.downloads import SHIPPED
from harness.settings import ModelSettings
from tests.driving import answer_of, chat_ids, manifest, pretend_gpus, stock_greedy
from tests.models import byte_tokenizer, save, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({trace!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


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
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_dtype("auto", choose_device("auto"), stored) == expected


def test_the_manifest_and_config_record_what_auto_chose(run, tmp_path):
    folder = save(tmp_path / "m", tiny_model().to(torch.bfloat16))
    results = run(
        f"model.name={folder}",
        "model.dtype=auto,bfloat16",
        "model.kernels=torch",
        "prompts.message=Hi",
        "sampling.max_new_tokens=2",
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
    ViTConfig().save_pretrained(tmp_path / "vit")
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
        "vit": "does not generate text",
        "t5": "no tokenizer files",
        "no_tokenizer": "tokenizer",
        "no_weights": "cannot be loaded",
        "partial": "lacks 1 weights, such as lm_head",
    }.items():
        with pytest.raises(InputError, match=message):
            run(f"model.name={tmp_path / name}")
    with pytest.raises(InputError, match="revision applies to hub ids"):
        run("model.revision=main")


def test_a_checkpoint_s_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, trace = save(tmp_path / "own_code"), tmp_path / "it_ran"
    (folder / "own.py").write_text(OWN_CODE.format(trace=str(trace)))
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="trust_remote_code=true"):
        harness.ChatModel({"model.name": folder})
    assert not trace.exists()
    model = harness.ChatModel({"model.name": folder, "model.trust_remote_code": True, "model.device": "cpu"})
    expected = stock_greedy(tiny_model(), chat_ids(byte_tokenizer(), "Hi"), 4)
    assert (answer_of(model, "Hi", max_new_tokens=4).response_ids, trace.exists()) == (expected, True)


def test_a_tokenizer_that_is_only_a_sentencepiece_file_is_read(tmp_path):
    """As Vicuna's is."""
    sentencepiece.SentencePieceTrainer.train(
        input=SHIPPED["starter"],
        model_prefix=tmp_path / "tokenizer",
        vocab_size=500,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert open_checkpoint(ModelSettings(name=str(tmp_path))).tokenizer.tokenize("Why the sea") == pieces.encode(
        "Why the sea", out_type=str
    )


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated. Ask for access.*hf auth login"),
        (401, "GatedRepo", "is gated. Ask for access.*hf auth login"),
        (403, "", "denied to your token.*hf auth login"),
        (401, "RepoNotFound", "neither a folder nor on the hub"),
        (404, "RevisionNotFound", "no such revision"),
        (404, "EntryNotFound", "the hub has no config.json"),
    ],
)
def test_the_hub_s_refusals_say_what_to_do(serve_hub, status, code, message):
    serve_hub(lambda path: (status, {"X-Error-Code": code}))
    with pytest.raises(InputError, match=message):
        open_checkpoint(ModelSettings(name="owner/model"))


def test_an_adapter_that_the_hub_denies_says_how_to_log_in(serve_hub, tiny_folder):
    serve_hub(lambda path: (403, {}))
    with pytest.raises(InputError, match="The adapter owner/adapter is denied to your token"):
        open_checkpoint(ModelSettings(name=str(tiny_folder), adapters="owner/adapter"))


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "denied to your token"),
        (403, {}, "denied to your token"),
    ],
)
def test_weights_that_the_hub_denies_say_how_to_log_in(
    serve_hub, downloaded_commit, tmp_path, status, headers, message
):
    next(tmp_path.glob(f"hub/*/snapshots/{downloaded_commit}/model.safetensors")).unlink()
    serve_hub(lambda path: (status, headers))
    with pytest.raises(InputError, match=f"{message}.*hf auth login"):
        harness.ChatModel({"model.name": "owner/model", "model.device": "cpu"})


def test_a_downloaded_model_runs_after_one_try_of_a_hub_that_is_gone(run, downloaded_commit, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:9")
    tries = []

    def gone(self, request):
        tries.append(request.url.path)
        raise httpx2.ConnectError("unreachable")

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", gone)
    results = run("model.name=owner/model", "prompts.message=Hi", "sampling.max_new_tokens=2")
    assert (results.summary["status"][0], results.runs[0].spec.by_key["model.revision"]) == ("done", downloaded_commit)
    assert (set(tries), constants.HF_HUB_OFFLINE) == ({"/"}, False)


def test_being_offline_is_not_taken_for_a_wrong_name(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="the hub cannot be reached"):
        open_checkpoint(ModelSettings(name="owner/model"))


def test_trust_in_a_model_s_code_makes_another_run(run):
    assert (
        len(run("prompts.message=Hi", "sampling.max_new_tokens=1", "model.trust_remote_code=false,true").summary) == 2
    )


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), "bfloat16"), ((7, 5), "float32")])
def test_eight_bits_never_get_float16(monkeypatch, run, capability, expected):
    with pytest.raises(InputError, match="load_8bit cannot run in float16"):
        run("model.load_8bit=true", "model.dtype=float16")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_dtype("auto", "cuda", torch.float16, load_8bit=True) == expected


def test_a_gpu_whose_driver_is_too_old_is_named_and_passed_over(monkeypatch, run, capsys):
    pretend_gpus(monkeypatch, 1, usable=False)
    quick = ("prompts.message=Hi", "sampling.max_new_tokens=1")
    assert run("model.device=auto", *quick).summary[["status", "device"]].to_numpy().tolist() == [["done", "cpu"]]
    assert "the driver is too old" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(InputError, match="the driver is too old"):
        run("model.device=cuda", *quick)


def test_memory_that_runs_out_in_the_probe_selects_no_other_back_end(monkeypatch, run):
    def exhausted(self, feeds):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("harness.engine.backends.packed.PackedBackend.forward", exhausted)
    with pytest.raises(InputError, match="too large for cpu: its weights fit, and then memory ran out"):
        run()


@pytest.mark.parametrize(("system", "machine"), [("Linux", "aarch64"), ("Darwin", "x86_64")])
def test_no_native_kernel_runs_on_a_kind_of_machine_that_is_untested(monkeypatch, tiny_folder, system, machine):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    checkpoint = open_checkpoint(ModelSettings(name=str(tiny_folder), device="cpu"))
    assert LoadedModel(checkpoint).compute_path == "torch"
    assert token_chooser(checkpoint.settings) is choose_tokens


def test_cuda_graphs_are_refused_without_a_gpu(run):
    with pytest.raises(InputError, match=r"model\.cuda_graphs applies to CUDA GPUs"):
        run("model.cuda_graphs=true")
