"""Chooses tokens on a CPU, where sorting a vocabulary would take a fifth of a small model's step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from harness.engine.cpu_kernels.jit import kernel
from harness.engine.cpu_kernels.linear import Floats, exp, total
from harness.engine.sampling import Choice, Sampler, constrain, guard, gumbel_noise, warp

_f = np.float32
# The keys that the kernels apply, and those that are no filters. A row that uses any other goes through `warp`,
# so a new rule is never passed over.
_KNOWN_KEYS = frozenset(
    (
        *("temperature", "top_k", "top_p", "min_p"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "suppress_tokens"),
        *("processors", "max_new_tokens", "min_new_tokens", "max_length", "stop", "samples", "from_checkpoint"),
        *("num_beams", "length_penalty", "early_stopping"),
    )
)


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


def compile_kernels() -> None:
    row = np.ones(2, np.float32)
    log_total(row, 1.0)
    total(row)
    keep_ahead(row, *weigh_tokens(row, 1.0, 1.0, 0.0, 0.0, row), 0)


def _pick(sampler: Sampler, logits: Floats) -> int | None:
    """Checks top_p only for the token that wins, to spare a sort. If that is cut, the likelier tokens compete again."""
    settings = sampler.settings
    best = int(logits.argmax())
    if logits[best] == -math.inf:
        return None
    if not sampler.samples or not math.isfinite(logits[best]):
        return best
    if not sampler.keys_in_use <= _KNOWN_KEYS:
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


@kernel()
def log_total(logits: Floats, highest: float) -> float:
    """Computes logsumexp."""
    weights = np.empty_like(logits)
    for token in range(len(logits)):
        weights[token] = exp(logits[token] - _f(highest))
    return float(highest + np.log(np.float64(total(weights))))


@kernel()
def weigh_tokens(
    logits: Floats, highest: float, temperature: float, lowest: float, min_p: float, draws: Floats
) -> tuple[Floats, Floats]:
    """Computes each token's weight, and its merit, which is the weight divided by the token's draw.

    A logit below `lowest` has a weight of 0, and a weight below `min_p` has a merit of 0.
    """
    weights = np.empty_like(logits)
    merits = np.empty_like(logits)
    for token in range(len(logits)):
        score = (logits[token] - _f(highest)) / _f(temperature)
        # Far smaller weights cannot win, and subnormal numbers are slow.
        weight = exp(score if score > _f(-70) else _f(-70))
        weights[token] = weight if (logits[token] >= _f(lowest)) & (score > _f(-70)) else _f(0)
    for token in range(len(logits)):
        merit = weights[token] / draws[token]
        merits[token] = merit if (weights[token] >= _f(min_p)) & (weights[token] > 0) else _f(0)
    return weights, merits


@kernel(reorders=True)
def keep_ahead(logits: Floats, weights: Floats, merits: Floats, token: int) -> float:
    """Rules out all tokens but those ranked above `token`, and returns their weight.

    Of equals, the later ranks higher. transformers' sort leaves their order open.
    """
    logit = logits[token]
    weight = _f(0)
    for other in range(len(logits)):
        is_ahead = (logits[other] > logit) | ((logits[other] == logit) & (other > token))
        other_weight = weights[other]
        merit = merits[other]
        weight += other_weight if is_ahead else _f(0)
        merits[other] = merit if is_ahead else _f(0)
    return float(weight)
