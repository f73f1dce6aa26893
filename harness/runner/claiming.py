"""Claims a plan's runs by their locks and carries them out, in a folder that other processes may share."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import Timeout

from harness.engine.loaded_model import ModelSlot
from harness.errors import OUTPUT_LOST, InputError
from harness.planning.cells import Cell
from harness.planning.initial_manifest import initial_manifest, saved_config
from harness.planning.planner import Plan, PlannedRun, Planner, is_finished
from harness.runner.batch_size import LARGEST_GROUP, batch_groups, is_auto, rows_that_fit
from harness.runner.group_runner import GroupRunner
from harness.runner.interleaving import InterleavedRunner
from harness.runner.observer import Observer
from harness.runner.recorder import RunRecorder, Worker
from harness.settings import ModelSettings
from harness.store.layout import run_path
from harness.store.locks import folder_lock, run_lock
from harness.store.new_run import add_run
from harness.store.saved_run import list_runs, open_run


def refuse_at_load(plan: Plan, models: ModelSlot) -> None:
    """Loads a sweep's only model, so that bad input which only its weights can show is refused before anything is
    written.
    """
    runs = list(plan.unfinished())
    if runs and len({run.settings.model for run in plan.runs}) == 1:
        try:
            model = models.get(runs[0].checkpoint)
        except InputError:
            raise
        except Exception:
            return  # the runs record it
        for run in runs:
            model.backend(run.settings.cache)


def add_runs(out: Path, cells: Sequence[Cell], plan: Plan, planner: Planner) -> Plan:
    """Adds the plan's new runs to the folder, and gives the plan as it then stands."""
    with folder_lock(out):
        saved = list_runs(out)  # afresh, now that no other process can add to them
        if {run.run_id for run in saved} != plan.saved.keys():
            plan = planner.plan(cells, saved)  # another process came first, and what it resolved holds
        first_index = max((run.manifest.index + 1 for run in saved), default=0)
        new_runs = [run for run in plan.runs if run.run_id not in plan.saved]
        for index, run in enumerate(new_runs, first_index):
            add_run(out, initial_manifest(run, index), saved_config(run), run.prompts, run.driver.template.source)
            saved.append(open_run(run_path(out, run.run_id)))
        return Plan(plan.by_cell, {run.run_id: run for run in saved})


def _groups(runs: Sequence[PlannedRun], most: int) -> list[list[PlannedRun]]:
    """Gives the runs that are claimed together: those that share batches, and those that take turns."""
    in_turns = [run for run in runs if run.settings.task.measures_speed]
    groups = batch_groups([run for run in runs if not run.settings.task.measures_speed], most)
    return groups + [in_turns[start : start + LARGEST_GROUP] for start in range(0, len(in_turns), LARGEST_GROUP)]


class SweepRunner:
    def __init__(self, out: Path, plan: Plan, models: ModelSlot, observer: Observer, worker: Worker) -> None:
        self._out = out
        self._plan = plan
        self._models = models
        self._observer = observer
        self._worker = worker
        left = plan.unfinished()
        self._runs = list(left)
        self._turns = sum(left.values())
        self._held: tuple[ModelSettings, GroupRunner] | None = None
        self._started = 0

    def run(self) -> None:
        """Carries out the unfinished runs. A run that fails is recorded with its cause, and the others go on."""
        if not self._runs:
            return
        self._observer.planned(self._turns)
        worker = self._worker
        groups = _groups(self._runs, math.ceil(len(self._runs) / worker.count))
        # Workers start far apart, so that few of them load each model, and then help with whatever is left.
        first = len(groups) * worker.number // worker.count
        elsewhere = [run for group in groups[first:] + groups[:first] for run in self._run_group(group, wait=False)]
        if elsewhere and worker.launch is None:
            self._observer.note(f"Another process is working on {len(elsewhere)} of the runs. Waiting for it.")
            for group in _groups(elsewhere, LARGEST_GROUP):
                self._run_group(group, wait=True)

    def _run_group(self, group: Sequence[PlannedRun], wait: bool) -> list[PlannedRun]:
        """Gives the runs that another process holds."""
        recorders = []
        elsewhere = []
        with ExitStack() as held:
            # In one order, or two processes that wait could each hold what the other wants.
            for run in sorted(group, key=lambda run: run.run_id):
                try:
                    held.enter_context(run_lock(run_path(self._out, run.run_id)).acquire(blocking=wait))
                except Timeout:
                    elsewhere.append(run)
                    continue
                recorder = self._recorder(run)
                if recorder:
                    held.callback(recorder.close)
                    recorders.append(recorder)
            if recorders:
                self._carry_out(sorted(recorders, key=lambda recorder: group.index(recorder.run)))
        return elsewhere

    def _recorder(self, run: PlannedRun) -> RunRecorder | None:
        """Gives None if another process has dealt with the run since the plan was made."""
        saved = open_run(run_path(self._out, run.run_id))
        launch = self._worker.launch
        has_failed_here = launch and saved.manifest.status == "failed" and saved.manifest.failed_in_launch == launch
        if is_finished(run, saved) or has_failed_here:
            return None
        return RunRecorder(run, saved, self._observer, self._worker)

    def _carry_out(self, recorders: Sequence[RunRecorder]) -> None:
        if recorders[0].run.settings.task.measures_speed:
            self._held = None
            self._started += len(recorders)
            InterleavedRunner(self._models, self._observer).run(recorders)
            return
        first = self._started + 1
        self._started = self._started + len(recorders)
        which = f"Run {first}" if len(recorders) == 1 else f"Runs {first}-{self._started}"
        try:
            runner = self._group_runner(recorders[0].run)
        except OUTPUT_LOST:
            raise
        except Exception as error:
            for recorder in recorders:
                recorder.fail(error)
            return
        runner.run(recorders, f"{which}/{len(self._runs)}: {recorders[0].run.settings.cache.name}")

    def _group_runner(self, run: PlannedRun) -> GroupRunner:
        settings = run.settings.model
        if self._held is None or self._held[0] != settings:
            self._held = None  # it holds the last model, which is freed before the next loads
            model = self._models.get(run.checkpoint)
            peers = [peer for peer in self._plan.runs if peer.settings.model == settings]
            # A size that earlier runs had to keep to holds for those that join them.
            earlier = (self._plan.saved[peer.run_id].manifest.batch_limit for peer in peers if is_auto(peer))
            limit = min([rows_that_fit(model, peers, self._worker.on_machine), *filter(None, earlier)])
            left = [peer for peer in self._runs if peer.settings.model == settings]
            self._held = (settings, GroupRunner(model, left, limit, self._observer))
        return self._held[1]
