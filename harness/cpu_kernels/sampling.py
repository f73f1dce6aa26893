"""Gumbel-max sampling from one row of logits, without sorting the vocabulary."""

import numpy as np

from harness.cpu_kernels.jit import kernel
from harness.cpu_kernels.linear import Floats
from harness.cpu_kernels.pointwise import exp, total

_f = np.float32


@kernel()
def log_total(logits: Floats, highest: float) -> float:
    """Gives the logarithm of the sum of the exponentials."""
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
    """Rules out all tokens but those ranked above `token`, and gives their weight.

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
