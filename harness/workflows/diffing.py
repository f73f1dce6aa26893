"""`diff`: opens the two runs that the user named."""

import shlex
from pathlib import Path

from harness.errors import InputError
from harness.results.collection import Results
from harness.results.labels import run_labels
from harness.results.run_diff import RunDiff, diff_runs
from harness.store.layout import run_of_config
from harness.workflows.listing import require_results

_MOST_OFFERED = 30


def diff(a: Path, b: Path) -> RunDiff:
    return diff_runs(Results(_one_run(a), _one_run(b)))


def _one_run(path: Path) -> Path:
    """Takes a run's folder, its saved config, or a sweep that has one run."""
    runs = require_results(run_of_config(path) or path, "diff")
    if len(runs) == 1:
        return runs[0].path
    labels = run_labels([run.manifest for run in runs])
    lines = [f"diff compares two runs, and {path} holds {len(runs):,}. Name one of them:"]
    lines += [f"  {shlex.quote(str(run.path))}  {label}" for run, label in zip(runs, labels, strict=True)]
    if len(runs) > _MOST_OFFERED:
        lines[1 + _MOST_OFFERED :] = [f"  and {len(runs) - _MOST_OFFERED:,} more, whose ids are in its summary.csv"]
    raise InputError("\n".join(lines))
