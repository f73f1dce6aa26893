"""Runs cells into one folder, in this process or through a launcher. The last model stays loaded between calls.

What needs torch is imported where it is used, since a server's runs do without it.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from harness.analysis.results import Results
from harness.commands.kept import store_featured
from harness.commands.verification.checks import check_runs
from harness.commands.verification.reuse import doubted_runs, require_extendable, require_repeatable, with_plans
from harness.commands.verification.verdicts import RunCheck
from harness.config.compose import Sweep
from harness.errors import OUTPUT_LOST
from harness.files.user_code import cause_of
from harness.runner.cells import Cell
from harness.runner.claiming import SweepRunner, add_runs
from harness.runner.observer import Observer
from harness.runner.plan import Plan
from harness.runner.planner import Planner
from harness.runner.provider import Providers
from harness.runner.recorder import Worker, failure_note
from harness.store.claims import wait_for_others
from harness.store.folders import claim_folder
from harness.store.layout import run_path
from harness.store.manifest import read_manifest
from harness.store.saved_run import SavedRun, list_runs


class Executor:
    def __init__(self, sweep: Sweep, observer: Observer) -> None:
        self._named_out = sweep.out
        self._plugins = sweep.plugins
        self._observer = observer
        self._providers = Providers(observer, runs_here=not sweep.plugins.is_remote)
        self._planner = Planner(self._providers)
        for cell in sweep.cells:
            self._providers.of(cell.model)  # imported now, so that the collector can pass over what that makes
        self.out: Path | None = None  # made once there is something to write

    def plan(self, cells: Sequence[Cell]) -> Plan:
        out = self.out or self._named_out
        return self._planner.plan(cells, list_runs(Path(out).expanduser()) if out else [])

    def check_at_load(self, plan: Plan) -> None:
        if not self._plugins.launches:
            self._providers.check(plan)

    def check_saved(self, cells: Sequence[Cell], plan: Plan, adds_turns: bool) -> None:
        """Refuses the folder if today's code does not repeat the runs that it would reuse or stand beside."""
        if adds_turns:
            require_extendable(plan)
        doubted = doubted_runs(plan, adds_turns)
        if not doubted:
            return
        if self._plugins.launches:  # the model may not fit here, and must leave the workers their memory
            from harness.commands.workers import replay_on_worker

            replay_on_worker(self.open_folder(), cells, adds_turns, self._plugins)
        else:
            from harness.providers.local.provider import model_slot

            models = model_slot(self._providers, doubted[0].spec.model)
            require_repeatable(with_plans(doubted, plan), models, self._observer, adds_turns)

    def open_folder(self) -> Path:
        self.out = self.out or claim_folder(self._named_out)
        return self.out

    def run(self, cells: Sequence[Cell], plan: Plan) -> Plan:
        """Carries out the plan, and gives it back with the ids under which the folder holds its runs."""
        out = self.open_folder()
        if not (self._plugins.launches and plan.unfinished()):
            plan = add_runs(out, cells, plan, self._planner)
            SweepRunner(out, plan, self._providers, self._observer, Worker()).run()
            return plan
        from harness.commands.workers import run_on_workers

        run_ids = run_on_workers(out, cells, plan, self._plugins, self._observer)
        self._relay_notes(out, run_ids)
        # A worker resolves `auto` on its own machine, which may give a run another id.
        renamed = {run_id: replace(run, run_id=run_id) for run, run_id in zip(plan.by_cell, run_ids, strict=True)}
        return Plan([renamed[run_id] for run_id in run_ids], plan.saved)

    def compare(
        self, cells: Sequence[Cell], plan: Plan, saved: Sequence[SavedRun], run_ids: Collection[str], sweep_s: float
    ) -> None:
        """Teacher-forces and times the runs against their baselines. The runs stand if that fails."""
        if not any(run.spec.model.capabilities.has_logits for run in plan.runs):
            return
        from harness.commands.workers import force_on_workers, forcing_workers
        from harness.providers.local.provider import model_slot
        from harness.providers.local.sides import SavedSides
        from harness.providers.local.teacher_forcing import TeacherForcingPass, waiting_pairs
        from harness.providers.local.timing_plan import Allowance

        out = self.open_folder()
        try:
            pairs = waiting_pairs(saved, run_ids)
            if not pairs:
                return
            count = forcing_workers(plan, pairs, self._plugins) if self._plugins.launches else 1
            if count > 1 or self._plugins.is_remote:
                force_on_workers(out, cells, pairs, Allowance(sweep_s), count, self._plugins, self._observer)
            else:
                models = model_slot(self._providers, pairs[0].run.spec.model)
                TeacherForcingPass(models, self._observer, SavedSides(plan.runs)).run(pairs, Allowance(sweep_s))
        except OUTPUT_LOST:
            raise
        except Exception as error:
            self._observer.note(f"Warning: the runs are saved, and their comparison failed. {cause_of(error)}")

    def store_kept(self, plan: Plan, results: Results, sweep_s: float) -> None:
        """Stores what the caches kept of the page's featured turns."""
        local = next((run for run in plan.runs if run.spec.model.capabilities.has_cache), None)
        if local is not None:
            from harness.providers.local.provider import model_slot
            from harness.providers.local.sides import SavedSides

            models = model_slot(self._providers, local.spec.model)
            may_load = not self._plugins.is_remote  # the model may not fit here
            store_featured(results, SavedSides(plan.runs), models, self._observer, sweep_s, may_load)

    def verify(self, cells: Sequence[Cell], plan: Plan) -> list[RunCheck]:
        self._observer.planned(0)
        self._observer.working_on("Comparing")
        if self._plugins.is_remote:  # a near tie is judged by the model, which may not fit here
            from harness.commands.workers import check_on_worker

            return check_on_worker(self.open_folder(), cells, self._plugins)
        return check_runs(self.open_folder(), cells, plan, self._providers)

    def _relay_notes(self, out: Path, run_ids: Sequence[str]) -> None:
        """Says what the workers had to say, once any process from another launch has let go of the runs."""
        paths = [run_path(out, run_id) for run_id in dict.fromkeys(run_ids)]
        wait_for_others(paths)
        for manifest in map(read_manifest, paths):
            for note in manifest.notes:
                self._observer.note(note)
            if manifest.status == "failed":
                self._observer.note(failure_note(manifest))


def resume_note(plan: Plan) -> str | None:
    if not any(run.run_id in plan.saved for run in plan.runs):
        return None
    left = plan.unfinished()
    if not left:
        return "The folder holds these runs already; nothing is left to do."
    total = sum(run.driver.turn_count for run in plan.runs)
    return f"Resuming: {len(left)} of {len(plan.runs)} runs and {sum(left.values())} of {total} turns are left."
