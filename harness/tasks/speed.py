"""`task=speed`: time and memory at given context lengths. A trial is one batch that prefills and then decodes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from harness.records import Message, Prompt, TurnRecord
from harness.schema import Key, Lengths, Positive
from harness.tasks.base import Task

# Keys of a trial's `meta`.
LENGTH = "length"
REPEAT = "repeat"
MISFIT = "misfit"  # only where the trial did not fit
INTERVAL = "interval"  # only for a cache that compresses periodically
ROWS = "rows"  # these two only under runner.batch_size=max
CACHE_MEMORY = "cache_memory_bytes"
# What a trial may not fit in, besides CACHE_MEMORY.
CONTEXT = "context"
MEMORY = "memory"
# The `status` of a row of its table.
MEASURED = "measured"
_STATUS_OF_MISFIT = {CONTEXT: "past the context", MEMORY: "out of memory", CACHE_MEMORY: "no row fits"}


class Speed(Task):
    kind: str = "speed"
    lengths: Lengths = (256, 512, 1024, 2048, 4096)
    # Six are the fewest whose range is a 95% interval for their median.
    repeats: Annotated[Positive, Field(le=1000), Key(hint="sampling.samples repeats an answer")] = 6

    driver = "harness.providers.local.speed.SpeedDriver"
    unused_keys = ("template", "prompts", "runner.stream")
    why_unused = "task=speed feeds random tokens, and shows no text"
    writes_prompts = True
    measures_speed = True
    why_not_compared = "Runs of task=speed have no answers to compare. `report` sets their times side by side."
    table = "speed"

    def prompts(self, seed: int) -> tuple[Prompt, ...]:
        """Lists the trials in the order in which they run. The driver draws their tokens."""
        return tuple(
            Prompt(f"{length}-{repeat}", (Message(f"{length} random tokens"),), meta={LENGTH: length, REPEAT: repeat})
            for repeat in range(self.repeats)
            for length in self.lengths
        )

    def evaluated_turns(self, turns: Sequence[TurnRecord]) -> Sequence[TurnRecord]:
        return ()  # its tokens are random, and its table says which trials did not fit

    def response(self, turn: TurnRecord) -> None:
        return None

    def table_rows(self, turns: Sequence[TurnRecord], batch_size: int | None) -> Iterator[dict[str, Any]]:
        by_length = defaultdict(list)
        for turn in turns:
            by_length[turn.meta[LENGTH]].append(turn)
        for length, trials in sorted(by_length.items()):
            measured = [trial for trial in trials if trial.is_answered]
            meta = trials[0].meta
            rows = meta.get(ROWS) if CACHE_MEMORY in meta else batch_size
            row = {
                "context_tokens": length,
                "batch_size": rows,
                "cache_memory_bytes": meta.get(CACHE_MEMORY),
                "repeats": len(measured),
            }
            if measured:
                yield {**row, "status": MEASURED, **_figures(measured, rows or 1)}
            else:
                yield {**row, "status": _STATUS_OF_MISFIT[meta.get(MISFIT, CONTEXT)]}

    @model_validator(mode="after")
    def _lengths_differ(self) -> Self:
        if len(set(self.lengths)) < len(self.lengths):
            raise ValueError("task.lengths names a length twice; task.repeats repeats them")
        return self


def _figures(trials: Sequence[TurnRecord], rows: int) -> dict[str, Any]:
    ttft_s = [trial.measures.ttft_s or math.nan for trial in trials]
    token_s = list(map(_token_s, trials))
    tokens = len(trials[0].tokens)
    total_s = [first + (tokens - 1) * step for first, step in zip(ttft_s, token_s, strict=True)]
    return {
        "ttft_s": ttft_s,
        "token_s": token_s,
        "throughput_tokens_per_s": [rows * tokens / seconds for seconds in total_s],
        "cache_bytes": max(trial.measures.cache_bytes or 0 for trial in trials),
        "peak_memory_bytes": statistics.median_high(trial.measures.peak_memory_bytes or 0 for trial in trials) or None,
    }


def _token_s(trial: TurnRecord) -> float:
    """The mean seconds of a trial's decode steps.

    A journal may mark steps that ran without their CUDA graph, which a long run seldom does. Those are left out.
    """
    if INTERVAL in trial.meta:
        return _periodic_token_s(trial.tokens.step_s[1:], trial.meta[INTERVAL])
    steps = list(enumerate(trial.tokens.step_s))[1:]
    replayed = [seconds for index, seconds in steps if index not in trial.measures.capturing_tokens]
    return statistics.fmean(replayed or trial.tokens.step_s[1:])


def _periodic_token_s(steps: Sequence[float], interval: int) -> float:
    """The mean of steps in which the cache compresses once for each interval.

    The first step is followed by whole intervals, each of which ends in a compression. The steps that are left over
    have yet to meet theirs, so they count at the mean of the last `interval` steps, which hold one.
    """
    left_over = (len(steps) - 1) % interval
    seconds = sum(steps[: len(steps) - left_over]) + left_over * statistics.fmean(steps[-interval:])
    return seconds / len(steps)
