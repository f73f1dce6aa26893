"""`python -m tests.formats.write` saves the sample of a new format version. A sample is never written again."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import harness
from harness.store.migration import FORMAT_VERSION
from tests.driving import write_prompts
from tests.models import save, tiny_model

PROMPTS = (
    {"id": 7, "category": "sums", "turns": ["What is 2 + 2?", "And twice that?"], "reference": ["4", "8"]},
    {"id": "é", "category": "other", "turns": ["=Count\tto\n三"], "reference": ["3"], "level": 2},
)


def write(home):
    """Each task, each kind of stored file, and a run that was killed while it wrote."""
    out, model = home / "results", save(home / "model", tiny_model().to(torch.bfloat16))
    base = [f"model.name={model}", "model.device=cpu", f"out={out}", "runner.report=false"]
    prompts = f"prompts.path={write_prompts(home / 'prompts.jsonl', *PROMPTS)}"
    short = [*base, prompts, "sampling.max_new_tokens=5"]
    harness.run([*short, "cache=full,sink,h2o", "cache.budget=16", "metrics=examples.my_metrics.words"])
    harness.run([*short, "sampling=beam", "template=vicuna"])
    harness.run([*base, prompts, "task=score", "cache=full,window", "cache.budget=4"])
    harness.run([*base, "task=recall", "task.distances=[64]", "task.trials=1"])
    killed = harness.run([*short, "sampling=nucleus", "sampling.samples=2"]).runs[-1]
    lines = (killed.path / "journal.jsonl").read_bytes().splitlines(keepends=True)
    (killed.path / "journal.jsonl").write_bytes(b"".join(lines[:3]) + lines[3][:40])
    (killed.path / "manifest.json").write_text(
        json.dumps(killed.manifest.model_dump() | {"status": "running", "ended": None})
    )
    harness.report(out)


if __name__ == "__main__":
    if (sample := Path(__file__).with_name(str(FORMAT_VERSION))).exists():
        sys.exit(f"{sample} exists. A new format needs a higher FORMAT_VERSION.")
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        left_out = shutil.ignore_patterns("*.lock", "report.html", "figures", "prompts.jsonl")
        shutil.copytree(scratch, sample, ignore=left_out)
