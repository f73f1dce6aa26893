"""What a metric is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.content import read_when_asked


@read_when_asked("prompt")
@dataclass(frozen=True)
class Answer:
    response: str  # without the reasoning
    references: Sequence[str] = ()  # any of which is right
    prompt: str = ""
    prompt_id: str = ""
    turn: int = 0
    sample_index: int = 0
    category: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)  # the prompt file's other fields
    finish_reason: str = "eos"
    response_ids: Sequence[int] = ()
    nll: Sequence[float | None] = ()  # of each token; None where it is not finite
    other_samples: Sequence[Sequence[int]] = ()  # the token ids of the run's other answers to this turn
    reasoning: str | None = None
    answer_prefix: str = ""
    extracted_answer: str | None = None
    correct: bool | None = None
    # The texts of the other samples and what was extracted from them, in the order of `other_samples`.
    other_responses: Sequence[str] = ()
    other_extracted_answers: Sequence[str | None] = ()
    response_tokens: int | None = None  # a server's count, since it gives no `response_ids`

    @property
    def reference(self) -> str | None:
        return next(iter(self.references), None)
