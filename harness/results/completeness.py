"""Says how much of a sweep has finished. Every planned run is saved before the first starts, so all are counted."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.store.saved_run import SavedRun
from harness.wording import counted


@dataclass(frozen=True)
class Completeness:
    total: int
    unfinished: tuple[SavedRun, ...]

    @property
    def is_complete(self) -> bool:
        return not self.unfinished

    @property
    def sentence(self) -> str:
        """A sentence such as "2 of 8 runs finished"."""
        return f"{self.total - len(self.unfinished):,} of {counted(self.total, 'run')} finished."


def completeness(runs: Sequence[SavedRun]) -> Completeness:
    return Completeness(len(runs), tuple(run for run in runs if not is_finished(run)))


def is_finished(run: SavedRun) -> bool:
    """Tells whether a run is done and has all its turns.

    The turns are counted too, since a power cut can take a journal's end and leave the status.
    """
    return run.is_done and len(run.turns) >= (run.manifest.planned_turns or 0)


def state_of(run: SavedRun) -> str:
    """Says how far a run has come, as in "stopped after 2 of 12 turns". It is empty for a finished run."""
    if is_finished(run):
        return ""
    status = run.manifest.status
    if status == "pending" and not run.turns:
        return "not started"
    if status == "failed" and not run.turns:
        return "failed"
    planned = run.manifest.planned_turns
    turns = counted(len(run.turns), "turn") if planned is None else f"{len(run.turns):,} of {counted(planned, 'turn')}"
    if status == "running":  # a killed process leaves this status too
        return f"running or killed, at {turns}"
    return f"{'failed' if status == 'failed' else 'stopped'} after {turns}"
