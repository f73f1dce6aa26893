"""The plain data that passes between prompts, engine, runner and results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

FinishReason = Literal["eos", "stop", "length", "overflow", "error"]
# The prompt id of `prompts.message` and of a chat, which therefore make the same random draws.
MESSAGE_ID = "message"
# The tokens at a stream's start whose place in the cache is recorded and drawn one by one.
FIRST_SHOWN = 8
# Every table begins with these, and a manifest holds them.
LABEL_COLUMNS = ("run_id", "model", "template", "cache")


@dataclass(frozen=True)
class Message:
    """What the user says in one turn."""

    text: str
    input: str | None = None

    @property
    def whole(self) -> str:
        """For templates with no place of their own for `input`."""
        return f"{self.text}\n\n{self.input}" if self.input else self.text


@dataclass(frozen=True)
class Prompt:
    id: str
    turns: tuple[Message, ...]
    category: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    numeric_id: bool = False  # in its file
    system: str | None = None
    history: tuple[tuple[Message, str], ...] = ()  # recorded turns before its own
    references: tuple[tuple[str, ...], ...] = ()  # for each turn, the answers that count as right

    def as_data(self) -> dict[str, Any]:
        """A field that most prompts lack is left out at its default, and so is no part of their hash."""
        history = [(vars(asked), answer) for asked, answer in self.history]
        rare = {"numeric_id": self.numeric_id, "system": self.system, "history": history, "references": self.references}
        data = {"id": self.id, "turns": list(map(vars, self.turns)), "category": self.category, "meta": self.meta}
        return data | {name: value for name, value in rare.items() if value}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "turns": tuple(Message(**message) for message in data["turns"]),
            "history": tuple((Message(**asked), answer) for asked, answer in data.get("history", ())),
            "references": tuple(map(tuple, data.get("references", ()))),
        }
        return cls(**data | nested)


@dataclass(frozen=True)
class Token:
    """One generated or scored token: a row of the tokens table."""

    position: int
    token_id: int
    nll: float | None
    step_s: float
    cache_bytes: int


@dataclass(frozen=True)
class Measures:
    """What the engine measured over one turn. None stands where it had nothing to measure."""

    prefill_tokens: int
    shared_prefill_tokens: int
    ttft_s: float | None
    latency_s: float | None
    decode_tokens_per_s: float | None
    batch_size: float | None
    cache_tokens: int
    cache_bytes: int
    evicted_tokens: int
    peak_memory_bytes: int | None
    guarded_tokens: int
    allocated_cache_bytes: int | None = None


@dataclass(frozen=True)
class TurnRecord:
    """One line of the journal.

    The turn's context is the first `kept_tokens` of its conversation's stream so far, then `added_ids`.
    `response_ids` follow it to make the next stream, so the journal alone can replay a run.
    """

    conversation: int
    prompt_id: str
    turn: int
    sample_index: int
    category: str | None
    prompt: str
    response: str
    response_ids: list[int]
    finish_reason: FinishReason
    kept_tokens: int
    added_ids: list[int]
    dropped_turns: int
    past_context: bool
    shared_batch: bool
    measures: Measures
    tokens: list[Token]
    meta: Mapping[str, Any]
    # After a conversation's last turn, if it evicted: (start, stop, the share of heads that hold those positions).
    held: Sequence[tuple[int, int, float]] = ()
    numeric_id: bool = False
    references: Sequence[str] = ()
    temperature: float | None = None


@dataclass(frozen=True)
class Followed:
    """A turn's tokens as a cache predicted them beside the baseline's. `kl` and `agrees` end with its context."""

    kl: list[float]
    agrees: list[bool]
    nll: list[float]
    baseline_nll: list[float]


def first_difference(one: Sequence[object], other: Sequence[object]) -> int | None:
    """The first index at which two lists of tokens differ or only one goes on; None if they are equal."""
    for index, (left, right) in enumerate(zip(one, other, strict=False)):
        if left != right:
            return index
    return None if len(one) == len(other) else min(len(one), len(other))
