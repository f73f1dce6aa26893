"""Carries out a plan: loads each model once, runs its runs, and journals every turn."""

import gc
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from harness.config.keys import applicable
from harness.engine.loop import Engine
from harness.engine.model import LoadedModel
from harness.errors import InputError, first_line
from harness.records import TurnRecord
from harness.results.folder import RunWriter, claim_folder
from harness.runner.batching import Batch
from harness.runner.manifest import first_manifest, now
from harness.runner.observer import Observer
from harness.runner.plan import PlannedRun
from harness.runner.task import Workbench
from harness.runner.warmup import warm_up
from harness.settings import ModelSettings


class SweepRunner:
    def __init__(self, runs: Sequence[PlannedRun], observer: Observer) -> None:
        self._runs, self._observer = runs, observer
        self._writers: dict[str, RunWriter] = {}
        self._started = 0
        self.out: Path | None = None  # made once there is something to write

    def run(self) -> None:
        """A run that fails is recorded with its cause, and the others go on."""
        by_model: dict[ModelSettings, list[PlannedRun]] = defaultdict(list)
        for run in self._runs:
            by_model[run.settings.model].append(run)
        for runs in by_model.values():
            self._run_model(runs)
            gc.collect()  # frees this model before the next loads

    def _run_model(self, runs: Sequence[PlannedRun]) -> None:
        # With one model, nothing has run yet and the whole sweep can still be refused.
        only_model = len(runs) == len(self._runs)
        self._observer.working_on(f"Loading {runs[0].settings.model.name}")
        try:
            model = LoadedModel(runs[0].checkpoint)
            refusals = {run.run_id: model.refusal(run.settings.cache) for run in runs}
            if only_model and (refusal := next(filter(None, refusals.values()), None)):
                raise InputError(refusal)
            warm_up(model, [run for run in runs if not refusals[run.run_id]])
        except Exception as error:
            if only_model and isinstance(error, InputError):
                raise
            self._open_folder()
            for run in runs:
                self._fail(run, error)
            return

        self._open_folder()
        for run in runs:
            try:
                self._run(run, model)
            except (KeyboardInterrupt, BrokenPipeError):
                self._writers[run.run_id].update_manifest(status="interrupted", ended=now())
                raise
            except Exception as error:
                self._fail(run, error)

    def _open_folder(self) -> None:
        if self.out is not None:
            return
        self.out = claim_folder(self._runs[0].settings.out)
        for index, run in enumerate(self._runs):
            config = applicable(run.settings.as_tree()) | {"out": None}
            self._writers[run.run_id] = RunWriter(self.out, first_manifest(run, index))
            self._writers[run.run_id].save_inputs(config, run.prompts, run.task.template.source)
        self._observer.planned(sum(run.task.turn_count for run in self._runs))

    def _run(self, run: PlannedRun, model: LoadedModel) -> None:
        settings, writer = run.settings, self._writers[run.run_id]
        backend = model.backend(settings.cache)
        self._started += 1
        self._observer.working_on(f"Run {self._started}/{len(self._runs)}: {settings.cache.name}")
        writer.update_manifest(status="running", started=now(), backend=backend.name, weights_bytes=model.weights_bytes)
        notes: list[str] = []
        unanswered: list[str] = []

        def note(message: str) -> None:
            if message not in notes:
                notes.append(message)
                writer.update_manifest(notes=notes)
                self._observer.note(message)

        def record(turn: TurnRecord) -> None:
            writer.append(turn)
            if turn.finish_reason == "error":
                unanswered.append(turn.prompt_id)

        bench = Workbench(lambda: backend.new_cache(settings.cache.retention()), record, note)
        engine = Engine(backend, model.device, settings.runner.chunk_size)
        batch = Batch(engine, run.task.scripts(bench), self._observer, settings.runner.stream)
        batch.run(int(settings.runner.batch_size))
        if unanswered:
            raise FloatingPointError(f"the logits for prompt {unanswered[0]} were NaN or infinite, leaving no token")
        writer.update_manifest(status="done", ended=now())

    def _fail(self, run: PlannedRun, error: Exception) -> None:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
        self._writers[run.run_id].update_manifest(
            status="failed", ended=now(), error=cause, traceback="".join(traceback.format_exception(error))
        )
        self._observer.note(f"Error: run {run.run_id} (cache={run.settings.cache.name}) failed. {cause}")
