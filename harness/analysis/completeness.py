"""Says how much of a sweep has finished. Every planned run is saved before the first starts, so all are counted."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.alignment import unforced
from harness.analysis.baselines import Pair, find_pairs
from harness.store.layout import TEACHER_FORCED
from harness.store.saved_run import SavedRun
from harness.wording import counted


@dataclass(frozen=True)
class Completeness:
    total: int
    unfinished: tuple[SavedRun, ...]
    uncompared: tuple[SavedRun, ...]  # they have all their turns, and the sweep was stopped before it compared them

    @property
    def is_complete(self) -> bool:
        return not (self.unfinished or self.uncompared)

    @property
    def finished(self) -> int:
        return self.total - len(self.unfinished) - len(self.uncompared)

    @property
    def status(self) -> str:
        """Such as "2 of 8 runs finished"."""
        status = f"{self.finished:,} of {counted(self.total, 'run')} finished"
        return f"{status}, {len(self.uncompared):,} not yet compared" if self.uncompared else status

    @property
    def sentence(self) -> str:
        return f"{self.status}."


def completeness(runs: Sequence[SavedRun]) -> Completeness:
    waiting = (pair.run for pair in _planned_pairs(list(filter(is_finished, runs))) if unforced(pair))
    return Completeness(len(runs), tuple(run for run in runs if not is_finished(run)), tuple(waiting))


def completeness_by_status(runs: Sequence[SavedRun]) -> Completeness:
    """Reads no journal, and so misses one that has lost turns and a comparison that stopped halfway through a run."""
    pairs = _planned_pairs([run for run in runs if run.is_done])
    waiting = (pair.run for pair in pairs if pair.logits_can_differ and not (pair.run.path / TEACHER_FORCED).exists())
    return Completeness(len(runs), tuple(run for run in runs if not run.is_done), tuple(waiting))


def _planned_pairs(runs: Sequence[SavedRun]) -> list[Pair]:
    """Gives the pairs that their own sweep was to compare."""
    pairs = find_pairs([run for run in runs if run.spec.runner.compare])
    return [pair for pair in pairs if pair.run.path.parent == pair.baseline.path.parent]


def completed_share(runs: Sequence[SavedRun]) -> float:
    """Gives the share of their turns that neither overflowed nor failed."""
    turns = [turn for run in runs for turn in run.turns]
    return sum(turn.is_answered for turn in turns) / max(1, len(turns))


def completed_turns(runs: Sequence[SavedRun]) -> str:
    """Gives "8 of 16 turns"."""
    turns = [turn for run in runs for turn in run.turns]
    return f"{sum(turn.is_answered for turn in turns):,} of {counted(len(turns), 'turn')}"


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
