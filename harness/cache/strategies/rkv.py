"""`cache=rkv`."""

import math
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from harness.cache.strategies.base import PromptScored, Reads, Schedule
from harness.cache.strategies.snapkv import Pooling
from harness.schema import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldPrompt

# Keys whose cosine is above this count as saying the same.
_SIMILAR = 0.5
# The keys whose cosines with all others are in memory at once.
_TILE = 512


class RKV(PromptScored):
    """Keeps the last `window` tokens, and those that they attend to and that repeat no other (arXiv 2505.24133)."""

    schedule: Schedule = "periodic"
    window: Tokens = 8
    pooling: Pooling = 7
    mix: Annotated[float, Field(ge=0, le=1)] = 0.07

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self._require_within_budget("window", self.window)
        return self

    def reads(self) -> Reads:
        return Reads(queries=self.window)

    def score(self, prompt: "HeldPrompt") -> "Tensor":
        is_recent = prompt.positions >= prompt.tokens - self.window
        scores = self.mix * self._importance(prompt, is_recent) - (1 - self.mix) * _redundancy(prompt)
        return scores.masked_fill_(is_recent, math.inf)

    def _importance(self, prompt: "HeldPrompt", is_recent: "Tensor") -> "Tensor":
        from torch.nn.functional import max_pool1d

        logits = prompt.logits().amax(dim=1)  # [heads, queries, tokens]
        is_hidden = is_recent | (prompt.positions < 0)
        attention = logits.masked_fill_(is_hidden[:, None], -math.inf).softmax(dim=2).mean(dim=1).nan_to_num_(0.0)
        return max_pool1d(attention, self.pooling, stride=1, padding=self.pooling // 2)

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        return self.window


def _redundancy(prompt: "HeldPrompt") -> "Tensor":
    """A softmax over each key's mean cosine with the others. Each of those leaves out the newest key like it."""
    from torch.nn.functional import normalize

    is_empty = prompt.positions < 0
    keys = normalize(prompt.keys, dim=2)  # an empty place's stays 0
    empty_places = is_empty.sum(dim=1, keepdim=True)
    # Where none is like it, the authors' code leaves out the head's first key.
    spared = _newest_similar(keys).maximum(empty_places)
    spared_cosines = (keys * keys.gather(1, spared[..., None].expand_as(keys))).sum(dim=2)
    is_itself = spared == (~is_empty).cumsum(dim=1) - 1 + empty_places
    sums = (keys @ keys.sum(dim=1)[..., None])[..., 0] - 1  # without its cosine with itself
    sums.scatter_add_(1, spared, -spared_cosines.masked_fill_(is_itself, 0))
    return (sums / (keys.shape[1] - empty_places)).masked_fill_(is_empty, -math.inf).softmax(dim=1)


def _newest_similar(keys: "Tensor") -> "Tensor":
    """For each of the unit keys [heads, tokens, dim], the place of the last other one that is similar, or else 0."""
    import torch

    places = torch.arange(keys.shape[1], dtype=keys.dtype, device=keys.device)
    found = []
    for start in range(0, keys.shape[1], _TILE):
        cosines = keys[:, start : start + _TILE] @ keys.mT
        cosines.diagonal(start, 1, 2).zero_()
        found.append(cosines.gt_(_SIMILAR).mul_(places).amax(dim=2))
    return torch.cat(found, dim=1).long()
