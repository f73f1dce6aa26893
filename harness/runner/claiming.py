"""Carries out a plan in a folder that other processes may be working in too."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from harness.engine.loaded_model import ModelSlot
from harness.errors import OUTPUT_LOST, InputError
from harness.planning.cells import Cell
from harness.planning.first_manifest import first_manifest, saved_config
from harness.planning.planner import Plan, PlannedRun, Planner
from harness.runner.batch_size import batch_groups, is_auto, rows_that_fit
from harness.runner.group_runner import GroupRunner
from harness.runner.observer import Observer
from harness.runner.recorder import Ledger, is_finished, unfinished
from harness.settings.sections import ModelSettings
from harness.store.layout import RUNS, folder_lock, run_lock
from harness.store.saved_run import RunFolder, list_runs
from harness.store.writer import RunWriter, add_run


@dataclass(frozen=True)
class Worker:
    """A process's place among those that one launch started."""

    number: int = 0
    count: int = 1
    on_machine: int = 1
    launch: str | None = None


def refuse_at_load(plan: Plan, models: ModelSlot) -> None:
    """With one model, what only its weights can show is still bad input, refused before anything is written."""
    runs = list(unfinished(plan))
    if runs and len({run.settings.model for run in plan.runs}) == 1:
        try:
            model = models.get(runs[0].checkpoint)
        except InputError:
            raise
        except Exception:
            return  # the runs record it
        for run in runs:
            model.backend(run.settings.cache)


def enter(out: Path, cells: Sequence[Cell], plan: Plan, planner: Planner) -> Plan:
    """Adds the plan's new runs to the folder, and gives the plan as it then stands."""
    with folder_lock(out):
        saved = list_runs(out)
        if {run.manifest["run_id"] for run in saved} != plan.saved.keys():
            plan = planner.plan(cells, saved)  # another process came first, and what it resolved holds
        first_index = max((run.manifest["index"] + 1 for run in saved), default=0)
        for index, run in enumerate((run for run in plan.runs if run.run_id not in plan.saved), first_index):
            add_run(out, first_manifest(run, index), saved_config(run), run.prompts, run.task.template.source)
        return Plan(plan.by_cell, {run.manifest["run_id"]: run for run in list_runs(out)})


class SweepRunner:
    def __init__(self, out: Path, plan: Plan, models: ModelSlot, observer: Observer, worker: Worker) -> None:
        self._out, self._plan, self._models, self._observer, self._worker = out, plan, models, observer, worker
        left = unfinished(plan)
        self._runs, self._turns = list(left), sum(left.values())
        self._held: tuple[ModelSettings, GroupRunner] | None = None
        self._started = 0

    def run(self) -> None:
        """A run that fails is recorded with its cause, and the others go on."""
        if not self._runs:
            return
        self._observer.planned(self._turns)
        worker = self._worker
        groups = batch_groups(self._runs, math.ceil(len(self._runs) / worker.count))
        # Workers start far apart, so that few of them load each model, and then help with whatever is left.
        first = len(groups) * worker.number // worker.count
        elsewhere = [run for group in groups[first:] + groups[:first] for run in self._run_group(group, wait=False)]
        if elsewhere and worker.launch is None:
            self._observer.note(f"Another process is working on {len(elsewhere)} of the runs. Waiting for it.")
            for group in batch_groups(elsewhere):
                self._run_group(group, wait=True)

    def _run_group(self, group: Sequence[PlannedRun], wait: bool) -> list[PlannedRun]:
        """Gives the runs that another process holds."""
        ledgers, elsewhere = [], []
        with ExitStack() as held:
            # In one order, or two processes that wait could each hold what the other wants.
            for run in sorted(group, key=lambda run: run.run_id):
                try:
                    held.enter_context(run_lock(self._out / RUNS / run.run_id).acquire(blocking=wait))
                except Timeout:
                    elsewhere.append(run)
                    continue
                if ledger := self._ledger(run):
                    held.callback(ledger.close)
                    ledgers.append(ledger)
            if ledgers:
                self._carry_out(sorted(ledgers, key=lambda ledger: group.index(ledger.run)))
        return elsewhere

    def _ledger(self, run: PlannedRun) -> Ledger | None:
        """None if another process has dealt with the run since the plan was made."""
        writer, launch = RunWriter(self._out / RUNS / run.run_id), self._worker.launch
        if is_finished(run, RunFolder(writer.path, writer.manifest)):
            return None
        if launch and writer.manifest["status"] == "failed" and writer.manifest.get("failed_in_launch") == launch:
            return None
        return Ledger(run, writer, self._observer, {"launch": launch, "workers_on_machine": self._worker.on_machine})

    def _carry_out(self, ledgers: Sequence[Ledger]) -> None:
        first, self._started = self._started + 1, self._started + len(ledgers)
        which = f"Run {first}" if len(ledgers) == 1 else f"Runs {first}-{self._started}"
        try:
            runner = self._group_runner(ledgers[0].run)
        except OUTPUT_LOST:
            raise
        except Exception as error:
            for ledger in ledgers:
                ledger.fail(error)
            return
        runner.run(ledgers, f"{which}/{len(self._runs)}: {ledgers[0].run.settings.cache.name}")

    def _group_runner(self, run: PlannedRun) -> GroupRunner:
        settings = run.settings.model
        if self._held is None or self._held[0] != settings:
            self._held = None  # it holds the last model, which is freed before the next loads
            model = self._models.get(run.checkpoint)
            peers = [peer for peer in self._plan.runs if peer.settings.model == settings]
            # A size that earlier runs had to keep to holds for those that join them.
            earlier = (self._plan.saved[peer.run_id].manifest.get("batch_limit") for peer in peers if is_auto(peer))
            limit = min([rows_that_fit(model, peers, self._worker.on_machine), *filter(None, earlier)])
            left = [peer for peer in self._runs if peer.settings.model == settings]
            self._held = (settings, GroupRunner(model, left, limit, self._observer))
        return self._held[1]
