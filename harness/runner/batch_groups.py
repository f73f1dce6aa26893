"""Which runs share batches."""

import math
from collections import defaultdict
from collections.abc import Sequence

from harness.cache.strategies.base import prefill_kind
from harness.planning.planner import PlannedRun
from harness.planning.run_ids import batch_identity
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
        kind = prefill_kind(run.settings.cache.retention())
        settings = {key: value for key, value in run.effective.items() if not (kind and key.startswith("cache."))}
        key = f"{batch_identity(settings, run.prompts_sha256, run.driver.template.source)} {kind}"
        by_model[run.settings.model][key if is_auto(run) else run.run_id].append(run)
    groups = []
    for group in (group for by_key in by_model.values() for group in by_key.values()):
        size = math.ceil(len(group) / math.ceil(len(group) / min(most, LARGEST_GROUP)))
        groups += [group[start : start + size] for start in range(0, len(group), size)]
    return groups
