"""RULER (arXiv 2404.06654), from the files that its generator writes or from kvpress's copy on the hub."""

import re
from collections.abc import Mapping
from typing import Any

from harness.errors import InputError
from harness.metrics.benchmarks import BENCHMARK
from harness.records import Message, Prompt

TASK = re.compile(r"(?<![a-z])(?:niah_(?:single_\d|multikey_\d|multivalue|multiquery)|vt|cwe|fwe|qa_\d)(?![a-z\d])")
# For each family of tasks: how its question begins, how its answer prefix begins, and its answer's limit.
_FAMILIES = {
    "niah": (r"What (?:is|are)", "The special magic", 128),
    "vt": ("Question:", "Answer:", 30),
    "cwe": ("Question:", "Answer:", 120),
    "fwe": ("Question:", "Answer:", 50),
    "qa": ("Answer the question", "Answer:", 32),
}
_READ = ("input", "outputs", "context", "question", "answer_prefix", "answer", "task", "max_new_tokens")


def ruler_prompt(fields: Mapping[str, Any], task: str | None, number: int) -> Prompt:
    """`task` is what the file's name or the user has said, for a record that does not."""
    task = fields.get("task") or task
    if task is None or not TASK.fullmatch(task):
        raise InputError("its task is not one of RULER's, or is not named. Name it as in prompts.subset=niah_single_1.")
    question_start, prefix_start, limit = _FAMILIES[task.partition("_")[0]]
    prefix = fields.get("answer_prefix") or ""
    if "context" in fields:
        context = fields["context"]
        question = fields["question"]
    else:
        starts = [match.start() for match in re.finditer(question_start, fields["input"])]
        if not starts:
            raise InputError(f"its input has no question of the task {task}.")
        context = fields["input"][: starts[-1]]
        question = fields["input"][starts[-1] :]
        if not prefix and prefix_start in question:
            question, start, rest = question.rpartition(prefix_start)
            prefix = start + rest
    answers = fields["outputs"] if "outputs" in fields else fields["answer"]
    return Prompt(
        f"{task}-{number}",
        (Message(context + question, None, prefix, len(context), is_split=True),),
        category=task,
        meta={BENCHMARK: "ruler", **{name: value for name, value in fields.items() if name not in _READ}},
        references=(tuple(map(str, answers if isinstance(answers, list) else [answers])),),
        max_new_tokens=int(fields.get("max_new_tokens") or limit),
    )
