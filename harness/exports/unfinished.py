"""An export holds only finished runs, since the others' figures are partial. It says which runs it leaves out."""

from harness.errors import InputError
from harness.results.collection import Results
from harness.results.completeness import completeness, is_finished, state_of
from harness.results.swept import held_fixed
from harness.wording import counted, listed

_MOST_NAMED = 8


def require_finished(results: Results) -> None:
    if not any(map(is_finished, results.runs)):
        raise InputError(
            f"{results.path} holds no finished run, and unfinished runs are not exported. "
            f"To finish them: resume {results.path}"
        )


def left_out_notice(results: Results) -> str:
    """Gives the sentences that go with an export of these results. They are empty if every run has finished."""
    progress = completeness(results.runs)
    if progress.is_complete:
        return ""
    started = [run for run in progress.unfinished if run.manifest.status != "pending"][:_MOST_NAMED]
    names = [f"{results.labels[run.run_id]} ({state_of(run)})" for run in started]
    others = len(progress.unfinished) - len(started)
    if others:
        names.append(counted(others, "other run" if started else "run"))
    notice = f"{progress.sentence} This export leaves out {listed(names)}."
    # A ranking names the finished runs only by what tells them from one another.
    fixed = held_fixed([run.manifest for run in results.finished.runs], [run.manifest for run in results.runs])
    return f"{notice} Every finished run has {listed(fixed)}." if fixed else notice
