"""Which process is answering which of a run's conversations.

A claim is a file that lists them, and it holds as long as its process holds the lock beside it. So a killed process
leaves nothing that has to expire. Use a `Claim` only under the run's lock.
"""

import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from harness.errors import writing
from harness.store.layout import run_lock
from harness.store.parsing import read_stored

_PREFIX = ".claim-"
_POLL_S = 0.25


class Claim:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._lock_file = run / f"{_PREFIX}{uuid.uuid4().hex}.lock"
        self._lock = _lock_of(self._lock_file)

    def hold(self, conversations: Iterable[int]) -> None:
        with writing(self._run):
            if not self._lock.is_locked:
                self._lock.acquire()
            _list_of(self._lock_file).write_text(" ".join(map(str, conversations)))

    def release(self) -> None:
        self._lock.release()
        _delete(self._lock_file)

    def of_others(self) -> list[list[int]]:
        """The conversations of each other process that is working on the run. It deletes the claims of dead ones."""
        claims = []
        for lock_file in self._run.glob(f"{_PREFIX}*.lock"):
            if lock_file == self._lock_file:
                continue
            if _is_held(lock_file):
                claims.append(list(map(int, read_stored(_list_of(lock_file)).split())))
            else:
                _delete(lock_file)
        return claims


def wait_for_others(runs: Iterable[Path]) -> None:
    """Returns once no process is working on these runs. It takes their locks itself."""
    for run in runs:
        while True:
            with run_lock(run):
                if not Claim(run).of_others():
                    break
            time.sleep(_POLL_S)


def _is_held(lock_file: Path) -> bool:
    with writing(lock_file):
        try:
            with _lock_of(lock_file).acquire(blocking=False):
                return False
        except Timeout:  # which is an OSError
            return True


def _lock_of(lock_file: Path) -> BaseFileLock:
    return FileLock(lock_file, preserve_lock_file=True)


def _list_of(lock_file: Path) -> Path:
    return lock_file.with_suffix(".txt")


def _delete(lock_file: Path) -> None:
    with writing(lock_file):
        _list_of(lock_file).unlink(missing_ok=True)
        lock_file.unlink(missing_ok=True)
