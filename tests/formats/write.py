"""`python -m tests.formats.write NAME` saves a sample of today's format. A sample is never written again.

Its `commands.json` has the overrides that made each of its folders, to be run in the sample with `model.name=model`.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import harness
from tests.driving import write_prompts
from tests.models import save, tiny_model
from tests.server.mock import MockServer

PROMPTS = (
    {"id": 7, "category": "sums", "turns": ["What is 2 + 2?", "And twice that?"], "reference": ["4", "8"]},
    {"id": "é", "category": "other", "turns": ["=Count\tto\n三"], "reference": ["3"], "level": 2},
)
_CONTEXT = "=Été. " + " ".join(f"The number {n} is followed by {n + 1}." for n in range(70))


def _questions(*texts):
    return [{"input": text, "answer": "8"} for text in texts]


# Two questions share a context, and one of them goes on. Their notes are long too.
LONG_PROMPTS = (
    {"context": _CONTEXT, "multi_turns": _questions("What follows 7?", "And 7 again?"), "notes": _CONTEXT[::-1]},
    {"context": _CONTEXT, "multi_turns": _questions("What precedes 9?"), "pages": list(range(600))},
    {"context": "Sums. ", "multi_turns": _questions("What is 4 + 4?"), "notes": "None."},
)
OWN_CODE = """from transformers import LogitsProcessor

from harness.cache import Scored


class LongValues(Scored):
    def score(self, held):
        return held.values.norm(dim=-1) + held.positions / 100


class Flatter(LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores / 2


def letters(answer):
    return len(answer.response)
"""
_SHORT = ["prompts.path=prompts.jsonl", "sampling.max_new_tokens=5"]
_CACHES = [*_SHORT, "metrics=sample_code.letters"]
COMMANDS = {
    "caches": [
        [*_CACHES, "cache=full,sink,snapkv,h2o,tova", "cache.budget=16"],
        [*_CACHES, "cache=full", "cache.bits=4"],
        [*_CACHES, "cache._target_=sample_code.LongValues", "cache.budget=16"],
    ],
    "sampling": [
        [*_SHORT, "sampling=beam", "template=vicuna"],
        [*_SHORT, "sampling.temperature=0.5,1", "sampling.samples=2", "sampling.processors=sample_code.Flatter"],
    ],
    "ratios": [[*_SHORT, "cache=full,keydiff,snapkv", "cache.ratio=0.5"]],
    "long": [["prompts.path=long.jsonl", _SHORT[1], "cache=full,snapkv", "cache.ratio=0.5"]],
    "score": [["prompts.path=prompts.jsonl", "task=score", "cache=full,window,h2o", "cache.budget=4"]],
    "recall": [["task=recall", "task.distances=[64]", "task.trials=1"]],
    "speed": [["task=speed", "cache=full,sink", "cache.budget=16", "task.lengths=[32]", "task.repeats=2", _SHORT[1]]],
}


def write():
    """Each task and each kind of stored file, into the working folder."""
    save(Path("model"), tiny_model(max_position_embeddings=4096).to(torch.bfloat16))
    write_prompts(Path("prompts.jsonl"), *PROMPTS)
    write_prompts(Path("long.jsonl"), *LONG_PROMPTS)
    Path("sample_code.py").write_text(OWN_CODE)
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=2) + "\n")
    for out, commands in COMMANDS.items():
        for command in commands:
            harness.run(["model.name=model", "model.device=cpu", f"out={out}", "runner.report=false", *command])
    with MockServer() as server:
        served = ["model=server", f"model.url={server.url}", "model.name=small", "sampling.temperature=0,1"]
        harness.run([*served, *_SHORT, "out=served", "runner.report=false"])
    Path("rating.txt").write_text("Rate this answer to {question} as [[N]]: {answer}\n")
    Path("pair.txt").write_text("{question} A: {answer_a} B: {answer_b} Say [[A]], [[B]] or [[C]].\n")
    with MockServer(lambda request: f"It will do. [[{1 + len(request.prompt) % 10}]]") as server:
        harness.judge("caches", name="wise", url=server.url, rubric="rating.txt")
        server.reply = lambda request: "The first. [[A]]"
        harness.judge("ratios", name="wise", url=server.url, rubric="pair.txt", mode="pairwise")


if __name__ == "__main__":
    sample = Path(__file__).with_name(sys.argv[1])
    if sample.exists():
        sys.exit(f"{sample} exists. Name a new one, beginning with the format's number.")
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            write()
        left_out = shutil.ignore_patterns("*.lock", "report.html", "figures", "__pycache__")
        shutil.copytree(scratch, sample, ignore=left_out)
