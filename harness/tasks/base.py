"""What the rest of the harness may ask of a task. No other package tests for a task's name."""

from collections.abc import Callable
from typing import ClassVar

from harness.records import Prompt, TurnRecord
from harness.schema import Section


class Task(Section):
    """The group `task` of a run. A subclass gives `kind` its name as the default, and its other fields are keys."""

    kind: str

    # The class that makes its jobs for the engine. It is named and not imported, since it loads torch.
    driver: ClassVar[str] = "harness.providers.local.generate.GenerateDriver"
    # Groups and keys that do not apply under this task, with the reason that the user is given.
    unused_keys: ClassVar[tuple[str, ...]] = ()
    why_unused: ClassVar[str] = ""
    # The model answers the user's prompts, by the template and the sampling settings. Metrics and exports need this.
    answers_prompts: ClassVar[bool] = False
    # The tokens are given, and their losses are the result. Nothing is generated.
    scores_text: ClassVar[bool] = False
    # The prompts come from `prompts()` and the seed, and not from a file.
    writes_prompts: ClassVar[bool] = False
    # `mark()` decides which answers are right, so every run has an accuracy.
    marks_answers: ClassVar[bool] = False
    # Each prompt has a `distance` in its `meta`, and accuracy is reported for each distance.
    measures_recall: ClassVar[bool] = False
    # The tokens mean nothing, and time and memory are the result. A sweep's runs take turns, a trial at a time.
    measures_speed: ClassVar[bool] = False

    def fit(self, prompt: Prompt, count_tokens: Callable[[str], int]) -> Prompt:
        """Sizes a prompt that the task wrote, once the model's tokenizer is known."""
        return prompt

    @property
    def first_scored(self) -> int:
        """The first position of a text that gets a loss, under `scores_text`."""
        return 1

    def prompts(self, seed: int) -> tuple[Prompt, ...]:
        raise NotImplementedError(f"task={self.kind} writes no prompts")

    def right_answer(self, turn: TurnRecord) -> str:
        raise NotImplementedError(f"task={self.kind} marks no answers")

    def mark(self, turn: TurnRecord) -> bool:
        return turn.response.strip() == self.right_answer(turn)
