"""Has the model repeat its stream, for methods such as KVzip that score by the attention it then pays."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.cache.constants import UNSCORED_SINKS
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.view import GroupView
from harness.cache.retention import Reads, Retention
from harness.cache.schedule import Point
from harness.errors import InputError
from harness.records import PromptSpan

REPLAY_CHUNK = 2048  # tokens that one replay repeats
_QUOTED = 8  # tokens before a later chunk, which tell the model where to begin
_LATER_CHUNK = " Begin just after these words:"
_FED_AT_ONCE = 256


@dataclass(frozen=True)
class Replayer:
    """A `Replay`: the model repeats its stream on a fork of the cache, and the attention that it pays is noted."""

    cache: PagedCache
    stream: tuple[int, ...]  # all that the cache has been fed
    span: PromptSpan
    feed: Callable[[PagedCache, Sequence[int], int], None]  # feeds a cache with a stream, up to a length
    encode: Callable[[str], list[int]]

    def __call__(self, instruction: str) -> Sequence[Tensor]:
        """The forks of one prefill replay it once for them all."""
        known = self.cache.replays
        if (instruction, self.stream) not in known:
            known[instruction, self.stream] = self._replay(instruction)
        return known[instruction, self.stream]

    def _replay(self, instruction: str) -> list[Tensor]:
        stream = self.stream
        # One more place takes the attention that goes to the replay's own tokens.
        maxima = {
            number: torch.zeros(group.held.shape[1], len(stream) + 1, dtype=torch.float32, device=group.pool.device)
            for group in self.cache.groups
            for number in group.pool.layers.numbers
        }
        tail = self.span.tail_ids or self.encode("\n")
        for start in range(self.span.head_tokens, len(stream), REPLAY_CHUNK):
            chunk = range(start, min(start + REPLAY_CHUNK, len(stream)))
            if start == self.span.head_tokens:
                asked = self.encode(instruction)
            else:
                asked = [*self.encode(instruction + _LATER_CHUNK), *stream[start - _QUOTED : start]]
            self._repeat(chunk, [*stream, *asked, *tail, *stream[chunk.start : chunk.stop]], maxima)
        return [maxima[number][:, :-1] for number in sorted(maxima)]

    def _repeat(self, chunk: range, stream: Sequence[int], maxima: dict[int, Tensor]) -> None:
        original = self.cache.length
        if not self.cache.can_grow(original, len(stream)):
            raise InputError(
                f"The cache method repeats a context of {original} tokens, which takes it past the length at which "
                "the model changes its rotary frequencies. Use another method."
            )
        retention = Retention(bits=self.cache.retention.bits, read_for_others=Reads(queries=_FED_AT_ONCE))
        fork = PagedCache([group.pool for group in self.cache.groups], retention)
        fork.copy_from(self.cache)
        while fork.length < len(stream):
            fork.log = None
            self.feed(fork, stream, min(fork.length + _FED_AT_ONCE, len(stream)))
            # The softmax is over these alone, so the scores do not grow with the context.
            rivals = (range(UNSCORED_SINKS), chunk, range(original, fork.length))
            views = [GroupView(fork, group, only=rivals) for group in fork.groups]
            for held in itertools.chain.from_iterable(view.prompts(0, Point.at_end_of(fork.length)) for view in views):
                positions = held.positions
                is_repeated = (positions >= chunk.start) & (positions < chunk.stop)
                places = torch.where(is_repeated, positions, original)
                maxima[held.layer].scatter_reduce_(1, places, held.attention().amax(dim=(1, 2)), "amax")
