"""`task=generate`: the model answers every turn of every prompt."""

from harness.tasks.base import Task


class Generate(Task):
    kind: str = "generate"

    answers_prompts = True
