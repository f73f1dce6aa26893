"""Claims a plan's runs and carries them out, in a folder that other processes may share."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from harness.analysis.labels import run_labels
from harness.errors import OUTPUT_LOST
from harness.runner.cells import Cell
from harness.runner.description import initial_manifest, saved_config
from harness.runner.observer import Observer
from harness.runner.pairs import turns_to_compare
from harness.runner.plan import Plan, PlannedRun
from harness.runner.planner import Planner
from harness.runner.provider import Providers
from harness.runner.recorder import RunRecorder, Worker
from harness.runner.shares import Group, Share, all_parts, divide, groups_of
from harness.store.claims import wait_for_others
from harness.store.layout import folder_lock, run_path
from harness.store.manifest import read_manifest
from harness.store.saved_run import SavedRun, add_run, list_runs, open_run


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


class SweepRunner:
    def __init__(self, out: Path, plan: Plan, providers: Providers, observer: Observer, worker: Worker) -> None:
        self._out = out
        self._plan = plan
        self._providers = providers
        self._observer = observer
        self._worker = worker
        self._left = plan.unfinished()
        self._started = 0
        self._failed: set[PlannedRun] = set()  # in this process

    def run(self) -> None:
        """Carries out the unfinished runs. A run that fails is recorded with its cause, and the others go on."""
        if not self._left:
            return
        self._observer.planned(sum(self._left.values()), turns_to_compare(self._plan))
        try:
            if self._worker.launch is None:
                self._run_alone()
            else:
                self._run_share()
        finally:
            self._providers.end_plan()

    def _run_alone(self) -> None:
        """Takes whole runs, and waits for those that another process has."""
        runs = list(self._left)
        while runs := [run for group in groups_of(runs, 1) for run in self._run_group(group, all_parts(group))]:
            self._observer.note(f"Another process is working on {len(runs)} of the runs. Waiting for it.")
            wait_for_others([run_path(self._out, run.run_id) for run in runs])

    def _run_share(self) -> None:
        """Does its own share, and then whatever no other worker has claimed, such as a killed one's."""
        worker = self._worker
        shares = divide(groups_of(self._plan.runs, worker.count), worker.count)
        for group, parts in shares[worker.number].items():
            self._run_group(group, parts)
        rest: Share = defaultdict(list)
        for share in shares[worker.number + 1 :] + shares[: worker.number]:
            pieces = [(group, part) for group, parts in share.items() for part in parts]
            for group, part in pieces[1:] if pieces and self._is_still_to_come(pieces[0][0]) else pieces:
                rest[group].append(part)
        for group, parts in rest.items():
            self._run_group(group, parts)

    def _is_still_to_come(self, group: Group) -> bool:
        """Tells whether the worker that begins with this group is sure to do its first part, which then waits for it.

        One in a cluster's queue may take hours, and one that has failed will not be back.
        """
        manifests = (read_manifest(run_path(self._out, run.run_id)) for run in group)
        return self._worker.on_machine > 1 and not any(map(self._worker.has_seen_fail, manifests))

    def _run_group(self, group: Group, parts: Sequence[int]) -> list[PlannedRun]:
        """Carries out what is free of these parts, and gives the runs that another process has yet to finish."""
        with ExitStack() as held:
            recorders = []
            for run in filter(self._left.__contains__, group):
                saved = open_run(run_path(self._out, run.run_id))
                if not (self._is_given_up(run, saved) or run.is_finished(saved)):
                    recorders.append(RunRecorder(run, saved, self._observer, self._worker, parts))
                    held.callback(recorders[-1].close)
            claimed = [recorder for recorder in recorders if recorder.claim_first()]
            if claimed:
                self._carry_out(claimed)
            self._failed |= {recorder.run for recorder in recorders if recorder.has_failed}
            return [recorder.run for recorder in recorders if recorder.is_open and recorder.had_company]

    def _is_given_up(self, run: PlannedRun, saved: SavedRun) -> bool:
        """A local model may have failed on one worker's GPU alone, whereas a server is the same for all."""
        return run in self._failed or (not saved.capabilities.has_logits and self._worker.has_seen_fail(saved.manifest))

    def _carry_out(self, recorders: Sequence[RunRecorder]) -> None:
        first = self._started + 1
        self._started += len(recorders)
        which = f"Run {first}" if len(recorders) == 1 else f"Runs {first}-{self._started}"
        name = self._labels[recorders[0].run.run_id]
        if len(recorders) > 1:
            name += f" and {len(recorders) - 1} more"
        provider = self._providers.of(recorders[0].run.spec.model)
        try:
            provider.run(recorders, self._plan, self._worker, f"{which}/{len(self._left)}: {name}")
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
