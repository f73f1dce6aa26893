"""The locks that let processes share a results folder. The system releases a lock when its process dies."""

from pathlib import Path

from filelock import BaseFileLock, FileLock

from harness.store.layout import FOLDER_LOCK


def folder_lock(out: Path) -> BaseFileLock:
    """Gives the lock that is held to add runs or to write the tables."""
    return FileLock(out / FOLDER_LOCK, preserve_lock_file=True)


def run_lock(run: Path) -> BaseFileLock:
    """Gives the lock that is held to write a run's journal and manifest."""
    return FileLock(run / FOLDER_LOCK, preserve_lock_file=True, poll_interval=0.25)


def scores_lock(run: Path) -> BaseFileLock:
    """Gives the lock of a run's scores. It is a second lock so that scores can be added while the run goes on."""
    return FileLock(run / ".scores.lock", preserve_lock_file=True)


def verdicts_lock(run: Path) -> BaseFileLock:
    """Gives the lock that is held while a run is judged, so that two processes do not pay for the same verdict."""
    return FileLock(run / ".verdicts.lock", preserve_lock_file=True)
