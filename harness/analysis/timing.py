"""Whose times compare: a run's own, and the speed ratio of a pair whose steps were timed in turns."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from harness.analysis import intervals
from harness.analysis.baselines import Pair, differing_keys, shared_turns
from harness.analysis.intervals import Estimate
from harness.store.comparisons import Lap, Timing, read_timing
from harness.store.saved_run import SavedRun

# A step does the same work under any template, prompts or seed.
_SHAPES_A_STEP = ("model.", "cache.", "sampling.")
_FEWEST_QUIET_LAPS = 3
_NOTABLE_SHARE = 0.05
# Any process loses a few of the scheduler's time slices.
_NOTABLE_S = 0.1


def disturbed_share(run: SavedRun) -> float | None:
    """The share of the run's time that it spent waiting for a core."""
    watched_s = sum(attempt.watched_s or 0 for attempt in run.manifest.attempts)
    return _disturbed_s(run) / watched_s if watched_s else None


def disturbance_of(run: SavedRun) -> str | None:
    """Says what disturbed the run, if anything did enough to matter."""
    share = disturbed_share(run) or 0
    if share >= _NOTABLE_SHARE and _disturbed_s(run) >= _NOTABLE_S:
        return f"it waited for a core during {share:.0%} of its time"
    foreign_bytes = max((attempt.foreign_gpu_bytes for attempt in run.manifest.attempts), default=0)
    if foreign_bytes:
        return f"other processes held about {foreign_bytes / 1e9:.0f} GB of its GPU"
    return None


def has_own_times(run: SavedRun) -> bool:
    """Otherwise the times and peaks of its summary are a shared batch's, or mix several context lengths."""
    return not (run.shared_batches or run.task.measures_speed)


def why_no_own_times(runs: Sequence[SavedRun]) -> str | None:
    if any(run.task.measures_speed for run in runs):
        return "The times of task=speed depend on the context length. `report A B` sets them side by side."
    if any(run.shared_batches for run in runs):
        return "Times and peak memory are left out, since a run shared its batches with others."
    return None


def unlike_batch_limit(runs: Sequence[SavedRun]) -> int | None:
    """The lowest limit that `auto` gave a run with times of its own, if any such run had a larger batch."""
    timed = [
        run
        for run in runs
        if run.turns and run.capabilities.has_cache and has_own_times(run) and run.spec.runner.batch_size == "auto"
    ]
    lowest = min(filter(None, map(_batch_limit, timed)), default=None)
    return lowest if lowest and len(timed) > 1 and any(run.largest_batch > lowest for run in timed) else None


def _batch_limit(run: SavedRun) -> int | None:
    """A batch holds no more than one worker's share."""
    limit = run.manifest.batch_limit
    workers = len({attempt.worker for attempt in run.manifest.attempts})
    return min(limit, math.ceil(_conversations(run) / workers)) if limit and workers > 1 else limit


def _conversations(run: SavedRun) -> int:
    return len({turn.conversation for turn in run.turns})


def unlike_batches_caveat(runs: Sequence[SavedRun]) -> str | None:
    lowest = unlike_batch_limit(runs)
    if lowest is None:
        return None
    return (
        f"Memory, or a worker's share, held some batches to {lowest}, and others were larger, so these runs' own times "
        f"and peak memory do not compare. To measure them alike, use runner.batch_size={lowest}."
    )


def speed_runs(runs: Sequence[SavedRun]) -> list[SavedRun]:
    """The runs whose only results are times and sizes, for each context length."""
    return [run for run in runs if run.task.measures_speed]


def took_turns(runs: Sequence[SavedRun]) -> bool:
    """Whether all the runs of `task=speed` were interleaved with one another."""
    groups = [{attempt.interleaving for attempt in run.manifest.attempts} for run in speed_runs(runs) if run.turns]
    return len(groups) < 2 or bool(set.intersection(*groups))


def timed_rows(pair: Pair) -> int:
    """The rows of the fullest batch that both runs had, or would have had without other runs beside them."""
    return min(_conversations(pair.run), math.ceil(pair.run.largest_batch), math.ceil(pair.baseline.largest_batch))


def awaits_timing(pair: Pair) -> bool:
    return read_timing(pair.run, pair.baseline) is None and _can_be_timed(pair)


def why_untimed(pairs: Sequence[Pair]) -> list[str]:
    """Each reason for which a pair that decodes cannot have a speed ratio."""
    reasons = (_why_not(pair) for pair in pairs if _decodes(pair))
    return list(dict.fromkeys(filter(None, reasons)))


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
    rows_by_baseline: dict[str, set[int]] = defaultdict(set)
    for pair in pairs:
        timing = read_timing(pair.run, pair.baseline)
        if timing is None:
            if not pair.has_failed and _can_be_timed(pair):
                waiting += 1
        elif timing.laps:
            rows_by_baseline[pair.baseline.run_id].add(min(lap.rows for lap in timing.laps))
            yield from (f"{labels[pair.run.run_id]}: {caveat}" for caveat in _unlike_the_run(timing, pair))
    if waiting:
        yield f"The speed ratio is missing for {waiting} of the compared runs. The command `compare` measures it."
    rows = sorted(max(rows_by_baseline.values(), key=len, default=()))
    if len(rows) > 1:
        yield (
            f"The speed ratios are for batches of {rows[0]} to {rows[-1]} (see timed_batch_size). Each holds against "
            "the baseline, but they do not compare with one another."
        )


def _disturbed_s(run: SavedRun) -> float:
    return sum(attempt.disturbed_s or 0 for attempt in run.manifest.attempts)


def _decodes(pair: Pair) -> bool:
    return pair.run.task.has_column("response_tokens")


def _can_be_timed(pair: Pair) -> bool:
    return _decodes(pair) and _why_not(pair) is None and bool(shared_turns(pair))


def _why_not(pair: Pair) -> str | None:
    if not pair.has_logits:
        return "a model on a server, or a baseline on one"
    if not any(key.startswith(_SHAPES_A_STEP) for key in differing_keys(pair.run, pair.baseline)):
        return "the model, cache and sampling of their baseline"
    if not any(len(turn.response_ids) > 1 for turn in pair.baseline.turns):
        return "a baseline whose answers have no second token"
    return None


def _unlike_the_run(timing: Timing, pair: Pair) -> Iterator[str]:
    run = pair.run
    rows = min(lap.rows for lap in timing.laps)
    if rows < timed_rows(pair):
        yield (
            f"its speed ratio is for batches of {rows}, since two batches of {timed_rows(pair)} did not fit in memory."
        )
    processor = _processor(timing.hardware, timing.device)
    ran_on = _processor(run.manifest.hardware, run.manifest.device)
    if processor != ran_on:
        yield f"its speed ratio was measured on {processor}, and its own times on {ran_on}."


def _processor(hardware: Mapping[str, object], device: str) -> str:
    return str(hardware.get("gpu") or (hardware.get("cpu") if device == "cpu" else None) or device)
