"""A server's reply as data: the chunks of its stream, and what they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt

from harness.files.secrets import without_secrets

FILTERED = "content_filter"  # the reason for finishing where the server's filter withheld the rest of an answer


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    # Servers differ in which of these two they use.
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    delta: _Message | None = None
    message: _Message | None = None  # from a server that does not stream
    text: str | None = None
    finish_reason: str | None = None


class _TokenDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None
    reasoning_tokens: NonNegativeInt | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Event(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    model: str | None = None
    system_fingerprint: str | None = None


class _OllamaMessage(BaseModel):
    content: str | None = None
    thinking: str | None = None


class _OllamaEvent(BaseModel):
    model: str | None = None
    message: _OllamaMessage | None = None
    done_reason: str | None = None
    prompt_eval_count: NonNegativeInt | None = None
    prompt_eval_cached_count: NonNegativeInt | None = None
    eval_count: NonNegativeInt | None = None


@dataclass(frozen=True, kw_only=True)
class _Metadata:
    """What a server tells besides the text. None stands for what it does not tell."""

    finish_reason: str | None = None  # its own word
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    model: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class Chunk(_Metadata):
    """One event of a stream. It may hold any number of tokens."""

    at_s: float  # since the request was sent
    text: str = ""
    reasoning: str = ""
    is_streamed: bool = True

    @classmethod
    def of(cls, data: object, at_s: float, is_streamed: bool = True) -> Self:
        """Raises ValueError for data of another shape."""
        event = _Event.model_validate(data)
        choice = event.choices[0] if event.choices else _Choice()
        message = choice.delta or choice.message or _Message()
        usage = event.usage or _Usage()
        return cls(
            at_s,
            text=message.content or message.refusal or choice.text or "",
            reasoning=message.reasoning_content or message.reasoning or "",
            finish_reason=choice.finish_reason or None,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=(usage.prompt_tokens_details or _TokenDetails()).cached_tokens,
            completion_tokens=usage.completion_tokens,
            reasoning_tokens=(usage.completion_tokens_details or _TokenDetails()).reasoning_tokens,
            model=event.model or None,
            fingerprint=event.system_fingerprint or None,
            is_streamed=is_streamed,
        )

    @classmethod
    def of_ollama(cls, data: object, at_s: float) -> Self:
        event = _OllamaEvent.model_validate(data)
        message = event.message or _OllamaMessage()
        return cls(
            at_s,
            text=message.content or "",
            reasoning=message.thinking or "",
            finish_reason=event.done_reason or None,
            prompt_tokens=event.prompt_eval_count,
            cached_tokens=event.prompt_eval_cached_count,
            completion_tokens=event.eval_count,
            model=event.model or None,
        )


@dataclass(frozen=True)
class Reply(_Metadata):
    """A whole reply. docs/servers.md defines the times."""

    text: str
    reasoning: str | None  # that the server sent apart from the text
    ttft_s: float | None
    latency_s: float | None
    decode_tokens_per_s: float | None

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        def last(field: str) -> Any:
            told = (getattr(chunk, field) for chunk in reversed(chunks))
            return next((value for value in told if value is not None), None)

        reasoning = _joined([chunk.reasoning for chunk in chunks])
        arrivals = [chunk.at_s for chunk in chunks if chunk.is_streamed and (chunk.text or chunk.reasoning)]
        ended_s = next((chunk.at_s for chunk in chunks if chunk.finish_reason), last("at_s"))
        # Reasoning that the server keeps to itself was generated before the first text arrived.
        hidden_tokens = 0 if reasoning else last("reasoning_tokens") or 0
        later_tokens = (last("completion_tokens") or 0) - hidden_tokens - 1
        is_timed = len(arrivals) > 1 and later_tokens > 0 and ended_s > arrivals[0]
        return cls(
            text=_joined([chunk.text for chunk in chunks]),
            reasoning=reasoning or None,
            ttft_s=arrivals[0] if arrivals else None,
            latency_s=ended_s,
            decode_tokens_per_s=later_tokens / (ended_s - arrivals[0]) if is_timed else None,
            **{field.name: last(field.name) for field in fields(_Metadata)},
        )


def _joined(pieces: Sequence[str]) -> str:
    """Joins text as it will be stored, so that a resumed conversation has the history of an unbroken one."""
    # JSON can carry half of a surrogate pair, which no UTF-8 file could hold.
    return without_secrets("".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
