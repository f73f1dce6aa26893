"""`task=score`: the loss of each token of a text, under the run's cache."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from harness.schema import Key, Positive
from harness.tasks.base import Task


class Score(Task):
    kind: str = "score"
    max_tokens: Annotated[int, Field(ge=2), Key(hint="sampling.max_new_tokens limits an answer")] = 4096
    score_from: Positive = 1

    driver = "harness.providers.local.score.ScoreDriver"
    unused_keys = (
        "template",
        "sampling",
        "prompts.conversation",
        "prompts.input",
        "prompts.reference_field",
        "prompts.recorded",
        "prompts.choice_key",
        "prompts.answer_prefix",
        "prompts.shots",
        "prompts.shots_path",
        "prompts.shots_split",
        "prompts.own_limits",
        "runner.stream",
    )
    why_unused = "task=score reads each text as it is and generates nothing"
    scores_text = True

    @property
    def first_scored(self) -> int:
        return self.score_from

    @model_validator(mode="after")
    def _scores_something(self) -> Self:
        if self.score_from >= self.max_tokens:
            raise ValueError(f"task.score_from={self.score_from} is not below task.max_tokens={self.max_tokens}")
        return self
