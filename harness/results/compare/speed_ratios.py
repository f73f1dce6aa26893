"""Which pairs can be timed in turns, and the speed ratio that their timed steps give."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from harness.cache import GROUP
from harness.results import intervals
from harness.results.compare.alignment import shared_turns
from harness.results.compare.baselines import Pair, differing_keys
from harness.results.intervals import Estimate
from harness.store.saved_run import SavedRun
from harness.store.timings import Timing, read_timing

# A step does the same work under any template, prompts or seed.
_SHAPES_A_STEP = ("model.", "cache.", "sampling.")


def batch_rows(run: SavedRun) -> int:
    """Gives the rows of the run's fullest batch."""
    return math.ceil(run.largest_batch)


def _can_be_timed(pair: Pair) -> bool:
    return not pair.run.task.scores_text and _why_not(pair) is None and bool(shared_turns(pair))


def awaits_timing(pair: Pair) -> bool:
    return read_timing(pair.run, pair.baseline) is None and _can_be_timed(pair)


def why_untimed(pairs: Sequence[Pair]) -> list[str]:
    """Gives each reason for which a pair that decodes cannot have a speed ratio."""
    reasons = (_why_not(pair) for pair in pairs if not pair.run.task.scores_text)
    return list(dict.fromkeys(filter(None, reasons)))


def _why_not(pair: Pair) -> str | None:
    if not (pair.run.abilities.has_logits and pair.baseline.abilities.has_logits):
        return "a model on a server, or a baseline on one"
    if not any(key.startswith(_SHAPES_A_STEP) for key in differing_keys(pair.run, pair.baseline)):
        return "the model, cache and sampling of their baseline"
    if not any(len(turn.response_ids) > 1 for turn in pair.baseline.turns):
        return "a baseline whose answers have no second token"
    return None


def closing_share(rows: int) -> float:
    """Gives the share of a quantised batch's steps in which some row closes a group."""
    return 1 - (1 - 1 / GROUP) ** rows


def speed_ratio(timing: Timing) -> Estimate:
    """Estimates the baseline's time for a decode step over the run's.

    A median would pass over the rare steps that close a group, so they are timed apart and given their share.
    """
    ordinary = []
    closing_factors = []
    for lap in sorted(timing.laps, key=lambda lap: lap.context_tokens):
        seconds = np.array([lap.run_s, lap.baseline_s])
        closes = np.isin(np.arange(len(lap.run_s)), lap.closing_steps)
        if closes.any() and not closes.all():
            excess = np.median(seconds[:, closes], axis=1) / np.median(seconds[:, ~closes], axis=1) - 1
            run_factor, baseline_factor = 1 + closing_share(lap.rows) * excess
            closing_factors.append(baseline_factor / run_factor)
            seconds = seconds[:, ~closes]
        ordinary.append(seconds)
    ratio = intervals.speed_ratio_interval(ordinary)
    return intervals.product_interval(ratio, intervals.median_interval(closing_factors)) if closing_factors else ratio


def timing_caveats(pairs: Sequence[Pair], labels: Mapping[str, str]) -> Iterator[str]:
    waiting = 0
    for pair in pairs:
        timing = read_timing(pair.run, pair.baseline)
        if timing is None:
            if not pair.has_failed and _can_be_timed(pair):
                waiting += 1
        elif timing.laps:
            yield from (f"{labels[pair.run.run_id]}: {caveat}" for caveat in _unlike_the_run(timing, pair.run))
    if waiting:
        yield f"The speed ratio is missing for {waiting} of the compared runs. The command `compare` measures it."


def _unlike_the_run(timing: Timing, run: SavedRun) -> Iterator[str]:
    rows = min(lap.rows for lap in timing.laps)
    if rows < batch_rows(run):
        yield (
            f"its speed ratio is for batches of {rows}, since two batches of {batch_rows(run)} did not fit in memory."
        )
    processor = _processor(timing.hardware, timing.device)
    ran_on = _processor(run.manifest.hardware, run.manifest.device)
    if processor != ran_on:
        yield f"its speed ratio was measured on {processor}, and its own times on {ran_on}."


def _processor(hardware: Mapping[str, object], device: str) -> str:
    return str(hardware.get("gpu") or (hardware.get("cpu") if device == "cpu" else None) or device)
