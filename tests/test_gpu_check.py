import json
import os

import pytest
import torch

from benchmarks import gpu_check, random_model
from tests.driving import pretend_gpus


def test_the_small_form_runs_the_tests_and_times_every_case(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    step = random_model.RandomModel._stock_step

    def cramped(self, start, ids, rows):
        if (rows, len(ids)) == (3, 100):
            raise torch.OutOfMemoryError("CUDA")
        return step(self, start, ids, rows)

    monkeypatch.setattr(random_model.RandomModel, "_stock_step", cramped)
    assert gpu_check.main(["--small", f"--out={tmp_path / 'results.json'}"]) == 0
    (file,) = tmp_path.iterdir()
    results = json.loads(file.read_text())
    assert set(results["tests"]["outcomes"].values()) <= {
        f"skipped: needs {what}" for what in ("a CUDA GPU", "two CUDA GPUs", "flash-attn")
    }
    assert len(results["tests"]["outcomes"]) > 10
    rounds = {(row["contender"], row["rows"], row["context_tokens"]): len(row["step_s"]) for row in results["timings"]}
    cases = [
        (name, rows, tokens)
        for name in ("generate()", "full", "sink", "h2o")
        for rows in (1, 3)
        for tokens in (40, 100)
    ]
    assert rounds == dict.fromkeys(cases, 2) | {("generate()", 3, 100): 0}
    assert [target["target"] for target in results["targets"]] == [2, 1.5, 2, 1, 1.5, 1]
    assert (results["targets"][4]["ratio"], results["targets"][4]["is_met"]) == (None, False)


def test_the_full_form_is_refused_without_a_gpu(monkeypatch, capsys):
    pretend_gpus(monkeypatch, 0)
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "no CUDA GPU" in capsys.readouterr().err
