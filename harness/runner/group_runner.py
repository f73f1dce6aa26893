"""Takes a group of runs that share batches through the engine, and recovers where that fails."""

import itertools
from collections.abc import Sequence
from functools import partial

from harness.cache import Recompute, Retention
from harness.cache.strategies.base import shared_retention
from harness.device.free_memory import is_out_of_memory, release
from harness.drivers.base import RunHooks
from harness.engine.loaded_model import LoadedModel
from harness.errors import OUTPUT_LOST
from harness.planning.planner import PlannedRun
from harness.runner.batch_groups import batch_groups, is_auto
from harness.runner.engine_setup import engine_setup
from harness.runner.observer import Observer
from harness.runner.prefix_cache import PrefixCache
from harness.runner.recorder import RunRecorder
from harness.runner.scheduler import Scheduler
from harness.runner.warmup import warm_up
from harness.user_code import exit_as_failure


class GroupRunner:
    def __init__(self, model: LoadedModel, runs: Sequence[PlannedRun], auto_limit: int, observer: Observer) -> None:
        """`runs` are all that the model has left to do."""
        self._model = model
        self._runs = runs
        self._auto_limit = auto_limit
        self._observer = observer
        self._warm_up()

    def run(self, recorders: Sequence[RunRecorder], activity: str) -> None:
        """Runs the group.

        After an error the runs go on from their journals: in smaller batches if memory ran out, and else in two
        halves, until only the run at fault has failed.
        """
        recorders = [recorder for recorder in recorders if recorder.is_open]
        if not recorders:
            return
        rows = self._rows([recorder.run for recorder in recorders])
        try:
            self._observer.working_on(activity)
            with exit_as_failure():
                self._attempt(recorders, rows)
            return
        except OUTPUT_LOST:
            raise
        except Exception as error:
            exhausted = is_out_of_memory(error)
            backs_off = exhausted and rows > 1 and is_auto(recorders[0].run)
            if len(recorders) == 1 and not backs_off:
                key = "runner.batch_size" if rows > 1 else "runner.chunk_size or cache.budget"
                recorders[0].fail(error, f"\nMemory ran out. Lower {key}." if exhausted else "")
                return

        release()  # out here, where the error no longer holds the batch's tensors
        if backs_off:
            self._auto_limit = rows // 2
            for recorder in recorders:
                recorder.note(f"Warning: memory ran out in a batch of {rows}, so batches now hold {rows // 2}.")
            self._warm_up()
            self.run(recorders, activity)
        else:
            half = len(recorders) // 2
            self.run(recorders[:half], activity)
            self.run(recorders[half:], activity)

    def _limit(self, run: PlannedRun) -> int:
        size = run.settings.runner.batch_size
        if is_auto(run):
            return self._auto_limit
        return 1 if size == "auto" else size

    def _rows(self, group: Sequence[PlannedRun]) -> int:
        return min(self._limit(group[0]), sum(run.driver.conversation_count for run in group))

    def _warm_up(self) -> None:
        runs_with_rows = []
        for group in batch_groups(self._runs):
            rows = self._rows(group)
            runs_with_rows += [(run, rows) for run in group]
        warm_up(self._model, runs_with_rows)

    def _attempt(self, recorders: Sequence[RunRecorder], rows: int) -> None:
        first = recorders[0].run
        strategy = first.settings.cache
        backend = self._model.backend(strategy)
        limit = self._limit(first)
        journals = {recorder: recorder.begin(engine_setup(self._model, recorder.run), limit) for recorder in recorders}
        unfinished = [recorder for recorder in recorders if recorder.is_open]

        scripts_by_run = []
        for recorder in unfinished:
            hooks = RunHooks(
                partial(backend.new_cache, recorder.run.settings.cache.retention()),
                recorder.record,
                recorder.note,
                journals[recorder],
                shared_batch=len(unfinished) > 1,
                show_prompt=self._observer.prompted if recorder.run.settings.runner.verbose else None,
                draws=recorder.manifest.draws,
            )
            scripts_by_run.append(recorder.run.engine_driver.scripts(hooks))
        scripts_by_prompt = (list(itertools.chain(*scripts)) for scripts in zip(*scripts_by_run, strict=True))

        retention = _prefix_retention([recorder.run for recorder in recorders])
        prefix_cache = None
        if retention is not None:
            prefix_cache = PrefixCache(first.engine_driver.common_prefix(), partial(backend.new_cache, retention))
        engine = self._model.engine(strategy, first.settings.runner.chunk_size)
        Scheduler(engine, scripts_by_prompt, self._observer, first.settings.runner.stream, prefix_cache).run(rows)


def _prefix_retention(runs: Sequence[PlannedRun]) -> Retention | None:
    """Gives the retention of the prefixes that a group shares, or None if it shares none."""
    strategy = runs[0].settings.cache
    # `recompute` keeps no keys that could be shared, and an encoder's depend on what follows.
    if not is_auto(runs[0]) or isinstance(strategy, Recompute) or runs[0].checkpoint.is_encoder_decoder:
        return None
    retention = strategy.retention()
    if retention.shares_prefill:
        return shared_retention([run.settings.cache.retention() for run in runs])
    return None if retention.compressor else retention
