"""`task=score`: the loss of each token of a text, under the run's cache."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from harness.records import TurnRecord, first_difference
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
    unused_columns = ("response_tokens", "reasoning_tokens", "throughput_tokens_per_s")

    @property
    def first_scored(self) -> int:
        return self.score_from

    def output_ids(self, turn: TurnRecord) -> list[int]:
        return turn.added_ids[self.score_from :]

    def response(self, turn: TurnRecord) -> None:
        return None

    def scored_losses(self, turn: TurnRecord) -> Sequence[float]:
        return turn.tokens.nll

    def decode_seconds(self, turn: TurnRecord) -> Sequence[float]:
        return ()

    def can_compare(self, turn: TurnRecord, base: TurnRecord) -> bool:
        return bool(self.compared_positions(turn, base, None))

    def compared_positions(self, turn: TurnRecord, base: TurnRecord, forced_tokens: int | None) -> range:
        """The positions at which both runs scored the same tokens."""
        divergence = None if turn.added == base.added else first_difference(turn.added_ids, base.added_ids)
        first = max(turn.tokens.position[0], base.tokens.position[0])
        return range(first, len(base.added) if divergence is None else divergence)

    def describe_overflow(self, completed: str) -> str:
        return "overflow"  # the text has been scored up to there

    @model_validator(mode="after")
    def _scores_something(self) -> Self:
        if self.score_from >= self.max_tokens:
            raise ValueError(f"task.score_from={self.score_from} is not below task.max_tokens={self.max_tokens}")
        return self
