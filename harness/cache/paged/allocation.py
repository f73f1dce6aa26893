"""Shares a budget out among layers and heads, by the scores of their tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from harness.device.transfer import Integers, upload

# Ada-KV's safeguard: the share of its budget that a head keeps, however low its scores are.
_SAFE_SHARE = 0.2


def kept_by_head(scores: Sequence[Tensor], held: Sequence[Integers], budgets: Sequence[Integers]) -> list[Integers]:
    """Gives each layer's places to its best scores over all its heads (Ada-KV, arXiv 2407.11550).

    `scores` are each layer's [heads, tokens], the highest first, and the rest are its [heads].
    """
    counts = []
    for layer_scores, layer_held, budget in zip(scores, held, budgets, strict=True):
        safe = np.maximum(1, (_SAFE_SHARE * budget).astype(int))
        protected = _protected(layer_scores, np.minimum(safe, layer_held))
        counts += _counts_of_best([protected], int(min(budget.sum(), layer_held.sum())))
    return _on_host(counts)


def kept_over_all(scores: Sequence[Tensor], held: Sequence[Integers], places: int) -> list[Integers]:
    """Gives the places to the best scores over all layers and heads. Each head keeps at least one token."""
    protected = [_protected(layer_scores, np.ones(len(layer_scores), int)) for layer_scores in scores]
    places = min(max(places, sum(map(len, held))), sum(int(counts.sum()) for counts in held))
    return _on_host(_counts_of_best(protected, places))


def _protected(scores: Tensor, safe: Integers) -> Tensor:
    """Raises each head's first `safe` scores above all others, also above those that a method made infinite."""
    is_safe = torch.arange(scores.shape[1], device=scores.device) < upload(safe[:, None], scores.device)
    return scores.clamp(max=torch.finfo(scores.dtype).max).masked_fill_(is_safe, math.inf)


def _counts_of_best(scores: Sequence[Tensor], places: int) -> list[Tensor]:
    joined = torch.cat([tensor.flatten().to(scores[0].device) for tensor in scores])
    best = joined.argsort(descending=True, stable=True)[:places]
    is_best = torch.zeros_like(joined, dtype=torch.bool).index_fill_(0, best, True)
    parts = is_best.split([tensor.numel() for tensor in scores])
    return [part.view_as(tensor).sum(dim=1) for part, tensor in zip(parts, scores, strict=True)]


def _on_host(counts: Sequence[Tensor]) -> list[Integers]:
    """Reads all the layers' counts with one wait for the device."""
    joined = torch.cat([tensor.to(counts[0].device) for tensor in counts]).cpu().numpy()
    return np.split(joined, np.cumsum([len(tensor) for tensor in counts])[:-1])
