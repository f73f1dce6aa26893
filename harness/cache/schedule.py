"""The lengths of a stream at which a schedule lets a cache compress, and what is logged ahead of each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from harness.cache.constants import HIDDEN_STATES, QUERIES, UNBOUNDED
from harness.cache.retention import Reads, Retention
from harness.records import PromptSpan


@dataclass(frozen=True)
class Point:
    """A length at which a cache may be compressed. That happens once the next token comes."""

    length: int
    since: int  # the turn's previous point, or else its start
    prompt: PromptSpan  # of that turn

    @classmethod
    def at_end_of(cls, tokens: int) -> Self:
        """As if a stream of so many tokens were one prompt."""
        return cls(tokens, 0, PromptSpan(0, tokens))

    @property
    def is_in_answer(self) -> bool:
        return self.length > self.prompt.stop

    def first_of(self, tokens: int) -> int:
        """The first position of the last so many tokens, as `Reads` counts them."""
        return self.since if tokens >= UNBOUNDED else max(self.prompt.start, self.length - tokens)

    def logged_from(self, reads: Reads) -> dict[str, int]:
        """The first position that a method needs here, for each kind of tensor that is logged."""
        counts = {QUERIES: reads.queries, HIDDEN_STATES: reads.hidden_states}
        firsts = {kind: self.first_of(count) for kind, count in counts.items() if count}
        # A prompt's moments are summed as it is read. An interval is short, and that would slow each of its steps.
        if reads.query_moments and self.is_in_answer:
            firsts[QUERIES] = min(firsts.get(QUERIES, self.since), self.since)
        return firsts


def coming_points(prompts: Sequence[PromptSpan], retention: Retention, after: int, stop: int) -> Iterator[Point]:
    """Yields the points above `after` in order. Of an answer's, only those that matter to the tokens before `stop`."""
    schedule = retention.schedule
    interval = retention.interval
    unread = sum(1 for _ in itertools.takewhile(lambda span: span.compressed_at(schedule) > after, reversed(prompts)))
    for number in range(max(0, len(prompts) - unread - 1), len(prompts)):
        prompt = prompts[number]
        if prompt.compressed_at(schedule) > after:
            yield Point(prompt.compressed_at(schedule), prompt.start, prompt)
        if interval:
            answer_end = prompts[number + 1].start if number + 1 < len(prompts) else UNBOUNDED
            passed = max(0, after - prompt.stop) // interval
            last = min(answer_end, stop + _logged_ahead(retention))
            for length in range(prompt.stop + (passed + 1) * interval, last + 1, interval):
                yield Point(length, length - interval, prompt)


def _logged_ahead(retention: Retention) -> int:
    """The most tokens before a point in an answer that are logged for it."""
    reads = retention.reads
    counts = (reads.queries, reads.hidden_states, UNBOUNDED * reads.query_moments)
    return max(retention.interval if count >= UNBOUNDED else count for count in counts)
