"""Checks that speed ratios can be believed: beside a busy process, and for a cache that is slowed on purpose."""

import contextlib
import io
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import SMALL, Setting
from harness.cache import UNBOUNDED

# No stream reaches this budget, so the two caches do the same work.
_SWEEP = ("cache=full,window", "cache.budget=4096", "prompts.limit=3", "runner.batch_size=1")
_NEW_TOKENS = 48
_BURST_S = (0.2, 3.0)


class Ratios(NamedTuple):
    """The window's speed over the full cache's."""

    paired: float
    low: float
    high: float
    by_own_clocks: float


def paired_timing(setting: Setting) -> Iterator[Result]:
    for work, slowdown, sweeps in (
        ("Two caches that do the same work", 0.0, 2 * setting.rounds),
        ("A cache slowed by 10%", 0.1, setting.rounds),
    ):
        with Worker("fair_timing") as worker:
            worker.call("slow_down_the_window", slowdown)
            with _busy_in_bursts():
                found = [worker.call("ratios", setting.scratch) for _ in range(sweeps)]
        truth = 1 / (1 + slowdown)
        holding = sum(ratios.low <= truth <= ratios.high for ratios in found)
        apart = sum(not ratios.low <= 1 <= ratios.high for ratios in found)
        work += f", beside a busy process: {holding} intervals hold {truth:.2f}, and {apart} leave out 1"
        paired = [ratios.paired for ratios in found]
        yield Result(work, "the true ratio", "", paired, [truth] * sweeps, "0.95 to 1.05")
        unpaired = [ratios.by_own_clocks for ratios in found]
        yield Result("The same, by each run's own clock", "the true ratio", "", unpaired, [truth] * sweeps)


def timing_cost(setting: Setting) -> Iterator[Result]:
    """Each sweep is in a new process, since the timing's share is of a time that includes the imports."""

    def seconds(is_timed: bool) -> float:
        with Worker("fair_timing") as worker:
            return float(worker.call("sweep_seconds", setting.scratch, is_timed))

    contenders = {"timed": partial(seconds, True), "untimed": partial(seconds, False)}
    timed, untimed = interleaved(contenders, setting.rounds).values()
    yield Result("A sweep of two caches", "the same without paired timing", "s", timed, untimed, "0.83")


def ratios(scratch: Path) -> Ratios:
    results = _sweep(scratch)
    (row,) = results.comparison.to_dict("records")
    full, window = results.summary["decode_tokens_per_s"]
    paired, low, high = (row[f"decode_speed_ratio{end}"] for end in ("", "_low", "_high"))
    return Ratios(paired, low, high, window / full)


def sweep_seconds(scratch: Path, is_timed: bool) -> float:
    started = time.perf_counter()
    if not is_timed:
        from harness.providers.local import teacher_forcing as teacher_forcing_pass

        vars(teacher_forcing_pass)["plan_timings"] = lambda *_: []
    assert _sweep(scratch).comparison["decode_speed_ratio"].notna().item() == is_timed
    return time.perf_counter() - started


def slow_down_the_window(share: float) -> None:
    """Makes each step of a cache that has a budget longer by this share, for the rest of the process."""
    from harness.engine.loop import Engine

    step = Engine.step

    def slowed(engine: Any) -> Any:
        has_budget = any(job.cache.retention.budget < UNBOUNDED for job in engine._running)
        started = time.perf_counter()
        events = step(engine)
        if has_budget:
            _spin((time.perf_counter() - started) * share)
        return events

    Engine.step = slowed  # type: ignore[assignment]


def _sweep(scratch: Path) -> harness.Results:
    lengths = [f"sampling.{end}_new_tokens={_NEW_TOKENS}" for end in ("min", "max")]
    place = [f"model.name={SMALL}", "model.device=cpu", f"out={tempfile.mkdtemp(dir=scratch)}"]
    with contextlib.redirect_stderr(io.StringIO()):
        return harness.run([*_SWEEP, *lengths, *place, "runner.report=false"])


@contextlib.contextmanager
def _busy_in_bursts() -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=_bursts, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()


def _bursts() -> None:
    """Takes a whole core for half of the time."""
    draws = random.Random(0)
    while True:
        _spin(draws.uniform(*_BURST_S))
        time.sleep(draws.uniform(*_BURST_S))


def _spin(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
