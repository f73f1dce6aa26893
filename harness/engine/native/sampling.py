"""Chooses tokens on a CPU, where sorting a vocabulary would take a fifth of a small model's step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from harness.cpu_kernels.linear import Floats
from harness.cpu_kernels.pointwise import total
from harness.cpu_kernels.sampling import keep_ahead, log_total, weigh_tokens
from harness.engine.sampling import Choice, Sampler, constrain, guard, gumbel_noise, warp
from harness.engine.sampling.filters import has_other_filters


def compile_kernels() -> None:
    row = np.ones(2, np.float32)
    log_total(row, 1.0)
    total(row)
    keep_ahead(row, *weigh_tokens(row, 1.0, 1.0, 0.0, 0.0, row), 0)


def choose_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[Choice]:
    """Does what `harness.engine.sampling.choose_tokens` does, without sorting the vocabulary."""
    rows = logits.contiguous().numpy()
    highest = rows.max(axis=1)
    is_finite = np.isfinite(highest) & np.isfinite(rows.min(axis=1))
    constrained = constrain(samplers, logits if is_finite.all() else guard(logits)).contiguous().numpy()
    choices = []
    for row, sampler in enumerate(samplers):
        token_id = _pick(sampler, constrained[row])
        nll = None
        if token_id is not None and is_finite[row]:
            nll = log_total(rows[row], float(highest[row])) - float(rows[row, token_id])
        choices.append(Choice(token_id, nll, bool(is_finite[row])))
    return choices


def _pick(sampler: Sampler, logits: Floats) -> int | None:
    """Samples one token.

    To spare a sort, it checks top_p only for the token that wins. If that is cut, the likelier tokens compete again.
    """
    settings = sampler.settings
    best = int(logits.argmax())
    if logits[best] == -math.inf:
        return None
    if not sampler.samples or not math.isfinite(logits[best]):
        return best
    if has_other_filters(sampler):  # the kernels know only top_k, top_p and min_p
        scores = torch.from_numpy(logits - logits[best])[None]
        return int((warp([sampler], scores) + gumbel_noise([sampler], len(logits), scores.device)).argmax())
    draws = sampler.random.exponentials(len(logits))
    top_k = settings.top_k
    lowest = float(np.partition(logits, -top_k)[-top_k]) if 0 < top_k < len(logits) else -math.inf
    weights, merits = weigh_tokens(
        logits, float(logits[best]), sampler.temperature, lowest, float(settings.min_p), draws
    )
    winner = int(merits.argmax())
    nucleus = settings.top_p * float(total(weights))
    while settings.top_p < 1 and keep_ahead(logits, weights, merits, winner) >= nucleus:
        winner = int(merits.argmax())
    return winner
