"""`task=recall`: a needle in a haystack. A trial is a fact, filler, and the fact's sentence begun again."""

import random
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from harness.errors import InputError
from harness.records import Message, Prompt, TurnRecord
from harness.schema import Lengths, Positive
from harness.tasks.base import Task
from harness.tasks.haystack import DISTANCE, MOST_WRITTEN_TOKENS, PLACES, filler_sentence

# More than any usual number of sinks, which would otherwise hold the fact for ever.
_OPENING_WORDS = 32
# A space, four digits, and one more token to show that the number ends there.
_ANSWER_TOKENS = 6


class Recall(Task):
    kind: str = "recall"
    distances: Lengths = (64, 128, 192, 384, 768)
    trials: Annotated[Positive, Field(le=100_000)] = 8

    unused_keys = ("template", "sampling", "prompts")
    why_unused = "task=recall writes its own text, and completes it greedily"
    writes_prompts = True
    marks_answers = True
    plants_facts = True
    read_ahead_caveat = "It has read a trial's question by then, which a cache that evicts at every token has not."

    def prompts(self, seed: int) -> tuple[Prompt, ...]:
        """Writes the trials.

        A trial's text has its fact and more filler than it needs. Its question is the message's `input`.
        """
        return tuple(_trial(seed, distance, trial) for distance in self.distances for trial in range(self.trials))

    def fit(self, prompt: Prompt, count_tokens: Callable[[str], int]) -> Prompt:
        """Keeps as much filler as leaves at most `distance` tokens from the fact's first word to the answer."""
        (message,) = prompt.turns
        distance = prompt.meta[DISTANCE]
        fact = f" {message.input} {prompt.meta['code']}."
        opening, _, filler = message.text.partition(fact)
        words = filler.split()

        def after_opening(count: int) -> str:
            kept = " ".join(words[:count]).removesuffix(".")
            return f"{fact} {kept}. {message.input}" if kept else f"{fact} {message.input}"

        def tokens(count: int) -> int:
            return count_tokens(after_opening(count))

        if tokens(0) > distance:
            raise InputError(
                f"task.distances has {distance}, and the fact and its question alone take {tokens(0)} tokens."
            )
        text = opening + after_opening(bisect_right(range(len(words) + 1), distance, key=tokens) - 1)
        trial = Message(text, context_end=len(text) - len(f" {message.input}"))
        return replace(prompt, turns=(trial,), max_new_tokens=_ANSWER_TOKENS)

    def right_answer(self, turn: TurnRecord) -> str:
        return str(turn.meta["code"])

    def mark(self, turn: TurnRecord) -> bool:
        return bool(re.match(rf"\s*{re.escape(self.right_answer(turn))}(?!\d)", turn.response))

    @model_validator(mode="after")
    def _distances_fit(self) -> Self:
        if len(set(self.distances)) < len(self.distances):
            raise ValueError("task.distances names a distance twice; task.trials repeats them")
        tokens = sum(self.distances) * self.trials
        if tokens > MOST_WRITTEN_TOKENS:
            raise ValueError(
                f"task.distances and task.trials make {tokens:,} tokens; the limit is {MOST_WRITTEN_TOKENS:,}"
            )
        return self


def _trial(seed: int, distance: int, trial: int) -> Prompt:
    draws = random.Random(f"{seed} {distance} {trial}")
    question = f"The secret code of the {draws.choice(PLACES)} is"
    code = str(draws.randrange(1000, 10_000))
    text = f"{_filler(draws, _OPENING_WORDS)} {question} {code}. {_filler(draws, distance)}"
    return Prompt(f"{distance}-{trial}", (Message(text, question),), meta={DISTANCE: distance, "code": code})


def _filler(draws: random.Random, fewest_words: int) -> str:
    words: list[str] = []
    while len(words) < fewest_words:
        words += filler_sentence(draws).split()
    return " ".join(words)
