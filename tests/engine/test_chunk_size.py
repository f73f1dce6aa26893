"""How `runner.chunk_size=auto` is settled for a device, a step and a folder."""

import json
from types import SimpleNamespace

import pytest
import torch

from harness.cache import Retention
from harness.engine import loop
from harness.engine.backends.recompute import RecomputedCache
from harness.engine.jobs import Prefill
from harness.providers.local.resolution import with_saved_defaults
from harness.schema import replaced
from harness.store.saved_run import list_runs
from tests.driving import manifest, pretend_gpus, run_folder


@pytest.mark.parametrize(
    ("device", "size", "prompts", "expected"),
    [
        ("cuda", "auto", [5000], [[2048], [2048], [904]]),
        ("cuda", "auto", [1, 1, 1100, 4000], [[1, 1, 1024, 1024], [76, 1024], [1952]]),
        ("cuda", "auto", [300] * 20, [[256] * 20, [44] * 20]),
        ("cuda", 1000, [1200] * 8, [[1000] * 8, [200] * 8]),
        ("cpu", "auto", [300], [[256], [44]]),
    ],
)
def test_the_rows_that_read_a_prompt_share_a_gpu_s_step(monkeypatch, device, size, prompts, expected):
    steps = []

    def forward(feeds):
        steps.append([len(feed.token_ids) for feed in feeds])
        for feed in feeds:
            feed.cache.length = feed.stop
        return [None] * len(feeds)

    monkeypatch.setattr(loop, "synchronize", lambda device: None)
    engine = loop.Engine(SimpleNamespace(forward=forward, untimed_s=0), torch.device(device), size, metered=False)
    for tokens in prompts:
        engine.submit(Prefill(RecomputedCache(Retention()), [0] * tokens))
    list(engine.events())
    assert steps == expected


def test_auto_is_256_on_a_cpu_and_beside_a_gpu_s_runs_that_all_had_256(run):
    (saved,) = list_runs(run("prompts.limit=1", "sampling.max_new_tokens=1").path)
    assert (saved.asked("runner.chunk_size"), saved.spec.runner.chunk_size) == ("auto", 256)

    def on_gpu(size):
        model, runner = replaced(saved.spec.model, device="cuda"), replaced(saved.spec.runner, chunk_size=size)
        return SimpleNamespace(spec=replaced(saved.spec, model=model, runner=runner))

    def settled(size, *folder):
        return with_saved_defaults(on_gpu(size).spec, folder, lambda text: None).runner.chunk_size

    assert (settled("auto", on_gpu(256)), settled(64, on_gpu(256))) == (256, 64)
    assert {settled("auto"), settled("auto", saved), settled("auto", on_gpu(256), on_gpu("auto"))} == {"auto"}


def test_the_command_of_a_gpu_s_folder_from_before_these_defaults_finds_its_runs(run, tiny_folder, monkeypatch):
    words = ("cache=full,sink", "prompts.limit=1", "sampling.max_new_tokens=1", "model.dtype=float32")
    made = run(*words)
    for number in range(2):
        saved = manifest(made, number)
        saved["settings"]["model.device"] = saved["device"] = "cuda"
        saved["resolved_from"] = {key: value for key, value in saved["resolved_from"].items() if "revision" in key}
        (run_folder(made, number) / "manifest.json").write_text(json.dumps(saved))
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    again = run(*words, "model.device=cuda", f"out={made.path}")
    assert list(again.summary["run_id"]) == list(made.summary["run_id"])
