"""Times a run against its baseline, from the caches that teacher forcing has at some of the baseline's tokens."""

import itertools
import json
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from harness.analysis.baselines import Pair, differing_keys
from harness.analysis.timing import speed_ratio
from harness.cache import GROUP
from harness.devices import describe_hardware, is_out_of_memory, release
from harness.engine.loaded_model import LoadedModel
from harness.engine.paired_timing import Arm, Snapshot, TimedStep, time_lap
from harness.settings.keys import SAMPLING_ONLY, SEED_KEYS
from harness.store.comparisons import Lap, Timing, conversations_of, save_timing
from harness.store.saved_run import SavedRun

# A pair's first round is to take its part of this share of the command's time so far, or else _SHORTEST_ROUND_S.
_SHARE_OF_SWEEP = 0.15
_SHORTEST_ROUND_S = 4.0
# Its timing ends after twice that part at the latest, or else after this.
_LEAST_CAP_S = 20.0
PLACES = 12
# A round takes every third place, so the first three rounds take each place once.
ROUNDS = 3
# The longest holds each step that a cache takes once in 2, 4, 8, 16 or 32 exactly as often as it occurs.
_LAP_STEPS = (GROUP, 16, 8, 4)
_FEWEST_STEPS = min(_LAP_STEPS)
_DRAW_KEYS = frozenset({"sampling.temperature", *SAMPLING_ONLY, *SEED_KEYS})

# The timing ends once the ratio's interval reaches no further than this on either side.
_PRECISION = 1.05
# A step counts as disturbed if the process waited for a core during more than this share of it.
_MOST_WAITED = 0.05
# It has no factor in common with GROUP, so its multiples meet every place in a group.
_STAGGER = 13


class Place(NamedTuple):
    """A token of a baseline's answer."""

    conversation: str  # its hash
    turn: int  # within that conversation
    position: int


@dataclass(frozen=True)
class TimingRoom:
    """The memory that is set aside for timing one pair."""

    rows: int  # of a lap
    snapshot_bytes: int


@dataclass(frozen=True)
class TimingPlan:
    pairs: Sequence[Pair]  # the first is timed, for all of them
    steps: int  # in a lap
    cap_s: float  # after which no further lap begins


def plan_timings(pairs: Sequence[Pair], sweep_s: float) -> list[TimingPlan]:
    groups = _sharing_batches(pairs)
    return [_plan(group, _SHARE_OF_SWEEP * sweep_s / len(groups)) for group in groups]


def places_of(baseline: SavedRun, reach: int, limit: int) -> list[Place]:
    """Spreads places evenly over the baseline's decode steps.

    Only the first `reach` tokens of a stream are fed, and no lap may pass the position `limit`.
    """
    answers = []
    for sha256, turns in conversations_of(baseline).items():
        for number, turn in enumerate(turns):
            end = min(turn.context_tokens + len(turn.response_ids), reach) - 1
            end = min(end, limit - _FEWEST_STEPS)
            if end > turn.context_tokens:
                answers.append((Place(sha256, number, turn.context_tokens), end - turn.context_tokens))
    if not answers:
        return []
    ends = np.cumsum([steps for _, steps in answers])
    places = []
    for step in ((np.arange(PLACES) + 0.5) * ends[-1] / PLACES).astype(int):
        index = int(np.searchsorted(ends, step, side="right"))
        start, steps = answers[index]
        places.append(start._replace(position=start.position + int(step - ends[index]) + steps))
    return places


def _plan(pairs: Sequence[Pair], share_s: float) -> TimingPlan:
    """Picks the longest lap for which the first round has time. A quantised cache's always closes a group."""
    sides = (pairs[0].run, pairs[0].baseline)
    round_of_one_step_s = PLACES / ROUNDS * sum(map(_usual_step_s, sides))
    affordable = max(share_s, _SHORTEST_ROUND_S) / round_of_one_step_s
    steps = next((steps for steps in _LAP_STEPS if steps <= affordable), _FEWEST_STEPS)
    is_quantised = any(run.spec.bits for run in sides)
    return TimingPlan(pairs, GROUP if is_quantised else steps, max(2 * share_s, _LEAST_CAP_S))


def _usual_step_s(run: SavedRun) -> float:
    """The median of its decode steps, or of its first tokens where it has no others."""
    steps = [seconds for turn in run.turns for seconds in turn.tokens.step_s[1:]]
    return statistics.median(steps or run.token_column("step_s").tolist())


def _sharing_batches(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Groups the pairs whose runs took their steps together, and differ only in their random draws."""
    groups: dict[object, list[Pair]] = defaultdict(list)
    for pair in pairs:
        is_shared = pair.run.shared_batches and _DRAW_KEYS.isdisjoint(differing_keys(pair.run, pair.baseline))
        groups[(_batch_of(pair.run), _batch_of(pair.baseline)) if is_shared else pair].append(pair)
    return list(groups.values())


def _batch_of(run: SavedRun) -> str:
    settings = {key: value for key, value in run.spec.by_key.items() if key not in _DRAW_KEYS}
    launches = [process.launch for process in run.manifest.processes]
    return json.dumps([settings, run.manifest.prompts_sha256, str(run.path.parent), launches], sort_keys=True)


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

    def finish(self) -> bool:
        """Saves the laps. If not even one row fitted in memory, it gives False, and the pair is left untimed."""
        self._time_snapshots(self._plan.cap_s)
        if not self._rows:
            return False
        device = self._model.device.type
        timing = Timing(laps=self._laps, device=device, hardware=describe_hardware(str(self._model.device)))
        for pair in self._plan.pairs:
            save_timing(pair.run, pair.baseline, timing)
        return True

    def _time_snapshots(self, until_s: float) -> None:
        """Times one round of the held snapshots, and then more until the ratio is precise or the time is spent."""
        held = self._snapshots
        self._snapshots = {}
        snapshots = list(held.values())
        for round_number in itertools.count(1):
            firsts = [index for index, number in enumerate(held) if number % ROUNDS == round_number % ROUNDS]
            laps = [_Lap(snapshots[first:] + snapshots[:first]) for first in firsts]
            self._time_round(laps, until_s)
            if not (held and self._rows) or self._spent_s >= until_s or self._is_precise():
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
