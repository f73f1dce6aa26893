"""A lock that threads take in turn."""

import threading


class TurnLock:
    """A fair, re-entrant lock.

    A plain one would go straight back to the thread that let go of it, and a long answer would starve the rest.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._gate = threading.RLock()

    def __enter__(self) -> None:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            self._lock.acquire()
            return
        with self._gate:  # held by whoever is next
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
