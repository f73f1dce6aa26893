"""The comparisons that a plan will make."""

from pathlib import Path

from harness.analysis.baselines import Pair, find_pairs
from harness.runner.description import initial_manifest
from harness.runner.plan import Plan
from harness.store.comparisons import count_predicted_turns
from harness.store.saved_run import SavedRun


def planned_pairs(plan: Plan) -> list[Pair]:
    """The pairs with a run of the plan that teacher forcing will compare. Their runs need not have begun."""
    compared = {run.run_id for run in plan.runs if run.spec.runner.compare}
    if not compared:
        return []
    new = [SavedRun(Path(run.run_id), initial_manifest(run, 0)) for run in plan.runs if run.run_id not in plan.saved]
    pairs = find_pairs([*plan.saved.values(), *new])
    return [pair for pair in pairs if compared & {pair.run.run_id, pair.baseline.run_id} and pair.logits_can_differ]


def turns_to_compare(plan: Plan) -> int:
    left = 0
    for pair in planned_pairs(plan):
        done = count_predicted_turns(pair.run.path) if pair.run.run_id in plan.saved else 0
        left += max(0, (pair.baseline.manifest.planned_turns or 0) - done)
    return left
