"""Times a run against its baseline, from the caches that teacher forcing has at some of the baseline's tokens."""

import itertools
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.analysis.timing import speed_ratio
from harness.cache import GROUP
from harness.cache.kv_cache import Cache
from harness.devices import describe_hardware, is_out_of_memory, release
from harness.engine.loaded_model import LoadedModel
from harness.engine.paired_timing import Arm, Snapshot, TimedStep, time_lap
from harness.providers.local.timing_plan import ROUNDS, Place, TimingPlan
from harness.store.comparisons import Lap, Timing, save_timing

# The timing ends once the ratio's interval reaches no further than this on either side.
_PRECISION = 1.05
# A step counts as disturbed if the process waited for a core during more than this share of it.
_MOST_WAITED = 0.05
# It has no factor in common with GROUP, so its multiples meet every place in a group.
_STAGGER = 13


@dataclass(frozen=True)
class TimingRoom:
    """The memory that is set aside for timing one pair."""

    rows: int  # of a lap
    snapshot_bytes: int


class _Lap:
    """A lap that is tried until each of its steps has run undisturbed."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self.snapshots = snapshots
        self.rows: list[Snapshot] = []
        self._seconds = np.empty((0, 2))  # [steps, arms]
        self._is_disturbed = np.empty(0, bool)

    @property
    def steps_to_repeat(self) -> int:
        """Counts the steps up to the last that is still disturbed."""
        return int(np.flatnonzero(self._is_disturbed).max(initial=-1)) + 1

    def take(self, rows: list[Snapshot], timed: Sequence[TimedStep]) -> None:
        """Keeps each step's first undisturbed times, and until then its shortest."""
        if len(rows) != len(self.rows):
            self._seconds = np.full((len(timed), 2), np.inf)
            self._is_disturbed = np.ones(len(timed), bool)
        self.rows = rows
        for number, step in enumerate(timed):
            if self._is_disturbed[number]:
                is_quiet = step.waited_s <= _MOST_WAITED * sum(step.seconds)
                self._seconds[number] = step.seconds if is_quiet else np.minimum(self._seconds[number], step.seconds)
                self._is_disturbed[number] = not is_quiet

    def as_stored(self) -> Lap:
        baseline_s, run_s = self._seconds.T.tolist()
        return Lap(
            rows=len(self.rows),
            context_tokens=statistics.fmean(row.position for row in self.rows),
            run_s=run_s,
            baseline_s=baseline_s,
            is_disturbed=bool(self._is_disturbed.any()),
        )


class _CompressionCost:
    """What one cache's periodic compressions add to a row's mean step, from the whole answers that it was fed."""

    def __init__(self) -> None:
        self._seconds: list[float] = []
        self._rates: list[float] = []  # compressions for each step, in the answer of each place

    def add_answer(self, cache: Cache, places: int) -> None:
        seconds = {found.length: found.seconds() for found in cache.compressions if found.is_in_answer}
        self._seconds += seconds.values()
        self._rates += [len(seconds) / max(1, cache.length - cache.prompts[-1].stop)] * places

    @property
    def step_s(self) -> float:
        """The median leaves out a first compression that had to load its kernels, and those that were disturbed."""
        return statistics.median(self._seconds) * statistics.fmean(self._rates) if self._seconds else 0.0


class PairTimer:
    def __init__(
        self,
        plan: TimingPlan,
        room: TimingRoom,
        places: Sequence[Place],
        limit: int,
        arms: Sequence[Arm],
        model: LoadedModel,
    ) -> None:
        """`arms` are the baseline's and the run's. No lap passes the position `limit`."""
        self._plan = plan
        self._places = list(places)
        self._place_count = len(places)
        self._limit = limit
        self._arms = arms
        self._model = model
        self._rows = room.rows
        self._snapshot_bytes = room.snapshot_bytes
        self._snapshots: dict[int, Snapshot] = {}  # by the number of their place
        self._laps: list[Lap] = []
        self._compression_costs = [_CompressionCost() for _ in arms]
        self._tries = 0
        self._spent_s = 0.0

    def wants(self, place: Place) -> bool:
        return place in self._places

    def add(self, place: Place, snapshot: Snapshot) -> None:
        """Holds snapshots as long as memory allows, so that any place can be timed again."""
        while place in self._places:  # a short answer may hold the same place twice
            self._snapshots[self._place_count - len(self._places)] = snapshot
            self._places.remove(place)
        if sum(map(_size, self._snapshots.values())) > self._snapshot_bytes:
            self._time_snapshots(self._plan.cap_s * (1 - len(self._places) / self._place_count))

    def end_answer(self, caches: Sequence[Cache], places: int) -> None:
        """Takes each arm's cache at the end of an answer that held so many places."""
        for cost, cache in zip(self._compression_costs, caches, strict=True):
            cost.add_answer(cache, places)

    def finish(self) -> bool:
        """Saves the laps. If not even one row fitted in memory, it gives False, and the pair is left untimed."""
        self._time_snapshots(self._plan.cap_s)
        if not self._rows:
            return False
        device = self._model.device.type
        laps = list(map(self._with_compressions, self._laps))
        timing = Timing(laps=laps, device=device, hardware=describe_hardware(str(self._model.device)))
        for pair in self._plan.pairs:
            save_timing(pair.run, pair.baseline, timing)
        return True

    def _with_compressions(self, lap: Lap) -> Lap:
        costs = zip(self._arms, self._compression_costs, strict=True)
        baseline_s, run_s = (lap.rows * arm.sampling.num_beams * cost.step_s for arm, cost in costs)
        steps = {
            "baseline_s": [seconds + baseline_s for seconds in lap.baseline_s],
            "run_s": [seconds + run_s for seconds in lap.run_s],
        }
        return lap.model_copy(update=steps)

    def _time_snapshots(self, until_s: float) -> None:
        """Times one round of the held snapshots, and then more until the ratio is precise or the time is spent."""
        held = self._snapshots
        self._snapshots = {}
        snapshots = list(held.values())
        for round_number in itertools.count(1):
            firsts = [index for index, number in enumerate(held) if number % ROUNDS == round_number % ROUNDS]
            laps = [_Lap(snapshots[first:] + snapshots[:first]) for first in firsts]
            before_s = self._spent_s
            self._time_round(laps, until_s)
            has_time = self._spent_s + (self._spent_s - before_s) < until_s  # for another such round
            if not (held and self._rows and has_time) or self._is_precise():
                return

    def _time_round(self, laps: Sequence[_Lap], until_s: float) -> None:
        for lap in laps:
            self._try(lap)
        waiting = deque(lap for lap in laps if lap.steps_to_repeat)
        while waiting and self._rows and self._spent_s < until_s:
            lap = waiting.popleft()
            self._try(lap)
            if lap.steps_to_repeat:
                waiting.append(lap)
        self._laps += [lap.as_stored() for lap in laps if lap.rows]

    def _is_precise(self) -> bool:
        if len(self._laps) < self._place_count / ROUNDS:
            return False
        ratio = speed_ratio(self._laps)
        return ratio.high <= _PRECISION * ratio.value

    def _try(self, lap: _Lap) -> None:
        """Times a lap with the planned rows, or with fewer if memory runs out."""
        clock = self._arms[0].engine.clock
        started = clock()
        while self._rows:
            rows = self._batch(lap.snapshots)
            steps = min(self._plan.steps, self._limit - max(row.position for row in rows) - 1)
            if len(rows) == len(lap.rows):
                steps = lap.steps_to_repeat
            try:
                lap.take(rows, time_lap(self._arms, rows, steps, first_arm=self._tries % 2))
                break
            except (MemoryError, OSError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            self._rows //= 2
            release()
        self._tries += 1
        self._spent_s += clock() - started

    def _batch(self, snapshots: Sequence[Snapshot]) -> list[Snapshot]:
        """Fills the rows. Copies of a quantised row start later, or they would all close their groups in one step."""
        rows = []
        for number in range(self._rows):
            copies, index = divmod(number, len(snapshots))
            row = snapshots[index]
            later = row.position + copies * _STAGGER % GROUP
            is_moved = row.is_quantised and later + self._plan.steps < self._limit
            rows.append(replace(row, position=later) if is_moved else row)
        return rows


def _size(snapshot: Snapshot) -> int:
    return sum(cache.allocated_bytes for cache in snapshot.caches)
