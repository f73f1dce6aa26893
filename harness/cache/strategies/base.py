"""What a cache strategy is, and the base classes of those that evict."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from numbers import Integral
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from harness.cache.constants import LAST_ATTENTION, TOTAL_ATTENTION
from harness.cache.retention import Reads, Retention
from harness.errors import InputError
from harness.files.user_code import is_user_code
from harness.schema import Key, Section, Text, Tokens, replaced
from harness.wording import listed

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import Held, HeldBatch, HeldPrompt


DEFAULT_BUDGET = 256

Positions = Literal["cache", "original"]

# `auto` is before_question where the prompts have a context, and else after_prompt. Planning settles it.
Schedule = Literal["every_token", "while_decoding", "periodic", "after_prompt", "before_question", "auto"]
Allocation = Literal["uniform", "pyramid", "heads", "global"]

ONCE_A_PROMPT = ("after_prompt", "before_question")
BY_LAYER = ("uniform", "pyramid")
# Under these, a cache removes tokens only when it compresses, and grows in between.
COMPRESSING = ("periodic", *ONCE_A_PROMPT)
_SCHEDULE_DEFAULTS = {"schedule": "every_token", "ratio": None, "allocation": "uniform", "threshold": None}
# A user's class may well have these for a purpose of its own.
_SHARED_NAMES = ("interval", "threshold")
# In PyramidKV, the last layer keeps this share of the mean.
_PYRAMID_TOP = 1 / 20


class Strategy(Section):
    """The group `cache` of a run. The fields of a subclass are its keys."""

    # The label in the tables' `cache` column.
    name: Annotated[Text | None, Key(effect="speed", text="label", reset_by="cache._target_")] = None

    @abstractmethod
    def retention(self) -> Retention: ...

    def _prepare(self, model: Any) -> None:
        """Sets up what it needs for a model, outside any timed step. It is called many times."""
        for value in vars(self).values():
            if isinstance(value, Strategy):
                value._prepare(model)

    def as_override(self) -> str:
        """Names the strategy in a message, as the user would have typed it."""
        bits = self.retention().bits
        return f"cache={self.name} with cache.bits={bits}" if bits else f"cache={self.name}"

    @classmethod
    def has_built_in(cls, key: str) -> bool:
        """Tells whether a key such as `ratio` is the built-in one, and not a user's field with the same name."""
        owner = next((base for base in cls.__mro__ if key in inspect.get_annotations(base)), None)
        return owner is not None and owner.__module__.startswith("harness.cache.")

    @classmethod
    def default_schedule(cls, has_prompts: bool, values: Mapping[str, Any]) -> str | None:
        """The schedule that takes the place of the field's default, if the task or the other keys call for one."""
        return None

    @classmethod
    def why_unused(cls, key: str, values: Mapping[str, Any]) -> str | None:
        """The reason why one of its keys does not apply beside these values of the others."""
        return None

    @classmethod
    def target(cls) -> str:
        """The `_target_` that names it. Run ids hash this, so a built-in one's does not depend on its file."""
        module = "harness.cache" if cls.__module__.startswith("harness.cache.") else cls.__module__
        return f"{module}.{cls.__name__}"


class Stored(Strategy):
    """A strategy that keeps keys and values between steps, which may then be quantised."""

    bits: Literal[2, 4, 8] | None = None

    @model_validator(mode="after")
    def _applies_bits(self) -> Self:
        if self.bits and self.retention().bits != self.bits:
            raise ValueError(f"cache.bits would have no effect: {self.target()} leaves it out of its Retention")
        return self


class Evicting(Stored):
    """A strategy with a budget. Its schedule says when it evicts, and its allocation how many tokens from where.

    Most of its methods are private, so that a user's subclass can give a key any name.
    """

    _schedules: ClassVar[tuple[str, ...]] = ("every_token", "while_decoding", *COMPRESSING)
    _allocations: ClassVar[tuple[str, ...]] = (*BY_LAYER, "heads", "global")
    _keeps_older_of_equals: ClassVar[bool] = False
    # Its score goes by each head's own keys and queries, so one call can take the heads of several layers.
    _scores_heads_apart: ClassVar[bool] = False
    # Its authors' schedule, which it takes wherever there are prompts. Run ids go by the field's own default.
    _schedule_with_prompts: ClassVar[str | None] = None

    budget: Tokens = DEFAULT_BUDGET
    ratio: Annotated[float, Field(ge=0, lt=1)] | None = None
    schedule: Schedule = "every_token"
    allocation: Allocation = "uniform"
    interval: Tokens = 128
    threshold: float | None = None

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
        if schedule == "periodic" and not (isinstance(self.interval, int) and self.interval > 0):
            raise ValueError(f"cache.schedule=periodic needs a whole cache.interval above 0, not {self.interval}")
        if schedule == "every_token":
            for key in ("ratio", "allocation"):
                if self._setting(key) != _SCHEDULE_DEFAULTS[key]:
                    raise ValueError(
                        f"cache.{key} needs a prompt that is read whole, and {method} evicts at every token; "
                        "add cache.schedule=before_question, after_prompt, periodic or while_decoding"
                    )
        elif self.retention().compressor is None:
            raise ValueError(f"cache.schedule would have no effect: {self.target()} has a Retention of its own")
        return self

    @model_validator(mode="after")
    def _applies_threshold_and_hooks(self) -> Self:
        has_threshold = self._setting("threshold") is not None
        hooks = [f"{self.target()}.{name}" for name in ("choose_tokens", "rewrite_states") if self._overrides(name)]
        needs = [*["cache.threshold"] * has_threshold, *hooks]
        if needs and self._schedule() not in COMPRESSING:
            raise ValueError(
                f"{needs[0]} applies when a cache is compressed, and cache.schedule={self._schedule()} evicts one "
                f"token at a time; use cache.schedule={listed(COMPRESSING, 'or')}"
            )
        if self._overrides("choose_tokens") and (has_threshold or self._setting("allocation") != "uniform"):
            key = "threshold" if has_threshold else "allocation"
            raise ValueError(f"cache.{key} would have no effect: {self.target()} has a choose_tokens of its own")
        if self._overrides("rewrite_states") and self.bits:
            raise ValueError(f"{self.target()} rewrites keys and values, which cache.bits stores as codes; drop that")
        return self

    def choose_tokens(self, prompt: "HeldPrompt", scores: "Tensor") -> "Tensor":
        """Optional: tells which tokens stay, as booleans [heads, tokens] or [tokens], in place of the best scores."""
        raise NotImplementedError

    def rewrite_states(self, prompt: "HeldPrompt", is_kept: "Tensor") -> "tuple[Tensor, Tensor]":
        """Optional: returns keys and values in the shapes of the prompt's. Those of the kept tokens are stored."""
        raise NotImplementedError

    @classmethod
    def has_built_in(cls, key: str) -> bool:
        ours: dict[str, object] = {"schedule": Schedule, "allocation": Allocation}
        has_our_type = key in ours and cls.model_fields[key].annotation == ours[key]
        # A subclass with no code of its own cannot mean anything else by the key, and only gives it another default.
        only_sets_default = key in _SHARED_NAMES and not any(map(_has_methods, _users_bases(cls)))
        return has_our_type or only_sets_default or super().has_built_in(key)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Refuses a user's `interval` or `threshold` that ours would hide, or that would become its value."""
        for key in filter(cls.model_fields.__contains__, _SHARED_NAMES):
            owners = [base for base in cls.__mro__ if key in (*inspect.get_annotations(base), *vars(base))]
            default = cls.model_fields[key].default
            if (owners[0] is Evicting and len(owners) > 1) or callable(default) or isinstance(default, property):
                raise InputError(
                    f"`{key}` in {cls.__name__} clashes with cache.{key}. Rename it, or make it a field there."
                )

    @classmethod
    def default_schedule(cls, has_prompts: bool, values: Mapping[str, Any]) -> str | None:
        is_inherited = cls.has_built_in("schedule") and cls.model_fields["schedule"].default == "every_token"
        if not (has_prompts and is_inherited):
            return None
        return "auto" if cls._is_set("threshold", values) else cls._schedule_with_prompts

    @classmethod
    def why_unused(cls, key: str, values: Mapping[str, Any]) -> str | None:
        if key != "budget" and not cls.has_built_in(key):
            return None
        if key in ("budget", "ratio", "allocation") and cls._is_set("threshold", values):
            return "cache.threshold takes its place, unless you set cache.threshold=null"
        if key == "budget" and cls._is_set("ratio", values):
            return "cache.ratio takes its place, unless you set cache.ratio=null"
        if key == "interval" and values.get("schedule", cls.model_fields["schedule"].default) != "periodic":
            return "it goes with cache.schedule=periodic"
        return None

    @classmethod
    def _is_set(cls, key: str, values: Mapping[str, Any]) -> bool:
        return values.get(key) is not None and cls.has_built_in(key) and not cls.why_unused(key, values)

    def _setting(self, key: str) -> Any:
        """Reads a key of _SCHEDULE_DEFAULTS. It gives the default if a user's field or a threshold has its place."""
        is_replaced = key in ("ratio", "allocation") and self._setting("threshold") is not None
        return getattr(self, key) if _has_built_in(type(self), key) and not is_replaced else _SCHEDULE_DEFAULTS[key]

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Evicting, name)

    def _runs_user_code(self) -> bool:
        """Such a method's scores are checked, and it is called even where a prompt fits."""
        return is_user_code(self.target())

    def _counts_for_itself(self) -> bool:
        """Whether it may keep more or fewer tokens than the budget or ratio says."""
        return self._setting("threshold") is not None or self._overrides("choose_tokens")

    def _is_pyramid(self) -> bool:
        return bool(self._setting("allocation") == "pyramid")

    def _has_budget(self) -> bool:
        return self._setting("ratio") is None and self._setting("threshold") is None

    def _as_score(self) -> Self:
        """A copy for another method to wrap, which scores when it is asked and assumes no schedule."""
        return replaced(self, schedule="auto") if self.has_built_in("schedule") else self

    def _schedule(self) -> str:
        schedule: str = self._setting("schedule")
        return "after_prompt" if schedule == "auto" else schedule

    def _require_within_budget(self, key: str, tokens: int | None) -> None:
        if tokens is not None and tokens > self.budget and self._has_budget():
            raise ValueError(f"cache.{key}={tokens} is above cache.budget={self.budget}; use {self.budget} or less")

    def _kept_of(self, tokens: int) -> int:
        """The tokens that a head keeps on average, of a stream of so many. A threshold may keep them all."""
        return self.budget if self._has_budget() else max(1, int(tokens * (1 - (self._setting("ratio") or 0))))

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
        """The tokens that the allocation leaves each head of this layer, on average."""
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


def _users_bases(strategy: type) -> list[type]:
    bases = (base for base in strategy.__mro__ if base not in Evicting.__mro__)
    return [base for base in bases if not base.__module__.startswith("harness.cache.")]


def _has_methods(base: type) -> bool:
    """Leaves out those that pydantic adds."""
    return any(
        callable(member) and getattr(member, "__module__", None) == base.__module__ for member in vars(base).values()
    )


@cache  # a compression asks for each layer
def _has_built_in(strategy: type[Evicting], key: str) -> bool:
    return strategy.has_built_in(key)


class ByAge(Evicting):
    """A strategy that keeps its sinks and the newest tokens."""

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

    @classmethod
    def why_unused(cls, key: str, values: Mapping[str, Any]) -> str | None:
        if key == "threshold" and cls.has_built_in(key):
            return "it needs a score, and sink and window go by a token's age"
        return super().why_unused(key, values)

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


class Scored(Evicting):
    """When a token comes to a full cache, each key-value head evicts the token with its lowest score.

    Under another schedule than every_token, the same score also compresses each prompt. Tokens keep their positions.
    """

    _reads_states: ClassVar[bool] = True  # whether the score reads keys or values

    @abstractmethod
    def score(self, held: "Held") -> "Tensor":
        """Scores as [heads, tokens], or as [tokens] for all heads alike. Of equal scores, the oldest token goes."""

    def retention(self) -> Retention:
        if self._schedule() == "every_token":
            return Retention(self.budget, bits=self.bits, scorer=self)
        scorer = self if self._schedule() == "while_decoding" else None
        return Retention(bits=self.bits, scorer=scorer, compressor=self)

    def _statistics(self) -> tuple[str, ...]:
        """Names the statistics that `score` may read."""
        return (TOTAL_ATTENTION, LAST_ATTENTION)

    def _prompt_reads(self) -> Reads:
        statistics = self._statistics()
        return Reads(queries=int(LAST_ATTENTION in statistics), total_attention=TOTAL_ATTENTION in statistics)

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        return prompt.evenly(lambda even: even.checked(self.score(even.as_held()), self.target()))

    def _require_equal_heads(self, counts: Sequence[int]) -> None:
        if min(counts) < max(counts):
            raise InputError(
                f"{self.target()}.score cannot take a layer whose heads hold unequally many tokens. "
                "Subclass BatchScored and give it a score_batch, or use cache.allocation=uniform."
            )


class BatchScored(Scored):
    """A scored strategy that is called once for all the rows of a step."""

    _reads: ClassVar[tuple[str, ...]] = (TOTAL_ATTENTION, LAST_ATTENTION)  # the statistics that the score reads

    @abstractmethod
    def score_batch(self, held: "HeldBatch") -> "Tensor":
        """Scores as [rows, heads, slots], or [rows, 1, slots] for all heads alike. Empty slots are ignored."""

    def score(self, held: "Held") -> "Tensor":
        return self.score_batch(held.as_batch())[0].squeeze(0)

    def _statistics(self) -> tuple[str, ...]:
        # A user's subclass may read more than the strategy that it extends.
        return super()._statistics() if self._runs_user_code() else self._reads

    def _is_batched(self) -> bool:
        """Tells whether `score_batch` may be called. A subclass that has a `score` of its own is scored by that."""
        return type(self).score is BatchScored.score

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        if not self._is_batched():
            return super()._score_prompt(prompt)
        held = prompt.as_batch(self._statistics())
        scores = self.score_batch(held)
        if self._runs_user_code():
            scores = held.check_scores(scores, self.target(), held.positions >= 0)
        return scores[0].squeeze(0)


class PromptScored(Evicting):
    """A method that scores all that a layer holds at once, and then keeps the tokens with its highest scores."""

    _schedules: ClassVar[tuple[str, ...]] = COMPRESSING

    schedule: Schedule = "auto"

    @model_validator(mode="after")
    def _applies_pyramid(self) -> Self:
        if self._setting("allocation") == "pyramid" and self._has_layer_budget():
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
        """The tokens that each head of this layer keeps, or a number for each head."""
        return self._allotted(prompt)

    def retention(self) -> Retention:
        return Retention(bits=self.bits, compressor=self)

    @classmethod
    def has_built_in(cls, key: str) -> bool:
        # A subclass may give these other defaults.
        return key in ("schedule", "ratio", "allocation") or super().has_built_in(key)

    def _has_layer_budget(self) -> bool:
        return type(self).layer_budget is not PromptScored.layer_budget

    def _counts_for_itself(self) -> bool:
        return super()._counts_for_itself() or self._has_layer_budget()

    def _prompt_reads(self) -> Reads:
        reads = self.reads()
        counts = (reads.queries, reads.hidden_states) if isinstance(reads, Reads) else (None,)
        if not all(isinstance(count, Integral) and count >= 0 for count in counts):
            raise InputError(
                f"{self.target()}.reads gave {reads!r:.80}. It must give a harness.cache.Reads, "
                "whose `queries` and `hidden_states` are whole numbers of 0 or more."
            )
        wrapped = (value._as_score() for value in vars(self).values() if isinstance(value, Evicting))
        return reduce(or_, (strategy._prompt_reads() for strategy in wrapped), reads)

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        return self.score(prompt)

    def _layer_budget(self, prompt: "HeldPrompt") -> int | Sequence[int]:
        return self.layer_budget(prompt)
