"""Chooses a row's next token."""

import copy
import hashlib
import json
import math
from collections.abc import Collection, Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from harness.settings import SamplingSettings


def random_stream(seed: int, prompt_id: str, turn: int, sample_index: int) -> np.random.Generator:
    """Depends on nothing else, so runs are paired and neither order nor batching changes a draw."""
    digest = hashlib.sha256(json.dumps([seed, prompt_id, turn, sample_index]).encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest)))


def guard(logits: Tensor) -> Tensor:
    """Rules out tokens whose logit is NaN, and lets those at plus infinity share all the probability."""
    certain = logits == math.inf
    if certain.any():
        return torch.where(certain, 0.0, -math.inf)
    return logits.masked_fill(logits.isnan(), -math.inf)


class Sampler:
    """Applies transformers' own logits processors in the order of its generate(), to one response."""

    def __init__(
        self, settings: SamplingSettings, end_ids: Collection[int], context: Iterable[int], random: np.random.Generator
    ) -> None:
        self.settings, self._end_ids, self._random = settings, end_ids, random
        self._chosen = 0
        self._penalty, self._seen = None, set()
        if settings.repetition_penalty != 1:
            self._penalty, self._seen = RepetitionPenaltyLogitsProcessor(settings.repetition_penalty), set(context)
        self._warpers: list[LogitsProcessor] = []
        self.temperature = float(settings.temperature)
        if self.temperature > 0:
            fewest = len(end_ids) + 1 if settings.num_beams > 1 else 1  # so that each beam has a way to go on
            self._warpers.append(TemperatureLogitsWarper(self.temperature))
            if settings.top_k > 0:
                self._warpers.append(TopKLogitsWarper(settings.top_k, min_tokens_to_keep=fewest))
            if settings.top_p < 1:
                self._warpers.append(TopPLogitsWarper(settings.top_p, min_tokens_to_keep=fewest))
            if settings.min_p > 0:
                self._warpers.append(MinPLogitsWarper(settings.min_p, min_tokens_to_keep=fewest))

    def scores(self, logits: Tensor) -> Tensor:
        """[vocabulary] float32 logits after every setting."""
        return self._warped(self._constrained(logits))

    def choose(self, logits: Tensor) -> int | None:
        """The next token, or None if none has any probability."""
        token_id = self._pick(self._constrained(logits), self.noise(logits))
        if token_id is not None:
            self._chosen += 1
            self._seen.add(token_id)
        return token_id

    def after(self, token_id: int) -> Self:
        """A sampler for the response that goes on with this token."""
        twin = copy.copy(self)
        twin._chosen += 1
        twin._seen = self._seen | {token_id} if self._penalty else set()
        return twin

    def _pick(self, constrained: Tensor, noise: Tensor | None) -> int | None:
        scores = self._warped(constrained)
        best, index = (scores if noise is None else scores + noise).max(dim=0)
        return int(index) if best > -math.inf else None

    def noise(self, logits: Tensor) -> Tensor | None:
        """Gumbel-max: unlike a draw from the cumulative sum, rounding can change it only at a near tie."""
        if not self._warpers:
            return None
        return -torch.from_numpy(self._random.standard_exponential(len(logits))).log_().float().to(logits.device)

    def _constrained(self, logits: Tensor) -> Tensor:
        scores = logits[None]
        if self._penalty is not None:
            scores = self._penalty(torch.tensor([list(self._seen)], device=logits.device), scores)
        if self._chosen < self.settings.min_new_tokens:
            scores = scores.clone()
            scores[0, [token_id for token_id in self._end_ids if token_id < len(logits)]] = -math.inf
        return scores[0]

    def _warped(self, constrained: Tensor) -> Tensor:
        scores = constrained[None]
        for warper in self._warpers:
            scores = warper(None, scores)
        return scores[0]
