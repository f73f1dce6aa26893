"""Chooses a row's next token."""

import copy
import hashlib
import json
import math
from collections.abc import Collection, Iterable
from typing import Any, Self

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

from harness.kernels.choice import enter_race, keep_ahead, log_total
from harness.kernels.pointwise import total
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


# The generator's state before the last draw, the draw, and the state after it.
_last_draw: tuple[object, Tensor, Any] = (None, torch.empty(0), None)


def _exponentials(random: np.random.Generator, count: int) -> Tensor:
    """Runs that differ only in sampling make the same draws one after another, and those are most of the cost."""
    global _last_draw
    (before, waits, after), state = _last_draw, random.bit_generator.state
    if before == state and len(waits) == count:
        random.bit_generator.state = after
    else:
        waits = torch.from_numpy(random.standard_exponential(count).astype(np.float32))
        _last_draw = (state, waits, random.bit_generator.state)
    return waits


def compile_kernels() -> None:
    """Those that any answer may need, so that no timed step does it."""
    row = np.ones(2, np.float32)
    log_total(row, 1.0)
    total(row)
    keep_ahead(row, *enter_race(row, 1.0, 1.0, 0.0, 0.0, row), 0)


class Sampler:
    """Draws one response as transformers' logits processors would have it, in the order of its generate()."""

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
        token_id = self._pick(self._constrained(logits), self._waits(logits))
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

    def _pick(self, constrained: Tensor, waits: Tensor | None) -> int | None:
        """A race: each token waits for a random time over its probability, and the first that is allowed wins.

        Unlike a draw from the cumulative sum, rounding can change it only at a near tie. Nor does it sort: it asks of
        the winner alone whether the settings keep it.
        """
        logits, settings = constrained.cpu().contiguous().numpy(), self.settings
        best = int(logits.argmax())
        if logits[best] == -math.inf:
            return None
        if waits is None or not math.isfinite(logits[best]):
            return best
        top_k = settings.top_k
        lowest = float(np.partition(logits, -top_k)[-top_k]) if 0 < top_k < len(logits) else -math.inf
        weights, speeds = enter_race(
            logits, float(logits[best]), self.temperature, lowest, float(settings.min_p), waits.numpy()
        )
        winner, nucleus = int(speeds.argmax()), settings.top_p * float(total(weights))
        while settings.top_p < 1 and keep_ahead(logits, weights, speeds, winner) >= nucleus:
            winner = int(speeds.argmax())
        return winner

    def noise(self, logits: Tensor) -> Tensor | None:
        """The same race as Gumbel noise: add it to the scores, and the largest wins."""
        waits = self._waits(logits)
        return None if waits is None else -waits.log().to(logits.device)

    def _waits(self, logits: Tensor) -> Tensor | None:
        return _exponentials(self._random, len(logits)) if self._warpers else None

    def _constrained(self, logits: Tensor) -> Tensor:
        if self._penalty is not None:
            logits = self._penalty(torch.tensor([list(self._seen)], device=logits.device), logits[None])[0]
        if self._chosen < self.settings.min_new_tokens:
            logits = logits.clone()
            for token_id in (token_id for token_id in self._end_ids if token_id < len(logits)):
                logits[token_id] = -math.inf
        return logits

    def _warped(self, constrained: Tensor) -> Tensor:
        scores = constrained[None]
        for warper in self._warpers:
            scores = warper(None, scores)
        return scores[0]
