"""Which runs share batches."""

import math
from collections import defaultdict
from collections.abc import Sequence

from harness.cache.strategies.base import prefill_kind
from harness.runner.planner import PlannedRun
from harness.runner.run_ids import batch_identity
from harness.settings import ModelSettings

# A process holds a file open for each run of a group, and 256 files is a common limit.
LARGEST_GROUP = 128


def is_auto(run: PlannedRun) -> bool:
    """Tells whether a run's batch size is left to the harness.

    Streaming shows one answer at a time, and task=speed times a known batch, so there `auto` means 1.
    A server makes its own batches.
    """
    settings = run.settings
    is_alone = settings.runner.stream or settings.task.measures_speed or settings.model.server is not None
    return settings.runner.batch_size == "auto" and not is_alone


def batch_groups(runs: Sequence[PlannedRun], most: int = LARGEST_GROUP) -> list[list[PlannedRun]]:
    """Gives the runs that go through the engine together, with each model's groups next to one another."""
    by_model: dict[ModelSettings, dict[str, list[PlannedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_model[run.settings.model][_batch_key(run)].append(run)
    groups = []
    for by_key in by_model.values():
        for group in by_key.values():
            groups += _split_evenly(group, min(most, LARGEST_GROUP))
    return groups


def _batch_key(run: PlannedRun) -> str:
    """Gives a key that is equal for the runs of a model that may share batches."""
    if not is_auto(run):
        return run.run_id
    settings = run.effective
    kind = prefill_kind(run.settings.cache.retention())
    if kind:  # strategies of one kind share a prefill, whatever their keys
        settings = {key: value for key, value in settings.items() if not key.startswith("cache.")}
    return f"{batch_identity(settings, run.prompts_sha256, run.driver.template.source)} {kind}"


def _split_evenly(runs: list[PlannedRun], most: int) -> list[list[PlannedRun]]:
    parts = math.ceil(len(runs) / most)
    size = math.ceil(len(runs) / parts)
    return [runs[start : start + size] for start in range(0, len(runs), size)]
