"""`cache=rkv`."""

import math
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from harness.cache.retention import Reads
from harness.cache.strategies.base import PromptScored, Schedule
from harness.cache.strategies.snapkv import Pooling
from harness.schema import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldPrompt

# Keys whose cosine is above this count as saying the same.
_SIMILAR = 0.5
# Nearly every key is like one of the newest so many, and needs no further search.
_NEWEST = 64
# The keys of each head that are then sought together.
_FEW = 8
# That are in memory at once.
_COSINES = 2**24


class RKV(PromptScored):
    """Keeps the last `window` tokens, and those that they attend to and that repeat no other (arXiv 2505.24133)."""

    _scores_heads_apart = True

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
    import torch

    is_empty = prompt.positions < 0
    keys = torch.nn.functional.normalize(prompt.keys, dim=2)  # an empty place's stays 0
    empty_places = is_empty.sum(dim=1, keepdim=True)
    # Where none is like it, the authors' code leaves out the head's first key.
    spared = _newest_similar(keys).maximum(empty_places)
    spared_cosines = _taken(keys, spared).mul_(keys).sum(dim=2)
    is_itself = spared == torch.arange(keys.shape[1], device=keys.device)
    sums = (keys.sum(dim=1, keepdim=True) @ keys.mT)[:, 0] - 1  # without its cosine with itself
    sums.scatter_add_(1, spared, -spared_cosines.masked_fill_(is_itself, 0))
    return (sums / (keys.shape[1] - empty_places)).masked_fill_(is_empty, -math.inf).softmax(dim=1)


def _newest_similar(keys: "Tensor") -> "Tensor":
    """For each of the unit keys [heads, tokens, dim], the place of the last other one that is similar, or else 0."""
    import torch

    heads, tokens, _ = keys.shape
    places = torch.arange(tokens, device=keys.device).expand(heads, -1)
    if keys.device.type != "cpu":  # there, waiting for a count would cost more than the products that it saves
        return _search(keys, places, keys, first=0)
    found = _search(keys, places, keys, first=max(0, tokens - _NEWEST))
    is_open = found == 0
    # Most heads have only a few keys left, which one search serves. The others have a search each.
    few = is_open.byte().topk(min(_FEW, tokens), dim=1).indices
    found.scatter_(1, few, _search(_taken(keys, few), few, keys, first=0))
    for head in (is_open.sum(dim=1) > _FEW).nonzero()[:, 0].tolist():
        others = is_open[head].nonzero().T
        of_head = keys[head : head + 1]
        found[head, others[0]] = _search(_taken(of_head, others), others, of_head, first=0)[0]
    return found


def _search(sought: "Tensor", places: "Tensor", keys: "Tensor", first: int) -> "Tensor":
    """Looks from `first` on for the keys that are like those `sought`, which lie at `places` [heads, count]."""
    import torch

    candidates = torch.arange(first, keys.shape[1], dtype=keys.dtype, device=keys.device)
    tile = max(1, _COSINES // (len(keys) * len(candidates)))
    found = []
    for some, itself in zip(sought.split(tile, dim=1), (places[..., None] - first).split(tile, dim=1), strict=True):
        cosines = some @ keys[:, first:].mT
        cosines.scatter_add_(2, itself.clamp(min=0), -(itself >= 0).to(keys.dtype))  # a key's cosine with itself
        found.append(cosines.gt_(_SIMILAR).mul_(candidates).amax(dim=2))
    return torch.cat(found, dim=1).long()


def _taken(keys: "Tensor", places: "Tensor") -> "Tensor":
    """The keys at those places [heads, count]. Whole rows are copied far faster than `gather` takes their numbers."""
    import torch

    heads, tokens, dim = keys.shape
    firsts = torch.arange(0, heads * tokens, tokens, device=keys.device)
    return keys.flatten(0, 1).index_select(0, (places + firsts[:, None]).flatten()).view(*places.shape, dim)
