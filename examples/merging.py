"""Merging, as in kvpress: python run.py cache._target_=examples.merging.Merging cache.ratio=0.5"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from harness.cache import HeldPrompt, KeyDiff, PromptScored, Wrapped


class Merging(PromptScored):
    """Evicts by another method's scores, and folds each evicted value into that of the most similar key that stays."""

    inner: Wrapped = KeyDiff()

    def score(self, prompt: HeldPrompt) -> Tensor:
        return prompt.scores_of(self.inner)

    def rewrite_states(self, prompt: HeldPrompt, is_kept: Tensor) -> tuple[Tensor, Tensor]:
        merged = map(_merged_values, normalize(prompt.keys, dim=2), prompt.values, is_kept)
        return prompt.keys, torch.stack(list(merged))


def _merged_values(keys: Tensor, values: Tensor, is_kept: Tensor) -> Tensor:
    """One head's values [tokens, dim]. An evicted one weighs more the more alike the keys are, and the longer it is."""
    if not is_kept.any():
        return values
    kept, evicted = values[is_kept], values[~is_kept]
    similarity, target = (keys[~is_kept] @ keys[is_kept].T).max(dim=1)
    lengths = evicted.norm(dim=1)
    weights = (similarity.clamp(min=0) * lengths / (lengths + kept[target].norm(dim=1) + 1e-6))[:, None]
    totals = torch.ones_like(kept[:, :1]).index_add(0, target, weights)
    return values.index_put((is_kept,), kept.index_add(0, target, weights * evicted) / totals)
