"""The reasons for which a pair's figures may show something other than what is being compared."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from harness.results.compare.alignment import AlignedPair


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
