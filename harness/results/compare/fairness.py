"""The reasons for which a pair's figures may show something other than what is being compared."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from harness.results.compare.alignment import AlignedPair
from harness.results.compare.baselines import Pair, differing_keys


def comparison_caveats(pairs: Sequence[AlignedPair], labels: Mapping[str, str]) -> Iterator[str]:
    for aligned in pairs:
        pair = aligned.pair
        run = labels[pair.run.run_id]
        baseline = labels[pair.baseline.run_id]
        if pair.other_differences:
            yield f"{run} also differs from its baseline {baseline} in {', '.join(pair.other_differences)}."
        if not aligned.turns:
            yield f"{run} and its baseline {baseline} have no turn in common."
        if pair.logits_can_differ and any(turn.dropped_turns for turn in pair.baseline.turns):
            yield f"{baseline} dropped turns, and KL is measured on its shortened stream, not on all that {run} read."
        if pair.run.task.answers_prompts and aligned.tokens.past_context.any():
            yield (
                f"Past the trained context, the loss of {run} is on the answers of {baseline}. Those favour their "
                "author however broken they are, so judge quality there by task=score."
            )
    if any(aligned.pair.run.manifest.dtype != "float32" and not np.isnan(aligned.tokens.kl).all() for aligned in pairs):
        yield "In 16 bits, rounding alone gives some KL. Check a small one with model.dtype=float32."
    waiting = sum(aligned.awaits_forcing and not aligned.pair.has_failed for aligned in pairs)
    if waiting:
        yield f"KL, agreement and loss are missing for {waiting} of the compared runs. The command `compare` adds them."


def why_untimed(pairs: Sequence[Pair]) -> list[str]:
    """Gives each reason for which a pair that decodes has no speed ratio."""
    reasons = (why_speeds_differ(pair) for pair in pairs if not pair.run.task.scores_text)
    return list(dict.fromkeys(filter(None, reasons)))


def why_speeds_differ(pair: Pair) -> str | None:
    """Gives a reason, other than what is compared, for which two runs' speeds may differ."""
    run = pair.run
    baseline = pair.baseline
    keys = differing_keys(run, baseline)
    if run.shared_batches or baseline.shared_batches:
        return "shared batches"
    if "runner.batch_size" in keys or run.manifest.batch_limit != baseline.manifest.batch_limit:
        return "other batch sizes"
    if run.used_prefix_cache != baseline.used_prefix_cache and max(run.largest_batch, baseline.largest_batch) > 1:
        return "other work in the batch"
    kernels_differ = (run.manifest.attention == "native") != (baseline.manifest.attention == "native")
    if kernels_differ and not {"model.attention", "model.kernels"}.intersection(keys):
        return "other attention kernels (see model.attention=eager)"
    processes = [*run.manifest.processes, *baseline.manifest.processes]
    machines = [process.environment | {"platform": None, "memory_bytes": None} for process in processes]
    if any(machine != machines[0] for machine in machines) or len({process.device for process in processes}) > 1:
        return "other hardware or versions"
    return "a shared machine" if any(process.workers_on_machine > 1 for process in processes) else None
