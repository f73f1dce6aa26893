"""What the rest of the harness may ask of a task. No other package tests for a task's name."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from harness.content import Text
from harness.records import Prompt, TurnRecord
from harness.schema import Section


class Task(Section):
    """The group `task` of a run. A subclass gives `kind` its name as the default, and its other fields are keys.

    The defaults suit a task in which the model generates text.
    """

    kind: str

    # How it is planned and run.

    # The class that makes its jobs for the engine. It is named and not imported, since it loads torch.
    driver: ClassVar[str] = "harness.providers.local.generate.GenerateDriver"
    # Groups and keys that do not apply under this task, with the reason that the user is given.
    unused_keys: ClassVar[tuple[str, ...]] = ()
    why_unused: ClassVar[str] = ""
    # The model answers the user's prompts, by the template and the sampling settings. Metrics and exports need this.
    answers_prompts: ClassVar[bool] = False
    # The tokens are given, so there is no prompt to compress.
    scores_text: ClassVar[bool] = False
    # The prompts come from `prompts()` and the seed, and not from a file.
    writes_prompts: ClassVar[bool] = False
    # Time and memory are the result, so the weights may be random. A sweep's runs take turns, a trial at a time.
    measures_speed: ClassVar[bool] = False

    def prompts(self, seed: int) -> tuple[Prompt, ...]:
        raise NotImplementedError(f"task={self.kind} writes no prompts")

    def fit(self, prompt: Prompt, count_tokens: Callable[[str], int]) -> Prompt:
        """Sizes a prompt that the task wrote, once the model's tokenizer is known."""
        return prompt

    @property
    def first_scored(self) -> int:
        """The first position of a given text that gets a loss."""
        return 1

    # What its turns hold.

    def evaluated_turns(self, turns: Sequence[TurnRecord]) -> Sequence[TurnRecord]:
        """The turns whose tokens say something of the model and its cache."""
        return turns

    def output_ids(self, turn: TurnRecord) -> list[int]:
        """The tokens for which the journal has a loss and a time."""
        return turn.response_ids

    def response(self, turn: TurnRecord) -> str | None:
        """The text to show, and to set beside another run's."""
        return turn.response

    def scored_losses(self, turn: TurnRecord) -> Sequence[float]:
        """The losses of tokens that were given and not chosen. Perplexity is taken over these."""
        return ()

    def decode_seconds(self, turn: TurnRecord) -> Sequence[float]:
        """The first token is left out, since its time is that of the prefill."""
        return turn.tokens.step_s[1:]

    def prompt_key(self, prompt_id: str, text: Text | None) -> tuple[str, Text | None]:
        """What makes two runs' prompts the same. A task gives each seed prompts of its own under the same ids."""
        return prompt_id, text if self.writes_prompts else None

    # How its answers are marked.

    # `mark()` decides which answers are right, so every run has an accuracy.
    marks_answers: ClassVar[bool] = False

    def right_answer(self, turn: TurnRecord) -> str:
        raise NotImplementedError(f"task={self.kind} marks no answers")

    def mark(self, turn: TurnRecord) -> bool:
        return turn.response.strip() == self.right_answer(turn)

    def remarks(self, turn: TurnRecord) -> list[str] | None:
        """What the report says below an answer. None leaves that to the report."""
        if not (self.marks_answers and turn.is_answered):
            return None
        return [] if self.mark(turn) else [f"it was {self.right_answer(turn)}"]

    # How a run is compared with its baseline.

    # With a reason here, no run is.
    why_not_compared: ClassVar[str] = ""

    def can_compare(self, turn: TurnRecord, base: TurnRecord) -> bool:
        return turn.prompt_text == base.prompt_text

    def compared_positions(self, turn: TurnRecord, base: TurnRecord, forced_tokens: int | None) -> range:
        """The positions of the baseline's answer, as far as teacher forcing went through it."""
        first = base.tokens.position[0]
        return range(first, first + (len(base.tokens) if forced_tokens is None else forced_tokens))

    # What it adds to the results, and what it leaves out.

    # Columns of the summary and of the comparison that mean nothing under this task. Past the context an answer
    # favours its author, so the losses there are shown only for a given text.
    unused_columns: ClassVar[tuple[str, ...]] = (
        "scored_tokens",
        "perplexity",
        "past_context_nll",
        "baseline_past_context_nll",
    )
    # Each turn asks for a fact at `meta.distance`, so the run is in the recall table.
    plants_facts: ClassVar[bool] = False
    # The name under which `Results.task_table` has the rows of `table_rows`.
    table: ClassVar[str | None] = None
    # Added to the caveat for a cache that read a whole prompt, question and all, before it compressed.
    read_ahead_caveat: ClassVar[str] = ""

    def has_column(self, name: str) -> bool:
        return name not in self.unused_columns

    def table_rows(self, turns: Sequence[TurnRecord], batch_size: int | None) -> Iterator[dict[str, Any]]:
        """A run's rows. A list of marks becomes their share, and one of times their median, each with its interval."""
        return iter(())

    def describe_overflow(self, completed: str) -> str:
        """The remark beside a run that completed only some turns, such as "8 of 16 turns"."""
        return f"completed {completed}"
