"""RULER (arXiv 2404.06654), from the files that its generator writes or from kvpress's copy on the hub."""

import re
from typing import NamedTuple

from harness.errors import InputError
from harness.prompts.benchmarks.fields import RecordFields
from harness.records import Message, Prompt

TASK_NAME = re.compile(
    r"(?<![a-z])(?:niah_(?:single_\d|multikey_\d|multivalue|multiquery)|vt|cwe|fwe|qa_\d)(?![a-z\d])"
)
_READ = ("input", "outputs", "context", "question", "answer_prefix", "answer", "max_new_tokens")


class _Family(NamedTuple):
    question_start: str  # a pattern
    prefix_start: str
    max_new_tokens: int


_FAMILIES = {
    "niah": _Family(r"What (?:is|are)", "The special magic", 128),
    "vt": _Family("Question:", "Answer:", 30),
    "cwe": _Family("Question:", "Answer:", 120),
    "fwe": _Family("Question:", "Answer:", 50),
    "qa": _Family("Answer the question based on", "Answer:", 32),
}


def ruler_prompt(fields: RecordFields, task: str, number: int) -> Prompt:
    if not TASK_NAME.fullmatch(task):
        problem = f"RULER has no task {task}" if task else "neither the record nor the file's name tells its task"
        raise InputError(f"{problem}. Name it as in prompts.subset=niah_single_1.")
    family = _FAMILIES[task.partition("_")[0]]
    return Prompt(
        f"{task}-{number}",
        (_message(fields, family, task),),
        category=task,
        meta=fields.meta(task, _READ),
        references=(fields.texts("answer" if "answer" in fields else "outputs"),),
        max_new_tokens=fields.count("max_new_tokens", family.max_new_tokens),
    )


def _message(fields: RecordFields, family: _Family, task: str) -> Message:
    prefix = fields.text("answer_prefix", "")
    if "context" in fields:
        context = fields.text("context")
        return Message(context + fields.text("question"), answer_prefix=prefix, context_end=len(context), is_split=True)
    text = fields.text("input")
    # The last question is the one that is asked. Some tasks begin with a worked example.
    starts = [match.start() for match in re.finditer(family.question_start, text)]
    if not starts:
        raise InputError(f"its input has no question of the task {task}.")
    prefix_start = text.rfind(family.prefix_start, starts[-1])
    if not prefix and prefix_start >= 0:  # older files keep the prefix in the input
        prefix = text[prefix_start:]
        text = text[:prefix_start]
    return Message(text, answer_prefix=prefix, context_end=starts[-1], is_split=True)
