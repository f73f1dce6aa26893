"""Takes a composed sweep to its results, for the command line and for Python alike."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.config.compose import Arguments, Sweep, compose_rerun
from harness.errors import InputError, RunError, WriteError, cause_of
from harness.metrics.requested import AskedMetric
from harness.planning.cells import Cell, CellReader
from harness.planning.metric_checks import asked_metrics, require_objective
from harness.reporting import remove_report, write_report
from harness.results.collection import Results, write_tables
from harness.results.scores.user_metrics import apply_metrics
from harness.store.layout import CONFIG, RUNS, require_usable, sweep_folder
from harness.store.saved_run import is_run, list_runs, read_runs, require_runs
from harness.terminal.dry_run_settings import print_outline
from harness.terminal.progress import TerminalObserver
from harness.verify.verdicts import Verification, save_verification
from harness.workflows.garbage_collection import freeze_imports

if TYPE_CHECKING:
    from harness.planning.planner import Plan
    from harness.workflows.dispatch import Dispatcher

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
        summary = self.results.summary
        finished = (summary.loc[summary["run_id"].isin(self.run_ids), "status"] == "done").all()
        return (
            bool(finished)
            and self.is_scored
            and (self.verification is None or self.verification.verdict != "different")
        )


def saved_sweep(path: Path, arguments: Arguments, in_place: bool) -> Sweep:
    """The runs of a results folder, or one of them, to be repeated elsewhere or finished `in_place`."""
    path = path.expanduser()
    path = path.parent if path.name == CONFIG and is_run(path.parent) else path
    if path.is_file():
        raise InputError(
            f"{path} is a file outside a run's folder, so there are no saved tokens to resume or verify. "
            f"Name a results folder, or run the file by --config {path}"
        )
    runs = require_runs(path)
    home = sweep_folder(path) if is_run(path) else path
    configs = [run.path.absolute() / CONFIG for run in runs]
    sweep = compose_rerun(configs, arguments)
    if in_place:
        if home is None:
            raise InputError(f"{path} has been taken out of its sweep's folder. rerun repeats it in a new one.")
        if sweep.out is not None:
            raise InputError(f"resume goes on in {home}, so out would have no effect. rerun writes another folder.")
        return dataclasses.replace(
            sweep, cells=tuple(cell.model_copy(update={"out": str(home)}) for cell in sweep.cells)
        )
    if sweep.out and home and Path(sweep.out).expanduser().resolve() == home.resolve():
        raise InputError(f"A rerun goes into a new folder. To finish the runs where they are: resume {home}")
    return sweep


def execute(sweep: Sweep, how_to_go_on: Callable[[Path], str], purpose: Purpose = "run") -> Outcome:
    with _planned(sweep) as (observer, reader, cells, metrics, dispatcher, plan):
        from harness.verify.checks import require_verifiable
        from harness.workflows.dispatch import resume_note
        from harness.workflows.search import Searcher, describe

        if purpose == "verify":
            require_verifiable(cells, plan)
        if purpose == "resume" and not {run.run_id for run in plan.runs} <= plan.saved.keys():
            raise InputError("resume finishes runs as they were saved, and these overrides make others. Use rerun.")
        if sweep.search is None and (note := resume_note(plan)):
            observer.note(note)
        dispatcher.check_at_load(plan)
        if purpose == "verify":
            save_verification(dispatcher.open_folder(), None)
        best, verification, is_scored = [], None, True
        draw = partial(_report, observer) if any(cell.runner.report for cell in sweep.cells) else remove_report
        try:
            if sweep.search is not None:
                searcher = Searcher(sweep, reader, dispatcher, observer, metrics)
                best = [describe(trial) for trial in searcher.run()]
                run_ids = searcher.run_ids
            else:
                run_ids = dispatcher.run(cells, plan)
                is_scored = _score(metrics, dispatcher.open_folder(), run_ids, observer)
            if any(cell.runner.compare for cell in sweep.cells):
                dispatcher.compare(cells, run_ids)
            observer.planned(0)
            results = write_tables(dispatcher.open_folder(), write_more=draw)
            if purpose == "verify":
                verification = Verification(dispatcher.verify(cells), results)
                save_verification(results.path, verification)
        except (KeyboardInterrupt, SystemExit, OSError, MemoryError, RunError):
            if dispatcher.out is not None:
                _wind_up(dispatcher.out, observer, sweep.plugins.is_remote)
                observer.command("To go on:", how_to_go_on(dispatcher.out))
            raise
        for caveat in results.caveats:
            observer.note(f"Warning: {caveat}")
    return Outcome(results, frozenset(run_ids), verification, best, is_scored)


def _wind_up(out: Path, observer: TerminalObserver, is_remote: bool) -> None:
    more = " Submitted jobs go on until scancel ends them." * is_remote
    try:
        if list_runs(out):
            write_tables(out, write_more=remove_report)
    except (WriteError, MemoryError):
        more += " Its tables are not up to date."
    observer.note(f"Stopped early. The finished turns are in {out}{'.' * bool(more)}{more}")


def _score(metrics: Sequence[AskedMetric], out: Path, run_ids: Sequence[str], observer: TerminalObserver) -> bool:
    """A metric that fails spares the runs, and the other metrics."""
    is_scored = True
    for metric in reversed(metrics):  # the last to be stored comes first
        observer.working_on(f"Computing {metric.name}")
        try:
            apply_metrics([metric], (read_runs(out / RUNS / run_id)[0] for run_id in dict.fromkeys(run_ids)))
        except WriteError:
            raise
        except RunError as error:
            observer.note(f"Error: {error}\nThe runs are saved. Once it is mended, `report {out} metrics=...` adds it.")
            is_scored = False
    return is_scored


def _report(observer: TerminalObserver, results: Results) -> None:
    observer.working_on("Writing the report")
    try:
        write_report(results)
    except Exception as error:  # the runs and their tables stand without it
        observer.note(f"Warning: the tables are saved, and the report failed. {cause_of(error)}")


def preview(sweep: Sweep) -> "Plan":
    """Checks everything that needs no weights, and writes nothing."""
    with _planned(sweep, print_outline) as (*_, plan):
        return plan


@contextmanager
def _planned(
    sweep: Sweep, outline: Callable[[Sequence[Cell]], None] | None = None
) -> Iterator[tuple[TerminalObserver, CellReader, list[Cell], list[AskedMetric], "Dispatcher", "Plan"]]:
    require_usable(sweep.out)
    reader = CellReader(sweep)
    cells = reader.cells()
    metrics = asked_metrics(cells)
    require_objective(sweep, cells, metrics)
    if outline is not None:
        outline(cells)
    with TerminalObserver() as observer:
        for note in reader.notes:
            observer.note(note)
        observer.working_on("Preparing")
        # Imported after the quick checks, since torch takes seconds.
        from harness.planning.notices import note_new_environment, review
        from harness.workflows.dispatch import Dispatcher

        freeze_imports()
        dispatcher = Dispatcher(sweep, observer)
        plan = dispatcher.plan(cells)
        review(plan, cells, sweep, observer)
        if not sweep.plugins.launches:
            note_new_environment(plan, observer)
        yield observer, reader, cells, metrics, dispatcher, plan
