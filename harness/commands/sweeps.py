"""Takes a composed sweep to its results, for the command line and for Python alike."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from harness.analysis.results import Results
from harness.analysis.table_files import write_tables
from harness.analysis.turn_metrics import apply_metrics, runs_to_score
from harness.commands.dry_run import print_outline
from harness.commands.executor import Executor, resume_note
from harness.commands.search import Searcher, describe
from harness.commands.verification.checks import require_verifiable
from harness.commands.verification.verdicts import Verification, save_verification
from harness.config.compose import Arguments, Sweep, compose_rerun
from harness.errors import InputError, RunError, WriteError, writing
from harness.files.user_code import cause_of
from harness.metrics.requested import RequestedMetric
from harness.python_gc import freeze_imports
from harness.runner.cells import Cell, CellReader, requested_metrics, require_objective
from harness.runner.disk import DiskNeed
from harness.runner.mending import mend_contexts
from harness.runner.notices import environment_notices, plan_notices
from harness.runner.plan import Plan, PlannedRun
from harness.schema import replaced
from harness.store.folders import require_usable
from harness.store.layout import is_run, run_of_config, sweep_folder
from harness.store.saved_run import SavedRun, list_runs, require_runs
from harness.views.page.writing import remove_report, write_report
from harness.views.terminal.progress import TerminalObserver

Purpose = Literal["run", "resume", "verify"]


@dataclass(frozen=True)
class Outcome:
    results: Results  # of the whole folder, which may hold the runs of earlier commands too
    run_ids: frozenset[str]  # of this command
    verification: Verification | None = None
    best_trials: Sequence[str] = ()
    is_scored: bool = True  # by every metric that was asked for

    @property
    def succeeded(self) -> bool:
        if self.verification is not None:  # a failure that the saved run did not have makes it different
            return self.is_scored and self.verification.verdict != "different"
        summary = self.results.summary
        statuses = summary.loc[summary["run_id"].isin(self.run_ids), "status"]
        return bool((statuses == "done").all()) and self.is_scored


def saved_sweep(path: Path, arguments: Arguments, in_place: bool) -> Sweep:
    """Composes the runs of a results folder, or one of them, to be repeated elsewhere or finished `in_place`."""
    path = path.expanduser()
    path = run_of_config(path) or path
    if path.is_file():
        raise InputError(
            f"{path} is a file outside a run's folder, so there are no saved tokens to resume or verify. "
            f"Name a results folder, or run the file by --config {path}"
        )
    runs = require_runs(path)
    home = sweep_folder(path) if is_run(path) else path
    configs = [run.config_file.absolute() for run in runs]
    sweep = compose_rerun(configs, arguments)
    if in_place:
        if home is None:
            raise InputError(f"{path} has been taken out of its sweep's folder. rerun repeats it in a new one.")
        if sweep.out is not None:
            raise InputError(f"resume goes on in {home}, so out would have no effect. rerun writes another folder.")
        return dataclasses.replace(sweep, cells=tuple(replaced(cell, out=str(home)) for cell in sweep.cells))
    if sweep.out and home and Path(sweep.out).expanduser().resolve() == home.resolve():
        raise InputError(f"A rerun goes into a new folder. To finish the runs where they are: resume {home}")
    words = arguments.as_words()
    return sweep if words is None else dataclasses.replace(sweep, command=("rerun", str(path), *words))


@dataclass(frozen=True)
class _Prepared:
    """A sweep that has passed every check that needs no weights."""

    observer: TerminalObserver
    reader: CellReader
    cells: list[Cell]
    metrics: list[RequestedMetric]
    executor: Executor
    plan: Plan
    left: Mapping[PlannedRun, int]  # the turns that each run lacked as the command began
    started: float  # by time.monotonic


def execute(sweep: Sweep, how_to_go_on: Callable[[Path], str], purpose: Purpose = "run") -> Outcome:
    with _prepare(sweep) as prepared:
        observer = prepared.observer
        executor = prepared.executor
        _begin(sweep, prepared, purpose)
        try:
            outcome = _carry_out(sweep, prepared, purpose)
        except (KeyboardInterrupt, SystemExit, OSError, MemoryError, RunError):
            if executor.out is not None:
                _wind_up(executor.out, observer, sweep.plugins.is_remote)
                observer.command("To go on:", how_to_go_on(executor.out))
            raise
        for caveat in outcome.results.caveats_to_print(sweep.is_verbose):
            observer.note(f"Warning: {caveat}")
    return outcome


def preview(sweep: Sweep) -> Plan:
    """Checks everything that needs no weights, and writes nothing."""
    with _prepare(sweep, print_outline) as prepared:
        return prepared.plan


@contextmanager
def _prepare(sweep: Sweep, outline: Callable[[Sequence[Cell]], None] | None = None) -> Iterator[_Prepared]:
    started = time.monotonic()
    require_usable(sweep.out)
    reader = CellReader(sweep)
    cells = reader.cells()
    metrics = requested_metrics(cells, sweep, reader.notes.setdefault)
    require_objective(sweep, cells, metrics)
    if outline is not None:
        outline(cells)
    with TerminalObserver() as observer:
        for note in reader.notes:
            observer.note(note)
        observer.working_on("Preparing")

        executor = Executor(sweep, observer)
        freeze_imports()
        plan = executor.plan(cells)
        for note in plan_notices(plan, cells, sweep):
            observer.note(note)
        if not sweep.plugins.launches:
            for note in environment_notices(plan):
                observer.note(note)
        yield _Prepared(observer, reader, cells, metrics, executor, plan, plan.unfinished(), started)


def _begin(sweep: Sweep, prepared: _Prepared, purpose: Purpose) -> None:
    """Makes the last checks that can still refuse the command as bad input."""

    plan = prepared.plan
    if purpose == "verify":
        require_verifiable(prepared.cells, plan)
    if purpose == "resume" and not {run.run_id for run in plan.runs} <= plan.saved.keys():
        raise InputError("resume finishes runs as they were saved, and these overrides make others. Use rerun.")
    DiskNeed.of(plan, sweep).check(prepared.observer.note)
    mend_contexts(plan, prepared.observer.note)
    prepared.executor.check_saved(prepared.cells, plan, adds_turns=bool(sweep.search or plan.unfinished()))
    note = resume_note(plan) if sweep.search is None else None
    if note:
        prepared.observer.note(note)
    prepared.executor.check_at_load(plan)
    if purpose == "verify":
        save_verification(prepared.executor.open_folder(), None)


def _carry_out(sweep: Sweep, prepared: _Prepared, purpose: Purpose) -> Outcome:
    """Runs, scores, compares, writes the tables, and verifies."""

    observer = prepared.observer
    executor = prepared.executor
    plan = prepared.plan
    best_trials = []
    out = executor.open_folder()
    with writing(out):
        remove_report(out)  # before the runs change, since a killed process cannot do it later
    if sweep.search is not None:
        searcher = Searcher(sweep, prepared.reader, executor, observer, prepared.metrics)
        best_trials = [describe(trial) for trial in searcher.run()]
        run_ids = searcher.run_ids
    else:
        plan = executor.run(prepared.cells, plan)
        run_ids = [run.run_id for run in plan.runs]
    is_scored = _score(prepared.metrics, out, run_ids, observer)
    saved = list_runs(out)
    if any(cell.runner.compare for cell in sweep.cells):
        executor.compare(prepared.cells, plan, saved, run_ids, _seconds_so_far(prepared, saved))

    observer.planned(0)
    report = partial(_report, prepared, plan) if any(cell.runner.report for cell in sweep.cells) else _no_report
    results = write_tables(out, write_more=report, opened=saved)
    verification = None
    if purpose == "verify":
        verification = Verification(executor.verify(prepared.cells, plan), results)
        save_verification(results.path, verification)
    return Outcome(results, frozenset(run_ids), verification, best_trials, is_scored)


def _seconds_so_far(prepared: _Prepared, saved: Sequence[SavedRun]) -> float:
    """This command's time, and that of the turns which earlier commands made of its runs."""
    before = {run.run_id: run.driver.turn_count - prepared.left.get(run, 0) for run in prepared.plan.runs}
    resumed = (run for run in saved if before.get(run.run_id) and run.turns)
    earlier_s = sum((run.step_seconds or 0) * before[run.run_id] / len(run.turns) for run in resumed)
    return time.monotonic() - prepared.started + earlier_s


def _score(metrics: Sequence[RequestedMetric], out: Path, run_ids: Sequence[str], observer: TerminalObserver) -> bool:
    """Tells whether every metric was computed. One that fails spares the runs and the other metrics."""
    is_scored = True
    saved = list_runs(out) if metrics else []
    for metric in reversed(metrics):  # the last to be stored comes first
        observer.working_on(f"Computing {metric.name}")
        try:
            apply_metrics([metric], runs_to_score(metric, saved, run_ids))
        except WriteError:
            raise
        except RunError as error:
            observer.note(f"Error: {error}\nThe runs are saved. Once it is mended, `report {out} metrics=...` adds it.")
            is_scored = False
    return is_scored


def _report(prepared: _Prepared, plan: Plan, results: Results) -> None:
    observer = prepared.observer
    prepared.executor.store_kept(plan, results, _seconds_so_far(prepared, results.runs))
    observer.working_on("Writing the report")
    try:
        write_report(results)
    except Exception as error:  # the runs and their tables stand without it
        observer.note(f"Warning: the tables are saved, and the report failed. {cause_of(error)}")


def _no_report(results: Results) -> None:
    """Deletes any page that another process has written meanwhile, since it lacks this one's runs."""
    remove_report(results.path)


def _wind_up(out: Path, observer: TerminalObserver, is_remote: bool) -> None:
    remarks = ["Submitted jobs go on until scancel ends them."] if is_remote else []
    try:
        if list_runs(out):
            write_tables(out, write_more=_no_report)
    except (WriteError, MemoryError):
        remarks.append("Its tables are not up to date.")
    # The path gets no full stop where it comes last, so that it can be copied.
    message = f"Stopped early. The finished turns are in {out}"
    observer.note(f"{message}. {' '.join(remarks)}" if remarks else message)
