"""Runs cells into one folder, in this process or through a launcher. The last model stays loaded between calls."""

from collections.abc import Collection, Sequence
from pathlib import Path

from harness.config.compose import Sweep
from harness.engine.loaded_model import ModelSlot
from harness.errors import OUTPUT_LOST, cause_of
from harness.planning.cells import Cell
from harness.planning.planner import Plan, Planner
from harness.runner.baseline_pass import Follower, waiting_pairs
from harness.runner.claiming import SweepRunner, Worker, enter, refuse_at_load
from harness.runner.observer import Observer
from harness.runner.recorder import failure_note, unfinished
from harness.store.layout import RUNS, claim_folder, run_lock
from harness.store.saved_run import list_runs, read_manifest
from harness.verify.checks import check_runs
from harness.verify.verdicts import RunCheck
from harness.workflows.workers import check_on_worker, follow_on_worker, run_on_workers


class Dispatcher:
    def __init__(self, sweep: Sweep, observer: Observer) -> None:
        self._named_out, self._plugins, self._observer = sweep.out, sweep.plugins, observer
        self._planner = Planner(observer, runs_here=not sweep.plugins.is_remote)
        self._models = ModelSlot(observer.working_on)
        self.out: Path | None = None  # made once there is something to write

    def plan(self, cells: Sequence[Cell]) -> Plan:
        out = self.out or self._named_out
        return self._planner.plan(cells, list_runs(Path(out).expanduser()) if out else [])

    def check_at_load(self, plan: Plan) -> None:
        if not self._plugins.launches:
            refuse_at_load(plan, self._models)

    def open_folder(self) -> Path:
        self.out = self.out or claim_folder(self._named_out)
        return self.out

    def run(self, cells: Sequence[Cell], plan: Plan) -> list[str]:
        """Gives each cell's run_id."""
        out = self.open_folder()
        if self._plugins.launches and (left := unfinished(plan)):
            run_ids = run_on_workers(out, cells, left, self._plugins, self._observer)
            self._relay(out, run_ids)
            return run_ids
        plan = enter(out, cells, plan, self._planner)
        SweepRunner(out, plan, self._models, self._observer, Worker()).run()
        return [run.run_id for run in plan.by_cell]

    def compare(self, cells: Sequence[Cell], run_ids: Collection[str]) -> None:
        """The runs stand whatever happens here, so a failure is only reported."""
        out = self.open_folder()
        try:
            if not (pairs := waiting_pairs(out, run_ids)):
                return None
            if self._plugins.is_remote:
                return follow_on_worker(out, cells, run_ids, self._plugins)
            Follower(self._models, self._observer, self.plan(cells).runs).follow(pairs)
        except OUTPUT_LOST:
            raise
        except Exception as error:
            self._observer.note(f"Warning: the runs are saved, and their comparison failed. {cause_of(error)}")

    def verify(self, cells: Sequence[Cell]) -> list[RunCheck]:
        self._observer.planned(0)
        self._observer.working_on("Comparing")
        if self._plugins.is_remote:  # a near tie is judged by the model, which may not fit here
            return check_on_worker(self.open_folder(), cells, self._plugins)
        return check_runs(self.open_folder(), cells, self.plan(cells), self._models)

    def _relay(self, out: Path, run_ids: Sequence[str]) -> None:
        """Says what the workers had to say, once any process from another launch has let go of the runs."""
        for run in (out / RUNS / run_id for run_id in dict.fromkeys(run_ids)):
            with run_lock(run):
                manifest = read_manifest(run)
            for note in manifest["notes"]:
                self._observer.note(note)
            if manifest["status"] == "failed":
                self._observer.note(failure_note(manifest))


def resume_note(plan: Plan) -> str | None:
    if not any(run.run_id in plan.saved for run in plan.runs):
        return None
    left = unfinished(plan)
    if not left:
        return "The folder holds these runs already; nothing is left to do."
    turns = sum(left.values())
    total = sum(run.task.turn_count for run in plan.runs)
    return f"Resuming: {len(left)} of {len(plan.runs)} runs and {turns} of {total} turns are left."
