"""How `runner.chunk_size=auto` is settled for a device, a step and a folder."""

from types import SimpleNamespace

import pytest
import torch

from harness.cache import Retention
from harness.engine import loop
from harness.engine.backends.recompute import RecomputedCache
from harness.engine.jobs import Prefill
from harness.providers.local.resolution import with_saved_chunks
from harness.schema import replaced
from harness.store.saved_run import list_runs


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
        return with_saved_chunks(on_gpu(size).spec, folder, lambda text: None).runner.chunk_size

    assert (settled("auto", on_gpu(256)), settled(64, on_gpu(256))) == (256, 64)
    assert {settled("auto"), settled("auto", saved), settled("auto", on_gpu(256), on_gpu("auto"))} == {"auto"}
