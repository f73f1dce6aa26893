"""The engine as a provider. The last model stays loaded."""

from collections.abc import Sequence

from harness.engine.loaded_model import ModelSlot
from harness.errors import OUTPUT_LOST, InputError
from harness.providers.local.batch_size import rows_that_fit
from harness.providers.local.group_runner import GroupRunner
from harness.providers.local.speed import InterleavedRunner
from harness.runner.batch_groups import is_auto
from harness.runner.observer import Observer
from harness.runner.planner import Plan, PlannedRun
from harness.runner.recorder import RunRecorder, Worker
from harness.settings import ModelSettings


class EngineProvider:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.models = ModelSlot(observer.working_on)
        self._held: tuple[ModelSettings, GroupRunner] | None = None

    def check(self, plan: Plan) -> None:
        """Loads a sweep's only model."""
        runs = list(plan.unfinished())
        if runs and len({run.settings.model for run in plan.runs}) == 1:
            try:
                model = self.models.get(runs[0].checkpoint)
            except InputError:
                raise
            except Exception:
                return  # the runs record it
            for run in runs:
                model.backend(run.settings.cache)

    def run(self, recorders: Sequence[RunRecorder], plan: Plan, worker: Worker, activity: str) -> None:
        if recorders[0].run.settings.task.measures_speed:
            self._held = None
            InterleavedRunner(self.models, self._observer).run(recorders)
            return
        try:
            runner = self._group_runner(recorders[0].run, plan, worker)
        except OUTPUT_LOST:
            raise
        except Exception as error:
            for recorder in recorders:
                recorder.fail(error)
            return
        runner.run(recorders, activity)

    def end_plan(self) -> None:
        self._held = None

    def _group_runner(self, run: PlannedRun, plan: Plan, worker: Worker) -> GroupRunner:
        settings = run.settings.model
        if self._held is None or self._held[0] != settings:
            self._held = None  # it holds the last model, which is freed before the next loads
            model = self.models.get(run.checkpoint)
            peers = [peer for peer in plan.runs if peer.settings.model == settings]
            # A size that earlier runs had to keep to holds for those that join them.
            earlier = (plan.saved[peer.run_id].manifest.batch_limit for peer in peers if is_auto(peer))
            limit = min([rows_that_fit(model, peers, worker.on_machine), *filter(None, earlier)])
            left = [peer for peer in plan.unfinished() if peer.settings.model == settings]
            self._held = (settings, GroupRunner(model, left, limit, self._observer))
        return self._held[1]
