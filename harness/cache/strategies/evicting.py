"""What the strategies that evict have in common: a schedule says when, and an allocation says how many from where."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from harness.cache.strategies.base import DEFAULT_BUDGET, Positions, Reads, Retention, Stored
from harness.errors import InputError
from harness.schema import Tokens
from harness.wording import listed

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldPrompt


# `auto` is before_question where the prompts have a context, and else after_prompt. Planning settles it.
Schedule = Literal["every_token", "while_decoding", "after_prompt", "before_question", "auto"]
Allocation = Literal["uniform", "pyramid", "heads", "global"]

ONCE_A_PROMPT = ("after_prompt", "before_question")
BY_LAYER = ("uniform", "pyramid")
_SCHEDULE_DEFAULTS = {"schedule": "every_token", "ratio": None, "allocation": "uniform"}
# In PyramidKV, the last layer keeps this share of the mean.
_PYRAMID_TOP = 1 / 20


class Evicting(Stored):
    """A strategy with a budget. Its methods are private, so that a user's subclass can give a key any name."""

    _schedules: ClassVar[tuple[str, ...]] = ("every_token", "while_decoding", *ONCE_A_PROMPT)
    _allocations: ClassVar[tuple[str, ...]] = (*BY_LAYER, "heads", "global")
    _keeps_older_of_equals: ClassVar[bool] = False
    # Its authors' schedule, which it takes wherever there are prompts. Run ids go by the field's own default.
    _schedule_with_prompts: ClassVar[str | None] = None

    budget: Tokens = DEFAULT_BUDGET
    ratio: Annotated[float, Field(ge=0, lt=1)] | None = None
    schedule: Schedule = "every_token"
    allocation: Allocation = "uniform"

    @model_validator(mode="after")
    def _can_serve(self) -> Self:
        method = f"cache={self.name or type(self).__name__.lower()}"
        schedule = self._schedule()
        for key, value, served in (
            ("schedule", schedule, self._schedules),
            ("allocation", self._setting("allocation"), self._allocations),
        ):
            if value not in served:
                raise ValueError(f"{method} cannot serve cache.{key}={value}; use {listed(served, 'or')}")
        if schedule == "every_token":
            for key in ("ratio", "allocation"):
                if self._setting(key) != _SCHEDULE_DEFAULTS[key]:
                    raise ValueError(
                        f"cache.{key} needs a prompt that is read whole, and {method} evicts at every token; "
                        "add cache.schedule=before_question, after_prompt or while_decoding"
                    )
        elif self.retention().compressor is None:
            raise ValueError(f"cache.schedule would have no effect: {self.target()} has a Retention of its own")
        return self

    @classmethod
    def default_schedule(cls, has_prompts: bool) -> str | None:
        return cls._schedule_with_prompts if has_prompts and cls.has_built_in("schedule") else None

    def _setting(self, key: str) -> Any:
        """Reads `schedule`, `ratio` or `allocation`. Where a user's field has taken the name, it gives the default."""
        return getattr(self, key) if self.has_built_in(key) else _SCHEDULE_DEFAULTS[key]

    def _schedule(self) -> str:
        schedule: str = self._setting("schedule")
        return "after_prompt" if schedule == "auto" else schedule

    def _require_within_budget(self, key: str, tokens: int | None) -> None:
        if tokens is not None and tokens > self.budget and self._setting("ratio") is None:
            raise ValueError(f"cache.{key}={tokens} is above cache.budget={self.budget}; use {self.budget} or less")

    def _kept_of(self, tokens: int) -> int:
        """Gives the tokens that a head keeps on average, of a stream of so many."""
        ratio = self._setting("ratio")
        return self.budget if ratio is None else max(1, int(tokens * (1 - ratio)))

    def _prompt_reads(self) -> Reads:
        return Reads()

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        """Counts the tokens that it keeps whatever their scores."""
        return 1

    @abstractmethod
    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor": ...

    def _layer_budget(self, prompt: "HeldPrompt") -> int | Sequence[int]:
        return self._allotted(prompt)

    def _allotted(self, prompt: "HeldPrompt") -> int:
        """Gives the tokens that the allocation leaves each head of this layer, on average."""
        if self._setting("allocation") != "pyramid" or prompt.layers == 1 or prompt.budget >= prompt.tokens:
            return prompt.budget
        ratio = self._setting("ratio")
        mean = self.budget if ratio is None else prompt.tokens * (1 - ratio)
        fewest = self._always_kept(prompt)
        first = min(2 * mean - mean * _PYRAMID_TOP, prompt.tokens - fewest)
        last = 2 * mean - first
        if not first >= last >= fewest:
            return max(1, round(mean))
        return round(first - prompt.layer * (first - last) / (prompt.layers - 1))


class PromptScored(Evicting):
    """A method that reads a prompt whole, and then keeps the tokens with its highest scores."""

    _schedules = ONCE_A_PROMPT

    schedule: Schedule = "auto"

    @model_validator(mode="after")
    def _applies_pyramid(self) -> Self:
        if self.allocation == "pyramid" and type(self).layer_budget is not PromptScored.layer_budget:
            raise ValueError(
                f"cache.allocation=pyramid would have no effect: {self.target()} has a layer_budget of its own; "
                "use cache.allocation=uniform"
            )
        return self

    @abstractmethod
    def score(self, prompt: "HeldPrompt") -> "Tensor":
        """Scores one layer's tokens as [heads, tokens], or as [tokens] for all heads alike."""

    def reads(self) -> Reads:
        """Says what `score` needs besides the keys and values."""
        return Reads()

    def layer_budget(self, prompt: "HeldPrompt") -> int | Sequence[int]:
        """Gives the tokens that each head of this layer keeps, or a number for each head."""
        return self._allotted(prompt)

    def retention(self) -> Retention:
        return Retention(bits=self.bits, compressor=self)

    @classmethod
    def has_built_in(cls, key: str) -> bool:
        return key in _SCHEDULE_DEFAULTS or super().has_built_in(key)  # a subclass may give these other defaults

    def _prompt_reads(self) -> Reads:
        reads = self.reads()
        if not (isinstance(reads, Reads) and isinstance(reads.queries, Integral) and reads.queries >= 0):
            raise InputError(
                f"{self.target()}.reads gave {reads!r:.80}. "
                "It must give a harness.cache.Reads, whose `queries` is a whole number of 0 or more."
            )
        return reads

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        return self.score(prompt)

    def _layer_budget(self, prompt: "HeldPrompt") -> int | Sequence[int]:
        return self.layer_budget(prompt)


# ~ The base class of the strategies that keep the newest tokens.


class ByAge(Evicting):
    _allocations = BY_LAYER  # all heads score alike
    _keeps_older_of_equals = True  # of the sinks, where a ratio leaves room for only some

    positions: Positions = "cache"

    @model_validator(mode="before")
    @classmethod
    def _positions_by_schedule(cls, values: Any) -> Any:
        if cls.has_built_in("schedule") and values.get("schedule", "every_token") != "every_token":
            return {"positions": "original", **values}
        return values

    @model_validator(mode="after")
    def _can_renumber(self) -> Self:
        if self.positions == "cache" and self._schedule() != "every_token":
            raise ValueError("cache.positions=cache goes only with cache.schedule=every_token; use original")
        return self

    @abstractmethod
    def _sinks(self) -> int: ...

    def retention(self) -> Retention:
        if self._schedule() == "every_token":
            return Retention(self.budget, self._sinks(), renumbers=self.positions == "cache", bits=self.bits)
        sinks = self._sinks() if self._schedule() == "while_decoding" else 0
        return Retention(sinks=sinks, bits=self.bits, compressor=self)

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        return self._sinks() + 1

    def _layer_budget(self, prompt: "HeldPrompt") -> int:
        # While it decodes, a head's first slots are never overwritten, so they must be the sinks.
        return max(self._allotted(prompt), self.retention().sinks + 1)

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        return prompt.positions.float().masked_fill(prompt.positions < self._sinks(), math.inf)
