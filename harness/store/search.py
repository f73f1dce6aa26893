"""Finds the sweeps below a folder, without opening any file."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.store.layout import is_run, runs_folder

# Folders that hold many files, and no results.
_SKIPPED = ("node_modules", "site-packages", "__pycache__")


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
