"""Decides whether rounding explains the tokens in which a rerun differs. It asks the model."""

import math
from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from harness.engine.loaded_model import ModelSlot
from harness.planning.planner import PlannedRun
from harness.store.saved_run import SavedRun
from harness.verification.differences import Difference
from harness.verification.near_ties import Mismatch
from harness.verification.replay import replay
from harness.verification.verdicts import RunCheck

_TOKENS_SHOWN = 10


def check_tokens(
    check: RunCheck,
    run: PlannedRun,
    stored: SavedRun,
    fresh: SavedRun,
    divergences: Sequence[Difference],
    models: ModelSlot,
) -> RunCheck:
    tokenizer = run.checkpoint.tokenizer
    for divergence in divergences:
        # Rounding cannot reach a prompt, the text of equal tokens, or tokens that were given.
        if divergence.part != "response" or run.settings.task.measures_speed:
            return replace(check, verdict="different", first_difference=_describe(divergence, None, tokenizer))

    replays = replay(run, models.get(run.checkpoint), stored, fresh, divergences, check.tolerance)
    ties = [mismatch for conversation in replays for mismatch in conversation.ties]
    check = replace(check, near_ties=len(ties), widest_gap=max((mismatch.gap for mismatch in ties), default=0.0))
    for conversation in replays:
        failure = conversation.failure()
        if failure:
            return replace(check, verdict="different", first_difference=_describe(*failure, tokenizer))
    first = _describe(divergences[0], next(iter(replays[0].ties), None), tokenizer)
    return replace(check, verdict="equal up to near ties", first_difference=first)


def _describe(difference: Difference, mismatch: Mismatch | None, tokenizer: PreTrainedTokenizerBase) -> str:
    stored = difference.stored
    fresh = difference.fresh
    index = difference.index
    if index is None:
        name = {"prompt": "prompt", "response text": "response"}.get(difference.part, "finish_reason")
        return f"{stored.key}: the {difference.part} was {getattr(stored, name)!r}, now {getattr(fresh, name)!r}."

    def text(ids: Sequence[int]) -> str:
        known = all(isinstance(token_id, int) and 0 <= token_id < len(tokenizer) for token_id in ids)
        return repr(tokenizer.decode(list(ids))) if known else "(no such token)"

    def token(ids: Sequence[int]) -> str:
        return f"{ids[0]} {text(ids[:1])}" if ids else "the end"

    in_response = difference.part == "response"
    stored_ids = stored.response_ids if in_response else stored.added_ids
    fresh_ids = fresh.response_ids if in_response else fresh.added_ids
    position = index + (stored.context_tokens if in_response else stored.kept_tokens)
    now = fresh_ids[index:]
    if not now and mismatch and mismatch.chosen is not None:
        now = [mismatch.chosen]
    lines = [f"{stored.key}, token {index} of the {difference.part} (position {position})"]
    before = stored_ids[max(0, index - _TOKENS_SHOWN) : index]
    if before:
        lines.append(f"after {text(before)}")
    lines.append(f"stored {token(stored_ids[index:])}, now {token(now)}")
    if mismatch is not None and math.isfinite(mismatch.gap):
        lines[-1] += f"; the gap is {mismatch.gap:.2g} in logits"
    elif mismatch is not None:
        lines[-1] += "; the sampling settings rule one of them out"
    return "\n".join(lines)
