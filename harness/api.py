"""The Python interface."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from harness.config.sweep import Sweep, compose_sweep
from harness.errors import InputError
from harness.prompts import select_prompts
from harness.results.collection import Results, write_tables
from harness.results.folder import require_free
from harness.terminal.progress import TerminalObserver

__all__ = ["Results", "load", "run", "run_sweep"]


def run(overrides: Sequence[str] = ()) -> Results:
    """Runs what these command-line overrides describe; a sweep needs no `-m`.

    Bad input raises InputError. A run that fails does not raise: see `summary.status`.
    """
    if isinstance(overrides, str):
        raise InputError(f"harness.run takes a list of overrides, such as {overrides.split()}.")
    return run_sweep(compose_sweep(overrides))


def load(path: str | os.PathLike[str]) -> Results:
    """The results in a sweep's folder, or in one of its `runs/RUN_ID`."""
    return Results(Path(path).expanduser())


def run_sweep(sweep: Sweep) -> Results:
    require_free(sweep.cells[0].out)
    select = cache(select_prompts)
    prompts = [select(cell.prompts, cell.task.kind == "score") for cell in sweep.cells]

    with TerminalObserver() as observer:
        observer.working_on("Preparing")
        # Imported after the quick checks, since torch takes seconds.
        from harness.runner.plan import plan
        from harness.runner.sweep import SweepRunner

        runner = SweepRunner(plan(sweep, prompts, observer), observer)
        try:
            runner.run()
        except (KeyboardInterrupt, BrokenPipeError):
            if runner.out is not None:
                write_tables(Results(runner.out))
                observer.note(f"Stopped early. The finished turns are in {runner.out}")
            raise
        assert runner.out is not None
        results = Results(runner.out)
        write_tables(results)
        for caveat in results.caveats:
            observer.note(f"Warning: {caveat}")
    return results
