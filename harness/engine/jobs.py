"""What a row of the batch does with its logits: generate a response, score a text, or only fill a cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.cache.kv_cache import Cache
from harness.devices import upload
from harness.engine.backends.base import Feed
from harness.engine.detokenizer import ResponseText
from harness.engine.sampling import Choice, ChooseTokens, Sampler
from harness.reasoning import ResponseParts
from harness.records import FinishReason


@dataclass(frozen=True)
class Output:
    """A token that a step generated or scored."""

    position: int
    token_id: int
    nll: float | None  # None where the logits were not finite
    text: str = ""  # the text that became final with it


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
        self.prefix: Prefill | None = None  # a beginning of the stream that other jobs have too
        self.copied_tokens = 0  # that it took over from that prefix
        self.positions_with_logits = 0

    def bytes_at(self, position: int) -> int:
        """The size of its keys and values when it had the logits for `position`."""
        return self.cache.bytes_at(position)

    @property
    def peak_bytes(self) -> int:
        return self.cache.peak_bytes

    @property
    def allocated_bytes(self) -> int:
        return self.cache.allocated_bytes

    @property
    def is_reading(self) -> bool:
        """Whether more than one token of its context has yet to be fed."""
        return self.cache.length + 1 < self.context_tokens

    def fork_finished_prefix(self) -> None:
        """Takes over the cache of the shared prefix that it waited for, once that has been fed."""
        if self.prefix is None:
            return
        if not self.cache.can_grow(len(self.prefix.stream), len(self.stream)):
            self.prefix = None
        elif self.prefix.finish_reason:
            self.cache.copy_from(self.prefix.cache)
            self.copied_tokens = self.cache.length
            self.prefix = None
        else:
            self.prefix.fork_finished_prefix()

    def job_to_feed(self) -> "Job":
        """This job, or the shared prefix that it still waits for."""
        return self if self.prefix is None else self.prefix.job_to_feed()

    @abstractmethod
    def next_feeds(self, chunk_size: int) -> list[Feed]: ...

    def was_fed(self) -> None:  # noqa: B027
        """Is called after each forward pass that fed it."""

    @classmethod
    def take_logits(cls, jobs: Sequence[Any], logits: Sequence[Tensor], choose: ChooseTokens) -> list[list[Output]]:
        """Serves all the jobs of this class, from the logits [num_logits, vocabulary] of each of their feeds."""
        raise NotImplementedError(f"{cls.__name__} wants no logits")


class Prefill(Job):
    """Feeds a stream and wants no logits."""

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        return [Feed(self.cache, self.stream, min(self.cache.length + chunk_size, len(self.stream)), num_logits=0)]

    def was_fed(self) -> None:
        if self.cache.length == len(self.stream):
            self.finish_reason = "length"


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
        self._sampler = sampler
        self._text = text
        self._end_ids = end_ids
        self.limit = limit
        cache.open_turn(len(context))
        if len(context) >= limit.length:
            self.finish_reason = limit.reason

    @property
    def response(self) -> str:
        return self._text.text

    @property
    def parts(self) -> ResponseParts | None:
        """Its reasoning and its answer, once it has ended, or None where the whole response is the answer."""
        return self._text.parts()

    @property
    def response_ids(self) -> list[int]:
        return self.stream[self.context_tokens :]

    @property
    def cache_follows_stream(self) -> bool:
        """Whether the next turn can go on from `cache`."""
        return True

    def kept(self) -> tuple[list[int], str]:
        """The response without its end token or stop string: whole tokens, then the text of a cut one."""
        return self.response_ids[: self._text.settled_tokens], self.response[self._text.settled_characters :]

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        stop = min(self.cache.length + chunk_size, len(self.stream)) if self.cache.takes_chunks else len(self.stream)
        return [Feed(self.cache, self.stream, stop, num_logits=1 if stop == len(self.stream) else 0)]

    @classmethod
    def take_logits(cls, jobs: Sequence[Any], logits: Sequence[Tensor], choose: ChooseTokens) -> list[list[Output]]:
        rows = torch.cat(list(logits)).float()
        samplers = [job._sampler for job in jobs]
        choices = choose(samplers, rows)
        return [job._take(samplers[row].review(choices[row], rows, row)) for row, job in enumerate(jobs)]

    def _take(self, choice: Choice) -> list[Output]:
        self.positions_with_logits += 1
        self.guarded_tokens += not choice.is_finite
        piece = self.accept(choice.token_id)
        if choice.token_id is None:
            return []
        self._sampler.count(choice.token_id)
        return [Output(len(self.stream) - 1, choice.token_id, choice.nll, piece)]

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
            if self._text.stopped:
                self.finish_reason = "stop"
            else:
                self.finish_reason = "eos" if ends else self.limit.reason
        self.cache.rewindable_from = self.context_tokens + self._text.settled_tokens
        return piece


class ForcedGeneration(Generation):
    """Does all the work of generating, and then takes the next token of `stream` in place of the one that it chose."""

    def __init__(
        self, cache: Cache, stream: Sequence[int], context_tokens: int, sampler: Sampler, text: ResponseText
    ) -> None:
        super().__init__(cache, stream[:context_tokens], sampler, text, frozenset(), Limit(len(stream), "length"))
        self._given = stream

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        # It is there to time steps, so none of them may cross LongRoPE's switch and feed the stream again.
        return [replace(feed, prompt_end=len(self._given)) for feed in super().next_feeds(chunk_size)]

    def _take(self, choice: Choice) -> list[Output]:
        return super()._take(Choice(self._given[len(self.stream)], None, choice.is_finite))


class Scoring(Job):
    """Computes the loss of each token of `stream` from position `first` on, and ends for `reason`."""

    def __init__(self, cache: Cache, stream: Sequence[int], reason: FinishReason, first: int = 1) -> None:
        super().__init__(cache, stream)
        self._reason = reason
        self._first = first

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        stop = min(self.cache.length + chunk_size, len(self.stream) - 1)
        first_predicting = max(self.cache.length, self._first - 1)  # a token's logits predict the next one
        return [Feed(self.cache, self.stream, stop, num_logits=max(0, stop - first_predicting))]

    @classmethod
    def take_logits(cls, jobs: Sequence[Any], logits: Sequence[Tensor], choose: ChooseTokens) -> list[list[Output]]:
        on_device = [job._losses(rows) for job, rows in zip(jobs, logits, strict=True)]
        losses = torch.cat(on_device).cpu().split([len(rows) for rows in logits])
        return [job._take(job_losses.tolist()) for job, job_losses in zip(jobs, losses, strict=True)]

    def _predicted(self, count: int) -> range:
        """The positions that its last `count` logits predict."""
        return range(self.cache.length + 1 - count, self.cache.length + 1)

    def _losses(self, logits: Tensor) -> Tensor:
        targets = np.array([[self.stream[position]] for position in self._predicted(len(logits))])
        # A few rows at a time, or a second copy of the logits would outweigh most caches in the memory peak.
        totals = torch.cat([rows.float().logsumexp(dim=1) for rows in logits.split(8)])
        return totals - logits.gather(1, upload(targets, logits.device))[:, 0]

    def _take(self, losses: Sequence[float]) -> list[Output]:
        positions = self._predicted(len(losses))
        outputs = [
            Output(position, self.stream[position], nll if math.isfinite(nll) else None)
            for position, nll in zip(positions, losses, strict=True)
        ]
        self.positions_with_logits += len(positions)
        self.guarded_tokens += sum(output.nll is None for output in outputs)
        if positions.stop == len(self.stream):
            self.finish_reason = self._reason
        return outputs
