"""Plans teacher forcing within the free memory: which runs are fed together, in how many rows, and timed in how many.

A pool keeps the size of its fullest moment, so the estimate adds up each cache's peak, whenever that comes.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

from harness.cache import GROUP
from harness.cache.retention import prefill_kind
from harness.engine.rounding import HEAD_BLOCK
from harness.engine.teacher_forcing import CHUNK, PROMPT_CHUNK, TOKENS_IN_FLOAT64, takes_prefill
from harness.providers.local.cache_sizes import FLOAT_BYTES, Extent, Load, Sizes
from harness.providers.local.paired_timing import TimingRoom
from harness.providers.local.timing_plan import PLACES

# Beyond these a step gains little.
_MOST_ROWS = {"cuda": 16, "mps": 4, "cpu": 4}
# Of the free memory. The rest covers what the estimate misses, and other programs.
_USABLE = {"cuda": 0.9, "mps": 0.7, "cpu": 0.7}
# Shares of the usable memory: for a lap, of what its pair leaves, and for the snapshots that one pair holds until then.
_FOR_LAPS = 0.75
_FOR_SNAPSHOTS = 0.02
# Copies that live at once: of a chunk's logits, and of the logits that are being compared.
_LOGIT_COPIES = 4
_FLOAT64_COPIES = 6

Run = TypeVar("Run", bound=Hashable)


@dataclass(frozen=True)
class Group(Generic[Run]):
    """Runs that are fed together with their baseline, each with its room for timing if it has any."""

    runs: Mapping[Run, TimingRoom | None]
    rows: int
    is_apart: bool = False  # the baseline's cache is gone before the run's is made

    def smaller(self) -> list["Group[Run]"]:
        """The same work in less memory, or nothing if there is no way to need less."""
        if self.rows > 1:
            return [replace(self, rows=self.rows // 2)]
        runs = list(self.runs.items())
        half = len(runs) // 2
        if half:
            return [Group(dict(runs[:half]), rows=1), Group(dict(runs[half:]), rows=1)]
        return [] if self.is_apart else [Group(dict.fromkeys(self.runs), rows=1, is_apart=True)]


def plan_groups(
    baseline: Load, runs: Mapping[Run, Load], conversations: Sequence[Sequence[Extent]], free: int, device_type: str
) -> list[Group[Run]]:
    """Takes as many runs together as fit, since each group feeds the baseline again, and then as many rows.

    A pair's laps get their rows first, so that its speed ratio does not depend on the runs beside it.
    """
    usable = _USABLE[device_type] * free
    turns = [turn for conversation in conversations for turn in conversation]
    base = _Sizes(baseline, turns)
    sizes = {run: _Sizes(load, turns) for run, load in runs.items()}
    rooms = {run: _timing_room(base, size, usable) for run, size in sizes.items()}

    def needed(together: Sequence[Run], rows: int) -> float:
        return _bytes_needed(base, {sizes[run]: rooms[run] for run in together}, rows)

    by_pool = defaultdict(list)  # caches of one pool share most
    for run, load in runs.items():
        by_pool[load.pool].append(run)
    parts: list[list[Run]] = []
    for run in (run for alike in by_pool.values() for run in alike):
        if parts and needed([*parts[-1], run], 1) <= usable:
            parts[-1].append(run)
        else:
            parts.append([run])

    groups = []
    for part in parts:
        rows = max((rows for rows in range(1, _MOST_ROWS[device_type] + 1) if needed(part, rows) <= usable), default=1)
        group = Group({run: rooms[run] for run in part}, rows)
        # A GPU says when it is full, so there a pair is tried all the same. On a CPU the process would be killed.
        if device_type == "cpu" and needed(part, 1) > free:
            (run,) = part
            group = Group({run: None}, rows=1, is_apart=_bytes_needed(base, {sizes[run]: None}, 1) > free)
        groups.append(group)
    return groups


class _Sizes(Sizes):
    """The most bytes that one cache takes while it is teacher-forced and timed."""

    def peak(self, shares_opening: bool) -> float:
        has_forks = any(0 < turn.next_kept < turn.length - 1 for turn in self.turns)  # for a stop string
        tokens = self.own_tokens if shares_opening else self.peak_tokens
        return self.load.cache_bytes(tokens) + has_forks * self.fork + self.log_bytes

    @cached_property
    def fork(self) -> float:
        """What a fork comes to own within a chunk. A cache that evicts may write to every page."""
        only_grows = self.load.shape.is_paged and replace(self.load.retention, bits=None).is_plain
        return self.load.cache_bytes(min(CHUNK, self.seen_tokens) if only_grows else self.answering_tokens)

    @cached_property
    def lap_row(self) -> float:
        """A copy of it, which may start a group later than its snapshot and then takes a group's steps."""
        return self.load.cache_bytes(self.answering_tokens + 2 * GROUP) + self.load.layer_bytes(self.seen_tokens)

    @cached_property
    def working_row(self) -> float:
        """What one row needs during a forward pass, besides its cache."""
        predicted = min(CHUNK, max((turn.length - turn.first for turn in self.turns), default=0))
        chunk = min(PROMPT_CHUNK, self.longest_stream)
        return self.load.working_bytes(chunk, self.seen_tokens, _LOGIT_COPIES * predicted)


def _timing_room(baseline: _Sizes, run: _Sizes, usable: float) -> TimingRoom | None:
    if not run.load.timed_rows:
        return None
    row = baseline.lap_row + run.lap_row
    fitting = int(_FOR_LAPS * (usable - _bytes_needed(baseline, {run: None}, 1)) / row)
    return TimingRoom(max(1, min(run.load.timed_rows, fitting)), int(min(_FOR_SNAPSHOTS * usable, PLACES * row)))


def _bytes_needed(baseline: _Sizes, runs: Mapping[_Sizes, TimingRoom | None], rows: int) -> float:
    sides = [baseline, *runs]
    shape = baseline.load.shape
    compared = _FLOAT64_COPIES * TOKENS_IN_FLOAT64 * shape.vocabulary * 8
    head = min(HEAD_BLOCK, shape.vocabulary * shape.hidden_size) * FLOAT_BYTES
    # The fork is for the baseline's second pass.
    row = _caches(sides) + baseline.fork + max(side.working_row for side in sides)
    return rows * row + compared + head + _timing(baseline, runs)


def _caches(sides: Sequence[_Sizes]) -> float:
    """One conversation's caches, with the prefills that they share. The first side is the baseline."""
    total = 0.0
    sharing = defaultdict(list)
    for side in sides:
        if side.load.retention.shares_prefill:
            sharing[side.load.shape, prefill_kind(side.load.retention)].append(side)
        else:
            total += side.peak(shares_opening=False)
    baseline = sides[0].load
    for takers in sharing.values():
        prefill = Load.of_prefill([side.load for side in takers])
        tokens = takers[0].opening_tokens
        total += prefill.log_bytes(tokens)
        if not (prefill.pool == baseline.pool and takes_prefill(baseline.retention, prefill.retention)):
            total += prefill.cache_bytes(tokens)
        total += sum(side.peak(shares_opening=not side.load.copies(prefill)) for side in takers)
    return total


def _timing(baseline: _Sizes, runs: Mapping[_Sizes, TimingRoom | None]) -> float:
    """One pair is timed at a time, but the pool that a lap has filled may stay large during the next."""
    rooms = {run: room for run, room in runs.items() if room}
    by_pool: dict[Hashable, float] = defaultdict(float)
    for run, room in rooms.items():
        lap: dict[Hashable, float] = defaultdict(float)
        for side in (baseline, run):
            lap[side.load.pool] += room.rows * side.lap_row
            by_pool[side.load.pool] = max(by_pool[side.load.pool], lap[side.load.pool])
    return sum(by_pool.values()) + sum(room.snapshot_bytes for room in rooms.values())
