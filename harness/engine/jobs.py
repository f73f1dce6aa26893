"""What a row of the batch does with its logits: generate a response, score a text, or only fill a cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.cache.store import Cache
from harness.engine.backend import Feed
from harness.engine.sampling import Sampler, guard
from harness.engine.text import ResponseText
from harness.kernels.choice import log_total
from harness.records import FinishReason


@dataclass(frozen=True)
class Output:
    """A token that a step generated or scored."""

    position: int
    token_id: int
    nll: float | None  # None where the logits were not finite
    text: str = ""  # what it made final


@dataclass(frozen=True)
class Limit:
    """The length of stream at which a job ends, and the reason that it then gives."""

    length: int
    reason: FinishReason


class Job(ABC):
    def __init__(self, cache: Cache, stream: Sequence[int]) -> None:
        self.cache = cache
        self.stream = list(stream)
        self.context_tokens = len(stream)
        self.finish_reason: FinishReason | None = None
        self.guarded_tokens = 0
        self.start: Prefill | None = None  # a beginning of the stream that other jobs have too
        self.copied_tokens = 0
        self.may_share = False  # its steps, with jobs whose streams are equal
        self.reached = 0  # places in the response or text that it has had logits for

    def bytes_at(self, position: int) -> int:
        """The size of its keys and values when it had the logits for `position`."""
        return self.cache.bytes_at(position)

    @property
    def peak_bytes(self) -> int:
        return self.cache.peak_bytes

    def due(self) -> "Job":
        """The job to feed next: this one, or a shared start that it waits for."""
        if self.start is not None:
            if not self.start.finish_reason:
                return self.start.due()
            self.cache.copy_from(self.start.cache)
            self.start, self.copied_tokens = None, self.cache.length
        return self

    @abstractmethod
    def next_feeds(self, chunk_size: int) -> list[Feed]: ...

    @abstractmethod
    def absorb(self, logits: Tensor) -> list[Output]:
        """Takes the float32 logits [wanted, vocabulary] of the last feeds."""


class Prefill(Job):
    """Feeds a stream and wants no logits."""

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        return [Feed(self.cache, self.stream, min(self.cache.length + chunk_size, len(self.stream)), wanted=0)]

    def absorb(self, logits: Tensor) -> list[Output]:
        if self.cache.length == len(self.stream):
            self.finish_reason = "length"
        return []


class Generation(Job):
    def __init__(
        self,
        cache: Cache,
        context: Sequence[int],
        sampler: Sampler,
        text: ResponseText,
        end_ids: frozenset[int],
        limit: Limit,
    ) -> None:
        super().__init__(cache, context)
        self._sampler, self._text, self._end_ids, self.limit = sampler, text, end_ids, limit
        cache.open_turn(len(context))
        if len(context) >= limit.length:
            self.finish_reason = limit.reason

    @property
    def response(self) -> str:
        return self._text.text

    @property
    def response_ids(self) -> list[int]:
        return self.stream[self.context_tokens :]

    @property
    def cache_follows_stream(self) -> bool:
        """Whether the next turn can go on from `cache`."""
        return True

    def kept(self) -> tuple[list[int], str]:
        """The response without its end token or stop string: whole tokens, then any text that a cut token held."""
        tokens, characters = self._text.settled()
        return self.response_ids[:tokens], self.response[characters:]

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        stop = min(self.cache.length + chunk_size, len(self.stream)) if self.cache.takes_chunks else len(self.stream)
        return [Feed(self.cache, self.stream, stop, int(stop == len(self.stream)), self.may_share)]

    def absorb(self, logits: Tensor) -> list[Output]:
        if not len(logits):
            return []
        row = logits[0].cpu().contiguous()  # the one wait for a GPU
        values = row.numpy()
        highest = float(values.max())
        finite = math.isfinite(highest) and math.isfinite(values.min())
        self.reached += 1
        self.guarded_tokens += not finite
        token_id = self._sampler.choose(row if finite else guard(row))
        piece = self.accept(token_id)
        if token_id is None:
            return []
        nll = log_total(values, highest) - float(values[token_id]) if finite else None
        return [Output(len(self.stream) - 1, token_id, nll, piece)]

    def accept(self, token_id: int | None) -> str:
        """Takes the next token, or None for the lack of one, and returns the text that became final."""
        if token_id is None:
            self.finish_reason = "error"
            return self._text.finish()
        self.stream.append(token_id)
        ends = token_id in self._end_ids
        piece = "" if ends else self._text.push(token_id)
        if ends or self._text.stopped or len(self.stream) >= self.limit.length:
            piece += self._text.finish()
            self.finish_reason = "stop" if self._text.stopped else "eos" if ends else self.limit.reason
        self.cache.rewindable_from = self.context_tokens + self._text.settled()[0]
        return piece


class Scoring(Job):
    """Gives the loss of each token of `stream` from position `first` on, and ends for `reason`."""

    def __init__(self, cache: Cache, stream: Sequence[int], reason: FinishReason, first: int = 1) -> None:
        super().__init__(cache, stream)
        self._reason, self._first = reason, first

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        stop = min(self.cache.length + chunk_size, len(self.stream) - 1)
        return [Feed(self.cache, self.stream, stop, wanted=max(0, stop - max(self.cache.length, self._first - 1)))]

    def absorb(self, logits: Tensor) -> list[Output]:
        if not len(logits):
            return []
        positions = range(self.cache.length - len(logits) + 1, self.cache.length + 1)
        targets = self.stream[positions.start : positions.stop]
        # A few rows at a time, or a second copy of the logits would outweigh most caches in the memory peak.
        totals = torch.cat([rows.logsumexp(dim=1) for rows in logits.split(8)])
        losses = totals - logits[range(len(targets)), targets]
        finite = losses.isfinite().tolist()
        self.reached += len(positions)
        self.guarded_tokens += finite.count(False)
        if positions.stop == len(self.stream):
            self.finish_reason = self._reason
        return [
            Output(position, token_id, nll if is_finite else None)
            for position, token_id, nll, is_finite in zip(positions, targets, losses.tolist(), finite, strict=True)
        ]
