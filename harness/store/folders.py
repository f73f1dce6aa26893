"""Finds results folders, and makes or opens the one that `out` names without overwriting the user's own files."""

import datetime
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.errors import InputError, WriteError, named_place
from harness.store.layout import (
    CONTEXTS,
    DEFAULT_FOLDER,
    FIGURES,
    FOLDER_LOCK,
    JOURNAL,
    KEPT,
    LAUNCHER_LOGS,
    PROMPTS,
    REPLACED_FILES,
    folder_lock,
    is_run,
    runs_folder,
)

# Folders that hold many files, and no results.
_SKIPPED = ("node_modules", "site-packages", "__pycache__")


def require_usable(out: str | None) -> None:
    if out is None:
        return
    path = Path(out).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"out={out} is a file. Name a folder.")
    if (path / JOURNAL).exists():
        raise InputError(f"out={out} is one run of a sweep. Name the sweep's folder, or a new one.")
    runs = runs_folder(path)
    if (path / FOLDER_LOCK).exists() or any(runs.glob(f"*/{JOURNAL}")):
        return
    taken = [name for name in REPLACED_FILES if os.path.lexists(path / name)]
    taken += [name for name in (PROMPTS, CONTEXTS, KEPT, FIGURES, LAUNCHER_LOGS) if (path / name).is_file()]
    if runs.exists() and (not runs.is_dir() or any(runs.iterdir())):
        taken.append(runs.name)
    if taken and not (path / FOLDER_LOCK).exists():  # another process may have begun since the first look
        raise InputError(f"out={out} holds {taken[0]} but no saved runs, and it would be overwritten. Name another.")


def claim_folder(out: str | None) -> Path:
    """Makes or opens the sweep's folder. Two processes that name none get a new one each."""
    with named_place("Name another folder by out=DIR."):
        try:
            return _locked_once(out)
        except OSError as error:
            raise WriteError(f"{error.filename or out} cannot be made and locked: {error.strerror}.") from error


def _locked_once(out: str | None) -> Path:
    if out is not None:
        require_usable(out)
        path = Path(out).expanduser()
        runs_folder(path).mkdir(parents=True, exist_ok=True)
    else:
        path = _dated_folder()
    with folder_lock(path):
        return path


def _dated_folder() -> Path:
    stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = Path(DEFAULT_FOLDER, stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            runs_folder(path).mkdir(parents=True)
            break
        except FileExistsError:
            if not path.is_dir():
                raise
    return path


def find_sweeps(folder: Path) -> Iterator[Path]:
    """Yields each sweep at or below the folder, and each run that lies outside a sweep.

    A folder that cannot be read is yielded too, so that whoever opens it can name it.
    """
    waiting = [folder]
    seen = set()
    while waiting:
        path = waiting.pop()
        try:
            if path.resolve() in seen:  # links can lead in a circle
                continue
            seen.add(path.resolve())
            if is_run(path):
                yield path
                continue
            below = _subfolders(path)
            if runs_folder(path) in below and any(map(is_run, _subfolders(runs_folder(path)))):
                below.remove(runs_folder(path))
                yield path
        except OSError:
            yield path
            continue
        waiting += sorted(below, reverse=True)


def _subfolders(path: Path) -> list[Path]:
    found = []
    with os.scandir(path) as entries:
        for entry in entries:
            with suppress(OSError):  # a link that leads to itself
                if entry.is_dir() and not entry.name.startswith(".") and entry.name not in _SKIPPED:
                    found.append(Path(entry.path))
    return found
