"""`list`: the sweeps below a folder, from their manifests and their saved findings."""

import datetime
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from harness.analysis.columns import Row
from harness.analysis.labels import held_fixed, swept_values
from harness.analysis.results import Completeness, Results, completeness_by_status
from harness.errors import InputError, WriteError, first_line
from harness.store.derived import read_finding, write_finding
from harness.store.folders import find_sweeps
from harness.store.layout import JOURNAL, MANIFEST, is_run
from harness.store.parsing import DAMAGE
from harness.store.saved_run import SavedRun, list_runs, require_runs
from harness.views.headline import headline
from harness.wording import counted, with_brackets

_COLUMNS = {
    "path": "str",
    "when": "datetime64[s, UTC]",
    "model": "str",
    "task": "str",
    "swept": "str",
    "runs": "Int64",
    "finished": "Int64",
    "status": "str",
    "finding": "str",
    "problem": "str",
}
_USUAL_FOLDER = Path("outputs")
_MOST_VALUES = 8
_MOST_POINTED_TO = 10
# A finding that was not saved is computed from the journals, for the newest sweeps and within these limits.
_MOST_COMPUTED = 20
_MOST_JOURNAL_BYTES = 20_000_000


def default_folder() -> Path:
    return _USUAL_FOLDER if _USUAL_FOLDER.is_dir() else Path()


def list_sweeps(folder: Path) -> pd.DataFrame:
    """A row for each sweep, the newest last. A damaged one has a `problem`, and whatever else can be told."""
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder." if folder.exists() else f"There is no folder {folder}.")
    opened = [_open(path) for path in find_sweeps(folder)]
    opened.sort(key=lambda sweep: sweep[0]["when"].timestamp() if "when" in sweep[0] else 0)
    _add_missing_findings(opened[::-1])
    return pd.DataFrame([row for row, _ in opened], columns=list(_COLUMNS)).astype(_COLUMNS)


def save_finding(results: Results) -> None:
    """Saves the finding of a finished sweep for `list`, which can do without it."""
    is_one_sweep = results.sources == (results.path,) and not is_run(results.path)
    if not is_one_sweep or not results.completeness.is_complete:
        return
    with suppress(WriteError, *DAMAGE):
        write_finding(results.path, results.runs, headline(results))


def require_results(path: Path, command: str) -> list[SavedRun]:
    """A folder's runs. If it has none of its own, the error points to the sweeps below it."""
    below = list(find_sweeps(path)) if path.is_dir() and not list_runs(path) else []
    below = [sweep for sweep in below if sweep != path]
    if not below:
        return require_runs(path)
    which = "it" if len(below) == 1 else "one of them"
    sweeps = counted(len(below), "sweep")
    lines = [f"{path} holds no results of its own, but has {sweeps} below it. Give {command} {which}:"]
    lines += [f"  {shlex.quote(str(sweep))}" for sweep in below[-_MOST_POINTED_TO:]]
    if len(below) > _MOST_POINTED_TO:
        lines.append(f"  and {len(below) - _MOST_POINTED_TO:,} more")
    lines.append(f"To see what each one found: list {shlex.quote(str(path))}")
    raise InputError("\n".join(lines))


def _open(path: Path) -> tuple[Row, list[SavedRun]]:
    try:
        os.scandir(path).close()  # a search for runs would take a folder that it may not read for an empty one
        runs = require_runs(path)
        return _describe(path, runs), runs
    except (OSError, *DAMAGE) as error:
        return {"path": str(path), "status": "damaged", "problem": _problem(path, error)}, []


def _describe(path: Path, runs: Sequence[SavedRun]) -> Row:
    finding = read_finding(path, runs)
    swept = swept_values([run.manifest for run in runs])
    return {
        "path": str(path),
        "when": _start(runs),
        "model": ", ".join(dict.fromkeys(run.manifest.model for run in runs)),
        "task": ", ".join(dict.fromkeys(str(run.spec.task.kind) for run in runs)),
        "swept": " ".join(f"{key}={_joined(values)}" for key, values in swept.items()),
        "finding": finding,
        # A finding is saved only once all is complete.
        **_progress(runs, completeness_by_status(runs) if finding is None else Completeness(len(runs), (), ())),
    }


def _progress(runs: Sequence[SavedRun], progress: Completeness) -> Row:
    status = progress.status
    failed = sum(run.manifest.status == "failed" for run in runs)
    if failed:
        status += f", {failed:,} failed"
    return {"runs": len(runs), "finished": progress.finished, "status": status}


def _start(runs: Sequence[SavedRun]) -> datetime.datetime:
    """The time at which the first run started, or was planned if none has started."""
    starts = [datetime.datetime.fromisoformat(run.manifest.started) for run in runs if run.manifest.started]
    planned = datetime.datetime.fromtimestamp(int((runs[0].path / MANIFEST).stat().st_mtime))
    return min(start.astimezone(datetime.UTC) for start in starts or [planned])


def _joined(values: Sequence[str]) -> str:
    if len(values) > _MOST_VALUES:
        values = [*values[: _MOST_VALUES - 2], "…", values[-1]]
    return ",".join(values)


def _add_missing_findings(newest_first: Sequence[tuple[Row, Sequence[SavedRun]]]) -> None:
    missing = [(row, runs) for row, runs in newest_first if any(run.is_done for run in runs) and not row["finding"]]
    bytes_left = _MOST_JOURNAL_BYTES
    for row, runs in missing[:_MOST_COMPUTED]:
        try:
            size = sum((run.path / JOURNAL).stat().st_size for run in runs)
            if size <= bytes_left or len(newest_first) == 1:
                bytes_left -= size
                results = Results(Path(row["path"]))
                row |= _progress(runs, results.completeness)
                row["finding"] = _finding(results) if results.finished.runs else None
        except (OSError, *DAMAGE) as error:
            row |= {"status": "damaged", "problem": _problem(Path(row["path"]), error)}


def _finding(results: Results) -> str:
    if results.finished is results:
        return headline(results)
    fixed = held_fixed([run.manifest for run in results.finished.runs], [run.manifest for run in results.runs])
    return f"{with_brackets('From the finished runs alone', ' '.join(fixed))}: {headline(results.finished)}"


def _problem(path: Path, error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename or path} cannot be read: {error.strerror}."
    return f"{path} holds a run that cannot be read: {type(error).__name__}: {first_line(error)}"
