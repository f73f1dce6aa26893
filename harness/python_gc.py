"""Keeps Python's garbage collector from walking, again and again, the millions of objects that are no garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_owns_process = False


@contextmanager
def own_process() -> Iterator[None]:
    """Collects garbage rarely, for the command line.

    A Python caller's process is left as it is, since what is frozen is never collected.
    """
    claim_process()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.freeze()  # or Python would collect once more as it exits


def claim_process() -> None:
    """Marks this process as the command line or one of its workers, and not a Python caller's."""
    global _owns_process
    _owns_process = True


def owns_process() -> bool:
    return _owns_process


def freeze_imports() -> None:
    """Takes the objects made so far out of garbage collection. Call it before a model loads."""
    if _owns_process:
        gc.freeze()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Surrounds work that makes many objects and few reference cycles, such as reading a large folder's turns."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
