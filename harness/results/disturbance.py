"""How much other programs disturbed a run's own times."""

from harness.store.saved_run import SavedRun

_NOTABLE_SHARE = 0.05
# Any process loses a few of the scheduler's time slices.
_NOTABLE_S = 0.1


def disturbed_share(run: SavedRun) -> float | None:
    """Gives the share of the run's time that it spent waiting for a core."""
    watched_s = sum(attempt.watched_s or 0 for attempt in run.manifest.attempts)
    return _disturbed_s(run) / watched_s if watched_s else None


def disturbance_of(run: SavedRun) -> str | None:
    """Says what disturbed the run, if anything did enough to matter."""
    share = disturbed_share(run) or 0
    if share >= _NOTABLE_SHARE and _disturbed_s(run) >= _NOTABLE_S:
        return f"it waited for a core during {share:.0%} of its time"
    foreign_bytes = max((attempt.foreign_gpu_bytes for attempt in run.manifest.attempts), default=0)
    if foreign_bytes:
        return f"other processes held about {foreign_bytes / 1e9:.0f} GB of its GPU"
    return None


def _disturbed_s(run: SavedRun) -> float:
    return sum(attempt.disturbed_s or 0 for attempt in run.manifest.attempts)
