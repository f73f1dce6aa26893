"""Takes one model's runs through the engine, a group at a time."""

import itertools
from collections.abc import Sequence

from harness.cache import Recompute, SnapKV
from harness.cache.kv_cache import Cache
from harness.device.free_memory import is_out_of_memory, release
from harness.drivers.base import Workbench
from harness.engine.loaded_model import LoadedModel
from harness.errors import OUTPUT_LOST
from harness.planning.planner import PlannedRun
from harness.runner.batch_size import batch_groups, is_auto
from harness.runner.observer import Observer
from harness.runner.recorder import Ledger
from harness.runner.scheduler import Batch, PrefixCache
from harness.runner.warmup import warm_up


class GroupRunner:
    def __init__(self, model: LoadedModel, runs: Sequence[PlannedRun], auto_limit: int, observer: Observer) -> None:
        """`runs` are all that the model has left to do."""
        self._model, self._runs, self._auto_limit, self._observer = model, runs, auto_limit, observer
        self._warm_up()

    def run(self, ledgers: Sequence[Ledger], activity: str) -> None:
        """Whatever goes wrong, the runs go on from their journals, until only the one at fault has failed."""
        if not (ledgers := [ledger for ledger in ledgers if ledger.is_open]):
            return None
        rows = self._rows([ledger.run for ledger in ledgers])
        try:
            self._observer.working_on(activity)
            return self._attempt(ledgers, rows)
        except OUTPUT_LOST:
            raise
        except Exception as error:
            exhausted = is_out_of_memory(error)
            backs_off = exhausted and rows > 1 and is_auto(ledgers[0].run)
            if len(ledgers) == 1 and not backs_off:
                key = "runner.batch_size" if rows > 1 else "runner.chunk_size or cache.budget"
                return ledgers[0].fail(error, f"\nMemory ran out. Lower {key}." if exhausted else "")

        release()  # out here, where the error no longer holds the batch's tensors
        if backs_off:
            self._auto_limit = rows // 2
            for ledger in ledgers:
                ledger.note(f"Warning: memory ran out in a batch of {rows}, so batches now hold {rows // 2}.")
            self._warm_up()
            return self.run(ledgers, activity)
        self.run(ledgers[: len(ledgers) // 2], activity)
        return self.run(ledgers[len(ledgers) // 2 :], activity)

    def _limit(self, run: PlannedRun) -> int:
        size = run.settings.runner.batch_size
        return self._auto_limit if is_auto(run) else 1 if size == "auto" else size

    def _rows(self, group: Sequence[PlannedRun]) -> int:
        return min(self._limit(group[0]), sum(run.task.conversation_count for run in group))

    def _warm_up(self) -> None:
        warm_up(self._model, [(run, self._rows(group)) for group in batch_groups(self._runs) for run in group])

    def _attempt(self, ledgers: Sequence[Ledger], rows: int) -> None:
        first = ledgers[0].run
        cache, runner = first.settings.cache, first.settings.runner
        backend = self._model.backend(cache)
        facts: dict[str, object] = {"backend": backend.name, "attention": backend.kernel}
        facts["compute_path"] = self._model.compute_path
        facts |= {"weights_bytes": self._model.weights_bytes, "placement": self._model.placement}
        journals = {ledger: ledger.begin(**facts, batch_limit=self._limit(first)) for ledger in ledgers}
        unfinished = [ledger for ledger in ledgers if ledger.is_open]

        def new_cache() -> Cache:
            return backend.new_cache(cache.retention())

        def bench(ledger: Ledger) -> Workbench:
            show = self._observer.prompted if ledger.run.settings.runner.verbose else None
            return Workbench(
                new_cache,
                ledger.record,
                ledger.note,
                journals[ledger],
                len(unfinished) > 1,
                show_prompt=show,
                draws=ledger.draws,
            )

        by_run = [ledger.run.task.scripts(bench(ledger)) for ledger in unfinished]
        cohorts = (list(itertools.chain(*scripts)) for scripts in zip(*by_run, strict=True))
        # `recompute` keeps no keys that could be shared. An encoder's, and what SnapKV keeps, depend on what follows.
        unshareable = isinstance(cache, Recompute | SnapKV) or first.checkpoint.is_encoder_decoder
        shares = is_auto(first) and not unshareable
        prefixes = PrefixCache(first.task.common_opening(), new_cache) if shares else None
        Batch(self._model.engine(cache, runner.chunk_size), cohorts, self._observer, runner.stream, prefixes).run(rows)
