"""Claims a plan's runs by their locks and carries them out, in a folder that other processes may share."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from filelock import Timeout

from harness.analysis.labels import run_labels
from harness.errors import OUTPUT_LOST
from harness.runner.cells import Cell
from harness.runner.observer import Observer
from harness.runner.plan import LARGEST_GROUP, Plan, PlannedRun, batch_groups
from harness.runner.planner import Planner
from harness.runner.provider import Providers
from harness.runner.recorder import RunRecorder, Worker, initial_manifest, saved_config
from harness.store.layout import folder_lock, run_lock, run_path
from harness.store.saved_run import add_run, list_runs, open_run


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
    """Groups the runs that are claimed together: those that share batches, and those that take turns."""
    in_turns = [run for run in runs if run.driver.takes_turns]
    groups = batch_groups([run for run in runs if not run.driver.takes_turns], most)
    return groups + [in_turns[start : start + LARGEST_GROUP] for start in range(0, len(in_turns), LARGEST_GROUP)]


class SweepRunner:
    def __init__(self, out: Path, plan: Plan, providers: Providers, observer: Observer, worker: Worker) -> None:
        self._out = out
        self._plan = plan
        self._providers = providers
        self._observer = observer
        self._worker = worker
        left = plan.unfinished()
        self._runs = list(left)
        self._turns = sum(left.values())
        self._started = 0

    def run(self) -> None:
        """Carries out the unfinished runs. A run that fails is recorded with its cause, and the others go on."""
        if not self._runs:
            return
        self._observer.planned(self._turns)
        try:
            self._run_groups()
        finally:
            self._providers.end_plan()

    def _run_groups(self) -> None:
        worker = self._worker
        groups = _groups(self._runs, math.ceil(len(self._runs) / worker.count))
        # Workers start far apart, so that few of them load each model, and then help with whatever is left.
        first = len(groups) * worker.number // worker.count
        elsewhere = []
        for group in groups[first:] + groups[:first]:
            elsewhere += self._run_group(group, wait=False)
        if elsewhere and worker.launch is None:
            self._observer.note(f"Another process is working on {len(elsewhere)} of the runs. Waiting for it.")
            for group in _groups(elsewhere, LARGEST_GROUP):
                self._run_group(group, wait=True)

    def _run_group(self, group: Sequence[PlannedRun], wait: bool) -> list[PlannedRun]:
        """Carries out the group's runs whose locks it gets, and gives those that another process holds."""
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
        """There is none if another process has dealt with the run since the plan was made."""
        saved = open_run(run_path(self._out, run.run_id))
        launch = self._worker.launch
        has_failed_here = launch and saved.manifest.status == "failed" and saved.manifest.failed_in_launch == launch
        if run.is_finished(saved) or has_failed_here:
            return None
        return RunRecorder(run, saved, self._observer, self._worker)

    def _carry_out(self, recorders: Sequence[RunRecorder]) -> None:
        first = self._started + 1
        self._started += len(recorders)
        which = f"Run {first}" if len(recorders) == 1 else f"Runs {first}-{self._started}"
        name = self._labels[recorders[0].run.run_id]
        if len(recorders) > 1:
            name += f" and {len(recorders) - 1} more"
        provider = self._providers.of(recorders[0].run.spec.model)
        try:
            provider.run(recorders, self._plan, self._worker, f"{which}/{len(self._runs)}: {name}")
        except OUTPUT_LOST:
            raise
        except Exception as error:
            for recorder in recorders:
                if recorder.is_open:
                    recorder.fail(error)

    @cached_property
    def _labels(self) -> dict[str, str]:
        manifests = [self._plan.saved[run.run_id].manifest for run in self._plan.runs]
        return {manifest.run_id: label for manifest, label in zip(manifests, run_labels(manifests), strict=True)}
