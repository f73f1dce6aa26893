"""Times one run against its baseline, from the caches that teacher forcing has at the planned places."""

import itertools
import statistics
from collections.abc import Sequence

from harness.cache import GROUP
from harness.device.free_memory import free_bytes, is_out_of_memory, release
from harness.device.hardware import describe_hardware
from harness.engine.loaded_model import LoadedModel
from harness.engine.paired_timing import Arm, Snapshot, time_lap
from harness.results.compare.speed_ratios import batch_rows, closing_share
from harness.runner.timing_plan import Place, TimingPlan
from harness.store.timings import Lap, Timing, save_timing

# Shares of the free memory: for the two batches of a lap, and for the snapshots that one pair holds until then.
_FOR_BATCHES = 0.7
_FOR_SNAPSHOTS = 0.03
_CLOSING_STEP = 1


class PairTimer:
    def __init__(
        self, plan: TimingPlan, places: Sequence[Place], limit: int, arms: Sequence[Arm], model: LoadedModel
    ) -> None:
        """`arms` are the baseline's and the run's. No lap passes the position `limit`."""
        self._plan = plan
        self._places = plan.used(places)
        self._limit = limit
        self._arms = arms
        self._model = model
        self._rows = batch_rows(plan.pairs[0].run)
        self._snapshots: list[Snapshot] = []
        self._laps: list[Lap] = []

    def wants(self, place: Place) -> bool:
        return place in self._places

    def add(self, place: Place, snapshot: Snapshot) -> None:
        """Holds snapshots until they fill a batch, so that its rows differ in length as a run's do."""
        while place in self._places:  # a short answer may hold the same place twice
            self._places.remove(place)
            self._snapshots.append(snapshot)
        held_bytes = sum(map(_size, self._snapshots))
        if len(self._snapshots) >= self._rows or held_bytes > _FOR_SNAPSHOTS * self._free_bytes():
            self._time_snapshots()

    def finish(self) -> bool:
        """Saves the laps. If not even one row fitted in memory, it gives False, and the pair is left untimed."""
        self._time_snapshots()
        if not self._rows:
            return False
        device = self._model.device.type
        timing = Timing(laps=self._laps, device=device, hardware=describe_hardware(str(self._model.device)))
        for pair in self._plan.pairs:
            save_timing(pair.run, pair.baseline, timing)
        return True

    def _time_snapshots(self) -> None:
        snapshots = self._snapshots
        self._snapshots = []
        for number in range(len(snapshots) * self._plan.laps_a_place):
            first = number % len(snapshots)
            self._time_lap(snapshots[first:] + snapshots[:first])

    def _time_lap(self, snapshots: Sequence[Snapshot]) -> None:
        """Times a lap at the run's batch size, or at the largest that fits."""
        row_bytes = max(1, *map(_size, snapshots))
        # On a CPU, running out of memory would end the process.
        self._rows = min(self._rows, max(1, int(_FOR_BATCHES * self._free_bytes() / row_bytes)))
        while self._rows:
            rows = self._with_closing_rows(list(itertools.islice(itertools.cycle(snapshots), self._rows)))
            steps = min(self._plan.steps, self._limit - max(row.position for row in rows) - 1)
            try:
                baseline_s, run_s = time_lap(self._arms, rows, steps, first_arm=len(self._laps) % 2)
            except (MemoryError, OSError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                lap = Lap(
                    rows=len(rows),
                    context_tokens=statistics.fmean(row.position for row in rows),
                    run_s=run_s,
                    baseline_s=baseline_s,
                    closing_steps=[step for step in range(steps) if any(row.closes_group(step) for row in rows)],
                )
                self._laps.append(lap)
                return
            self._rows //= 2
            release()

    def _with_closing_rows(self, rows: list[Snapshot]) -> list[Snapshot]:
        """Makes each lap of a quantised cache close a group, in as many rows as close one together in a run."""
        if rows[0].is_quantised:
            for index in range(round(len(rows) / GROUP / closing_share(len(rows)))):
                later = rows[index].closing_at(_CLOSING_STEP)
                if later.position + self._plan.steps < self._limit:
                    rows[index] = later
        return rows

    def _free_bytes(self) -> int:
        return min(map(free_bytes, self._model.devices))


def _size(snapshot: Snapshot) -> int:
    return sum(cache.allocated_bytes for cache in snapshot.caches)
