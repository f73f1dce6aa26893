"""The layout of a results folder, and the locks that let processes share it."""

import datetime
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock

from harness.errors import InputError, writing

FORMAT_VERSION = 1

RUNS, PROMPTS = "runs", "prompts"
CONFIG, MANIFEST, JOURNAL, TEMPLATE = "config.yaml", "manifest.json", "journal.jsonl", "template.jinja"
TURNS_PARQUET, TURNS_CSV, TOKENS_PARQUET, SUMMARY_CSV = "turns.parquet", "turns.csv", "tokens.parquet", "summary.csv"
VERIFICATION, LAUNCHER_LOGS, SEARCH_RESULTS = "verification.json", "launcher", "optimization_results.yaml"
COMPARISON_CSV, PAIRED_TURNS_CSV, FOLLOWED = "comparison.csv", "paired_turns.csv", "followed.jsonl"
METRICS_CSV, RANKING_CSV, SCORES = "metrics.csv", "ranking.csv", "scores.json"
REPORT, FIGURES = "report.html", "figures"
_LOCK = ".harness.lock"
FIGURE_NAMES = (
    "metric_by_setting",
    *("quality_against_memory", "recall_by_distance", "loss_along_stream", "kl_along_stream", "time_along_stream"),
    *("memory_along_stream", "two_keys", "by_category", "by_turn", "kept_tokens"),
)
REPORT_FILES = (REPORT, *(f"{FIGURES}/{name}.{suffix}" for name in FIGURE_NAMES for suffix in ("pdf", "png", "csv")))
_REPLACED = (
    *(TURNS_PARQUET, TURNS_CSV, TOKENS_PARQUET, SUMMARY_CSV, COMPARISON_CSV, PAIRED_TURNS_CSV, METRICS_CSV),
    *(RANKING_CSV, VERIFICATION, SEARCH_RESULTS, *REPORT_FILES),
)


def require_usable(out: str | None) -> None:
    """Refuses a folder in which a sweep would overwrite something that is not its own."""
    if out is None:
        return
    path = Path(out).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"out={out} is a file. Name a folder.")
    if (path / JOURNAL).exists():
        raise InputError(f"out={out} is one run of a sweep. Name the sweep's folder, or a new one.")
    runs = path / RUNS
    if (path / _LOCK).exists() or any(runs.glob(f"*/{JOURNAL}")):
        return
    taken = [name for name in _REPLACED if os.path.lexists(path / name)]
    taken += [name for name in (PROMPTS, FIGURES, LAUNCHER_LOGS) if (path / name).is_file()]
    if runs.exists() and (not runs.is_dir() or any(runs.iterdir())):
        taken.append(RUNS)
    if taken and not (path / _LOCK).exists():  # another process may have begun since the first look
        raise InputError(f"out={out} holds {taken[0]} but no saved runs, and it would be overwritten. Name another.")


def claim_folder(out: str | None) -> Path:
    """Makes or opens the sweep's folder. Two processes that name none get a new one each."""
    try:
        if out is not None:
            require_usable(out)
            path = Path(out).expanduser()
            (path / RUNS).mkdir(parents=True, exist_ok=True)
        else:
            path = _dated_folder()
        with folder_lock(path):
            return path
    except OSError as error:
        raise InputError(
            f"{error.filename or out} cannot be made and locked: {error.strerror}. Name another folder by out=DIR."
        ) from error


def _dated_folder() -> Path:
    stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = Path("outputs", stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            (path / RUNS).mkdir(parents=True)
            break
        except FileExistsError:
            if not path.is_dir():
                raise
    return path


def sweep_folder(run: Path) -> Path | None:
    """None for a run that was taken out of its sweep's folder."""
    runs = run.resolve().parent
    return runs.parent if runs.name == RUNS else None


def folder_lock(out: Path) -> BaseFileLock:
    """Held to add runs or write the tables. The system releases a lock when its process dies."""
    return FileLock(out / _LOCK, preserve_lock_file=True)


def run_lock(run: Path) -> BaseFileLock:
    """Held to write a run's journal and manifest."""
    return FileLock(run / _LOCK, preserve_lock_file=True, poll_interval=0.25)


def scores_lock(run: Path) -> BaseFileLock:
    """Not the run's own, so that scores can be added while it goes on."""
    return FileLock(run / ".scores.lock", preserve_lock_file=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which then replaces `path` in one step, so that no reader sees half a file."""
    partial = path.with_name(f".{path.name}.partial")  # the locks leave each file one writer
    with writing(path):
        partial.unlink(missing_ok=True)  # a link of that name would lead elsewhere
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
