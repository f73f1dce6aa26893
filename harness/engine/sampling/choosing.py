"""Chooses the next token of every row at once, on the device that has the logits."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness.engine.draws import exponentials
from harness.engine.sampling.constraints import constrain, guard
from harness.engine.sampling.filters import warp
from harness.engine.sampling.sampler import Choice, Sampler

ChooseTokens = Callable[[Sequence[Sampler], Tensor], list[Choice]]


def choose_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[Choice]:
    """Picks each row's token from float32 logits [rows, vocabulary], with one wait for the device.

    It samples by the Gumbel-max trick. Unlike a draw from the cumulative sum, rounding can change that only at a near
    tie.
    """
    scores = constrain(samplers, guard(logits))
    highest = scores.amax(dim=1, keepdim=True)
    if any(sampler.samples for sampler in samplers):
        scores = warp(samplers, scores - highest) + gumbel_noise(samplers, logits.shape[1], logits.device)
    token_ids = scores.argmax(dim=1, keepdim=True)
    losses = logits.logsumexp(dim=1, keepdim=True) - logits.gather(1, token_ids)
    columns = (token_ids, losses, highest, logits.isfinite().all(dim=1, keepdim=True))
    choices = []
    for token_id, nll, best, is_finite in torch.cat([column.float() for column in columns], dim=1).tolist():
        if best > -math.inf:
            choices.append(Choice(int(token_id), nll if is_finite else None, bool(is_finite)))
        else:
            choices.append(Choice(None, None, bool(is_finite)))
    return choices


def gumbel_noise(samplers: Sequence[Sampler], count: int, device: torch.device) -> Tensor:
    """Gives noise [rows, count] that, added to scores, makes the largest a sample. It is 0 for a greedy row."""
    return -exponentials([sampler.random if sampler.samples else None for sampler in samplers], count, device).log()
