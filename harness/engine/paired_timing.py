"""Times two caches in turns, a decode step at a time, so that a change in the machine's load falls on both."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from harness.cache.kv_cache import Cache, Compression
from harness.contention import waited_seconds
from harness.engine.beams import BeamSearch
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import ForcedGeneration, Job, Limit
from harness.engine.loop import Engine
from harness.engine.sampling import Sampler
from harness.records import DrawKind
from harness.settings import SamplingSettings


@dataclass(frozen=True)
class Arm:
    """How one of the two runs takes a step."""

    engine: Engine
    tokenizer: PreTrainedTokenizerBase
    sampling: SamplingSettings
    draws: DrawKind


@dataclass(frozen=True)
class Snapshot:
    """A conversation in the middle of an answer."""

    stream: Sequence[int]  # to the answer's end
    caches: Sequence[Cache]  # one for each arm, all of the same length
    position: int  # where a lap starts; the caches are first fed up to it

    @property
    def is_quantised(self) -> bool:
        return any(cache.retention.bits for cache in self.caches)

    def tokens(self, count: int) -> list[int]:
        """The stream's first tokens. Where a lap passes the answer's end, the stream repeats."""
        return list(itertools.islice(itertools.cycle(self.stream), count))


class TimedStep(NamedTuple):
    """One step of each arm."""

    seconds: tuple[float, ...]  # by arm, without any compression
    waited_s: float  # for a core, while other programs ran


def time_lap(arms: Sequence[Arm], rows: Sequence[Snapshot], steps: int, first_arm: int) -> list[TimedStep]:
    """Times so many steps of a batch that starts from copies of these snapshots.

    Periodic compressions are left out, since a lap is too short to meet them as often as an answer does.
    """
    timed = []
    order = list(range(len(arms)))
    if first_arm:
        order.reverse()
    try:
        compressions = {number: _start_batch(arms[number], number, rows, steps) for number in order}
        for number in order:  # untimed, since it settles the copies and ends a search's first beam
            arms[number].engine.step()
            _take_seconds(compressions[number])
        waited_s = waited_seconds()
        for _ in range(steps):
            order.reverse()
            seconds = [0.0] * len(arms)
            for number in order:
                engine = arms[number].engine
                started = engine.clock()
                engine.step()
                seconds[number] = engine.clock() - started - _take_seconds(compressions[number])
            before = waited_s
            waited_s = waited_seconds()
            timed.append(TimedStep(tuple(seconds), waited_s - before))
    finally:
        for arm in arms:
            arm.engine.clear()
    return timed


@torch.inference_mode()
def _start_batch(arm: Arm, number: int, rows: Sequence[Snapshot], steps: int) -> list[list[Compression]]:
    """Returns the list to which each row adds its compressions."""
    caches = [row.caches[number].fork() for row in rows]
    for row, cache in zip(rows, caches, strict=True):
        cache.compressions = []  # or it would add to those of the conversation that it was copied from
        arm.engine.catch_up(cache, row.tokens(row.position))
    # Rows that shared pages would read less memory than real ones, and would pay to copy each page that they write.
    type(caches[0]).unshare(caches, coming_tokens=steps + 1)
    for index, (row, cache) in enumerate(zip(rows, caches, strict=True)):
        context = row.tokens(row.position + 1)
        stream = row.tokens(len(context) + steps + 2)  # one more than is fed, so that no job ends
        sampler = Sampler(arm.sampling, (), context, random_stream(0, "", 0, index, arm.draws))
        text = ResponseText(arm.tokenizer, ())
        job: Job
        if arm.sampling.num_beams > 1:  # a search cannot be given its tokens
            job = BeamSearch(cache, context, sampler, text, frozenset(), Limit(len(stream), "length"))
        else:
            job = ForcedGeneration(cache, stream, len(context), sampler, text)
        arm.engine.submit(job)
    return [cache.compressions for cache in caches]


def _take_seconds(compressions: Sequence[list[Compression]]) -> float:
    seconds = sum(compression.seconds() for of_row in compressions for compression in of_row)
    for of_row in compressions:
        of_row.clear()
    return seconds
