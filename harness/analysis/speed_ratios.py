"""Which pairs can be timed in turns, and the speed ratio that their timed steps give."""

import math
from collections.abc import Iterator, Mapping, Sequence

from harness.analysis import intervals
from harness.analysis.alignment import shared_turns
from harness.analysis.baselines import Pair, differing_keys
from harness.analysis.intervals import Estimate
from harness.store.comparisons import Lap, Timing, read_timing
from harness.store.saved_run import SavedRun

# A step does the same work under any template, prompts or seed.
_SHAPES_A_STEP = ("model.", "cache.", "sampling.")
_FEWEST_QUIET_LAPS = 3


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
    if not (pair.run.capabilities.has_logits and pair.baseline.capabilities.has_logits):
        return "a model on a server, or a baseline on one"
    if not any(key.startswith(_SHAPES_A_STEP) for key in differing_keys(pair.run, pair.baseline)):
        return "the model, cache and sampling of their baseline"
    if not any(len(turn.response_ids) > 1 for turn in pair.baseline.turns):
        return "a baseline whose answers have no second token"
    return None


def speed_ratio(laps: Sequence[Lap]) -> Estimate:
    """Estimates the baseline's time for decoding over the run's. Every step counts, however rare its work."""
    counted = sorted(counted_laps(laps), key=lambda lap: lap.context_tokens)
    return intervals.speed_ratio_interval([sum(lap.run_s) for lap in counted], [sum(lap.baseline_s) for lap in counted])


def counted_laps(laps: Sequence[Lap]) -> Sequence[Lap]:
    """Leaves out the laps that other programs disturbed, unless too few would be left."""
    quiet = [lap for lap in laps if not lap.is_disturbed]
    return quiet if len(quiet) >= _FEWEST_QUIET_LAPS else laps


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
