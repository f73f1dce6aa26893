"""The plain data that passes between prompts, engine, runner and results."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from pydantic import StrictInt

from harness.content import Text, TokenIds, read_when_asked
from harness.reasoning import ResponseParts, split_at_tags

FinishReason = Literal["eos", "stop", "length", "overflow", "error", "content_filter"]
CUT_SHORT = ("length", "overflow")  # by the answer's own limit, or by the model's context
# The prompt id of `prompts.message` and of a chat, which therefore make the same random draws.
MESSAGE_ID = "message"
# Where random numbers are drawn: by numpy on the host, by a hash on the model's device, or by a server.
DrawKind = Literal["host", "device", "server"]
# The tokens at a stream's start whose place in the cache is recorded and drawn one by one.
FIRST_SHOWN = 8
# Every table begins with these, and a manifest holds them.
LABEL_COLUMNS = ("run_id", "model", "template", "cache")


@dataclass(frozen=True)
class Message:
    """What the user says in one turn."""

    text: str
    input: str | None = None
    answer_prefix: str = ""  # is fed after the assistant's header
    context_end: int | None = None  # the characters of `text` that are a context, which a question follows
    is_split: bool = False  # the stream up to the context's end is tokenised apart from the rest
    # A format string's context is found again when it is read. Saving its end would change the ids of released runs.
    is_formatted: bool = False

    def as_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"text": self.text, "input": self.input}
        if self.answer_prefix:
            data["answer_prefix"] = self.answer_prefix
        if self.context_end is not None and not self.is_formatted:
            data |= {"context_end": self.context_end, "is_split": self.is_split}
        return data

    @property
    def whole(self) -> str:
        """The text with its `input`, for templates that have no place of their own for that."""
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
    shots: int = 0  # so many of the first turns of `history` are worked examples
    max_new_tokens: int | None = None
    # LongBench asks for these in some of its sets.
    is_untemplated: bool = False
    ends_at_newline: bool = False

    def as_data(self) -> dict[str, Any]:
        """The prompt as JSON data.

        A field that most prompts lack is left out at its default, and so is no part of their hash.
        """
        history = [(asked.as_data(), answer) for asked, answer in self.history]
        rare = {
            "numeric_id": self.numeric_id,
            "system": self.system,
            "history": history,
            "references": self.references,
            "shots": self.shots,
            "max_new_tokens": self.max_new_tokens,
            "is_untemplated": self.is_untemplated,
            "ends_at_newline": self.ends_at_newline,
        }
        turns = [message.as_data() for message in self.turns]
        data = {"id": self.id, "turns": turns, "category": self.category, "meta": self.meta}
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
class PromptSpan:
    """What a turn added to the stream before its answer, and the parts of that which a compressor tells apart."""

    start: int
    stop: int
    question_start: int | None = None  # where the message's own context ends, if it has one
    head_tokens: int = 0  # that the template put at the stream's start, before any message
    tail_ids: tuple[int, ...] = ()  # what the template puts between a message and its answer

    def compressed_at(self, schedule: str) -> int:
        return self.question_start if schedule == "before_question" and self.question_start else self.stop


@dataclass(frozen=True)
class Token:
    """One generated or scored token: a row of the tokens table."""

    position: int
    token_id: int
    nll: float | None
    step_s: float
    cache_bytes: int


@dataclass(frozen=True, slots=True)
class TokenColumns:
    """A turn's tokens, with an array for each field of `Token`. NaN stands for a loss that was not finite."""

    position: Sequence[int]
    token_id: Sequence[int]
    nll: Sequence[float]
    step_s: Sequence[float]
    cache_bytes: Sequence[int]

    def __len__(self) -> int:
        return len(self.position)

    @classmethod
    def of(cls, tokens: Sequence[Token]) -> Self:
        return cls.from_lists({name: [getattr(token, name) for token in tokens] for name in cls.__slots__})

    @classmethod
    def from_lists(cls, lists: Mapping[str, Any]) -> Self:
        if len({len(lists[name]) for name in cls.__slots__}) > 1:
            raise ValueError("the columns differ in length")
        return cls(
            array("q", lists["position"]),
            array("q", lists["token_id"]),
            array("d", [math.nan if nll is None else nll for nll in lists["nll"]]),
            array("d", lists["step_s"]),
            array("q", lists["cache_bytes"]),
        )

    def as_lists(self) -> dict[str, list[Any]]:
        return {name: list(getattr(self, name)) for name in self.__slots__} | {"nll": self.losses()}

    def losses(self) -> list[float | None]:
        """`nll` with None in place of NaN."""
        return [None if math.isnan(nll) else nll for nll in self.nll]


class TurnKey(NamedTuple):
    """What identifies a turn within its run, and pairs it with a turn of another run."""

    prompt_id: str
    turn: int
    sample_index: int

    def __str__(self) -> str:
        place = f"prompt {self.prompt_id}, turn {self.turn}"
        return f"{place}, sample {self.sample_index}" if self.sample_index else place


@dataclass(frozen=True)
class Measures:
    """What was measured over one turn. None stands where there was nothing to measure, or a server does not tell."""

    prefill_tokens: int | None
    shared_prefill_tokens: int | None
    ttft_s: float | None
    latency_s: float | None
    decode_tokens_per_s: float | None
    batch_size: float | None
    cache_tokens: int | None
    cache_bytes: int | None
    evicted_tokens: int | None
    peak_memory_bytes: int | None
    guarded_tokens: int | None
    allocated_cache_bytes: int | None = None
    compressed_cache_bytes: int | None = None
    removed_share: float | None = None  # of the full cache's tokens, as the answer began or was last compressed
    compression_s: float | None = None  # that scoring and moving the prompt's tokens took
    answer_compression_s: float | None = None  # that periodic compressions added to its decode steps
    step_share_s: float | None = None  # its steps' time, with each step shared out evenly among the batch's rows
    # The places in the answer of the tokens whose step ran without its CUDA graph. Only earlier releases had any.
    capturing_tokens: tuple[int, ...] = ()


UNMEASURED = Measures(
    prefill_tokens=None,
    shared_prefill_tokens=None,
    ttft_s=None,
    latency_s=None,
    decode_tokens_per_s=None,
    batch_size=None,
    cache_tokens=None,
    cache_bytes=None,
    evicted_tokens=None,
    peak_memory_bytes=None,
    guarded_tokens=None,
)


@dataclass(frozen=True)
class ServerReport:
    """What a server says of a turn, in place of its token ids. None stands for what it does not say."""

    model: str | None
    fingerprint: str | None
    context_tokens: int | None
    response_tokens: int | None


@read_when_asked("prompt", "added_ids")
@dataclass(frozen=True)
class TurnRecord:
    """One line of the journal.

    The turn's context is the first `kept_tokens` of its conversation's stream so far, then `added_ids`.
    `response_ids` follow it to make the next stream, so the journal alone can replay a run.

    A saved turn reads a long `prompt` or `added_ids` from its file each time. To compare or count them, or to show a
    prompt's ends, use `prompt_text` and `added`.
    """

    conversation: int
    prompt_id: str
    turn: int
    sample_index: int
    category: str | None
    prompt: str
    response: str
    response_ids: list[StrictInt]
    finish_reason: FinishReason
    kept_tokens: int
    added_ids: list[StrictInt]
    dropped_turns: int
    past_context: bool
    shared_batch: bool
    measures: Measures
    tokens: TokenColumns
    meta: Mapping[str, Any]
    # After a conversation's last turn, if it evicted: (start, stop, the share of heads that hold those positions).
    held: Sequence[tuple[int, int, float]] = ()
    numeric_id: bool = False
    references: tuple[str, ...] = ()
    temperature: float | None = None
    answer_prefix: str = ""
    span: PromptSpan | None = None
    cut_tokens: int = 0  # that cut_middle took out of its prompt
    parsed: ResponseParts | None = None  # where the response is more than its answer
    served: ServerReport | None = None
    context_end: int | None = None  # the characters of `prompt` that are a context, which a question follows

    @property
    def prompt_text(self) -> Text:
        return Text.in_field(self, "prompt")

    @property
    def added(self) -> TokenIds:
        return TokenIds.in_field(self, "added_ids")

    @property
    def parts(self) -> ResponseParts:
        """The response's reasoning and answer. Where none was found as it was saved, its text is searched again."""
        parsed = self.parsed
        if parsed is not None and (parsed.reasoning is not None or parsed.final_response != self.response):
            return parsed
        reasoning, answer = split_at_tags(self.response)
        if reasoning is None:
            return parsed or ResponseParts(None, answer, 0)
        return ResponseParts(reasoning, answer, (parsed and parsed.reasoning_tokens) or None)

    @property
    def key(self) -> TurnKey:
        return TurnKey(self.prompt_id, self.turn, self.sample_index)

    @property
    def context_tokens(self) -> int:
        return self.kept_tokens + len(self.added)

    @property
    def new_tokens(self) -> int:
        """What it added to its conversation's stream."""
        return len(self.added) + len(self.response_ids)

    @property
    def has_token_ids(self) -> bool:
        return self.served is None

    @property
    def context_length(self) -> int | None:
        """The tokens of the context, whoever counted them."""
        return self.context_tokens if self.served is None else self.served.context_tokens

    @property
    def response_length(self) -> int | None:
        return len(self.response_ids) if self.served is None else self.served.response_tokens

    @property
    def has_output(self) -> bool:
        """Whether the model gave or scored any token."""
        return len(self.tokens) > 0 if self.has_token_ids else self.is_answered

    @property
    def is_answered(self) -> bool:
        """False for a turn that failed, or that the context left no room to answer."""
        if self.finish_reason == "overflow":
            return bool(self.response_length or self.response)
        return self.finish_reason != "error"

    @property
    def is_cut_short(self) -> bool:
        return self.is_answered and self.finish_reason in CUT_SHORT


@dataclass(frozen=True)
class Predictions:
    """How a cache predicted a baseline's turn under teacher forcing. `kl` and `agrees` end with the trained context."""

    kl: list[float]
    agrees: list[bool]
    nll: list[float]
    baseline_nll: list[float]


def first_difference(one: Sequence[object], other: Sequence[object]) -> int | None:
    """The first index at which two lists differ or only one goes on, or None if they are equal."""
    for index, (left, right) in enumerate(zip(one, other, strict=False)):
        if left != right:
            return index
    return None if len(one) == len(other) else min(len(one), len(other))
