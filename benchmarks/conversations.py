"""Conversations that the engine answers together, timed from outside."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from transformers import PreTrainedTokenizerBase

from harness.cache.kv_cache import Cache
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import Generation, Limit
from harness.engine.loop import Engine
from harness.engine.sampling import Sampler
from harness.records import PromptSpan
from harness.settings import SamplingSettings

_NEXT_PROMPT_TOKENS = 4


@dataclass(frozen=True)
class Times:
    first_token_s: float
    steps_s: Sequence[float]  # after the first token

    @property
    def step_s(self) -> float:
        return statistics.fmean(self.steps_s)


class Conversations:
    def __init__(
        self,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        caches: Sequence[Cache],
        prompts: Sequence[Sequence[int]],
    ) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._caches = caches
        self._streams = [list(prompt) for prompt in prompts]

    @property
    def allocated_bytes(self) -> int:
        return sum(cache.allocated_bytes for cache in self._caches)

    def turn(self, tokens: int) -> Times:
        """Every row answers greedily with so many tokens. The next turn goes on from there."""
        jobs = []
        for cache, stream in zip(self._caches, self._streams, strict=True):
            cache.prompts = [*cache.prompts, PromptSpan(cache.length, len(stream))]
            sampler = Sampler(SamplingSettings(), (), (), random_stream(0, "", 0, 0))
            limit = Limit(len(stream) + tokens, "length")
            jobs.append(Generation(cache, stream, sampler, ResponseText(self._tokenizer, ()), frozenset(), limit))
            self._engine.submit(jobs[-1])
        started = self._engine.clock()
        while not all(job.response_ids for job in jobs):
            self._engine.step()
        ends = [self._engine.clock()]
        while not any(job.finish_reason for job in jobs):
            self._engine.step()
            ends.append(self._engine.clock())
        times = Times(ends[0] - started, [end - start for start, end in pairwise(ends)])
        for job in jobs:
            self._engine.withdraw(job)
        self._streams = [job.stream + job.stream[:_NEXT_PROMPT_TOKENS] for job in jobs]
        return times
