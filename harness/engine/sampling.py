"""Chooses the next token of every row at once, on the device that has the logits."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from harness.device.transfer import Integers, upload
from harness.engine.draws import RandomStream, exponentials
from harness.settings import SamplingSettings


@dataclass(frozen=True)
class Choice:
    token_id: int | None  # None if no token has any probability
    nll: float | None  # under the model's own logits, if those were finite
    is_finite: bool


class Sampler:
    """One response's settings and random stream, and the tokens that its penalty counts."""

    def __init__(
        self, settings: SamplingSettings, end_ids: Collection[int], context: Iterable[int], random: RandomStream
    ) -> None:
        self.settings = settings
        self.end_ids = end_ids
        self.random = random
        self.temperature = float(settings.temperature)
        self.chosen = 0  # tokens so far
        self.penalised: Integers = np.unique(np.fromiter(context if settings.repetition_penalty != 1 else (), np.int64))

    @property
    def samples(self) -> bool:
        return self.temperature > 0

    @property
    def fewest_kept(self) -> int:
        """The fewest tokens that a filter leaves, so that each beam has a way to go on."""
        return len(self.end_ids) + 1 if self.settings.num_beams > 1 else 1

    def count(self, token_id: int) -> None:
        """Takes note of a token that the response goes on with."""
        self.chosen += 1
        if self.settings.repetition_penalty != 1 and token_id not in self.penalised:
            self.penalised = np.append(self.penalised, token_id)

    def after(self, token_id: int) -> Self:
        """Gives a sampler for a branch that goes on with this token."""
        branch = copy.copy(self)
        branch.count(token_id)
        return branch

    def review(self, choice: Choice, logits: Tensor, row: int) -> Choice:
        """Gives the final choice, from the one that was made from `logits[row]`. Verification overrides this."""
        return choice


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
        exists = best > -math.inf
        choices.append(
            Choice(int(token_id) if exists else None, nll if exists and is_finite else None, bool(is_finite))
        )
    return choices


def guard(logits: Tensor) -> Tensor:
    """Rules out tokens whose logit is NaN, and lets those at plus infinity share all of their row's probability."""
    is_certain = logits == math.inf
    is_ruled_out = torch.where(is_certain.any(dim=-1, keepdim=True), ~is_certain, logits.isnan())
    return logits.masked_fill(is_certain, 0.0).masked_fill_(is_ruled_out, -math.inf)


def constrain(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Applies the repetition penalty and min_new_tokens to [rows, vocabulary], as transformers does."""
    vocabulary = logits.shape[1]
    penalised = [sampler.penalised[sampler.penalised < vocabulary] for sampler in samplers]
    too_early = [
        row * vocabulary + token_id
        for row, sampler in enumerate(samplers)
        if sampler.chosen < sampler.settings.min_new_tokens
        for token_id in sampler.end_ids
        if token_id < vocabulary
    ]
    counts = list(map(len, penalised))
    if not (too_early or any(counts)):
        return logits
    scores = logits.flatten().clone()
    if any(counts):
        places = upload(np.concatenate([row * vocabulary + ids for row, ids in enumerate(penalised)]), logits.device)
        penalties = np.array([sampler.settings.repetition_penalty for sampler in samplers], np.float32)
        factors = upload(penalties.repeat(counts), logits.device)
        seen = scores.index_select(0, places)
        scores.index_copy_(0, places, torch.where(seen < 0, seen * factors, seen / factors))
    if too_early:
        scores.index_fill_(0, upload(np.array(too_early), logits.device), -math.inf)
    return scores.view_as(logits)


def warp(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Applies temperature, top_k, top_p and min_p to [rows, vocabulary], in transformers' order and by its rules."""
    vocabulary = logits.shape[1]
    by_row = [_warp_settings(sampler, vocabulary) for sampler in samplers]
    table = np.array(by_row, np.float32)
    temperature, below_top_k, cut_mass, log_min_p, cuttable = upload(table.T[:, :, None], logits.device)
    scores: Tensor = logits / temperature
    if not any(settings.cuttable for settings in by_row):
        return scores
    ascending, order = scores.sort(dim=1, stable=True)
    is_cut = ascending < ascending.gather(1, below_top_k.long())
    is_cut |= ascending.masked_fill(is_cut, -math.inf).softmax(dim=1).cumsum(dim=1) <= cut_mass
    is_cut |= ascending - ascending[:, -1:] < log_min_p
    is_cut &= torch.arange(vocabulary, device=logits.device) < cuttable
    return scores.masked_fill_(torch.empty_like(is_cut).scatter_(1, order, is_cut), -math.inf)


class _WarpSettings(NamedTuple):
    temperature: float
    below_top_k: int  # the number of tokens that top_k cuts
    cut_mass: float  # the probability that top_p cuts
    log_min_p: float
    cuttable: int  # the most tokens that all the filters together may cut


def _warp_settings(sampler: Sampler, vocabulary: int) -> _WarpSettings:
    settings = sampler.settings
    fewest = sampler.fewest_kept
    filters = sampler.samples and (settings.top_k > 0 or settings.top_p < 1 or settings.min_p > 0)
    return _WarpSettings(
        temperature=sampler.temperature or 1.0,
        below_top_k=max(0, vocabulary - max(settings.top_k, fewest)) if settings.top_k else 0,
        cut_mass=1 - settings.top_p if settings.top_p < 1 else -1.0,
        log_min_p=math.log(settings.min_p) if settings.min_p else -math.inf,
        cuttable=max(0, vocabulary - fewest) if filters else 0,
    )


def gumbel_noise(samplers: Sequence[Sampler], count: int, device: torch.device) -> Tensor:
    """Gives noise [rows, count] that, added to scores, makes the largest a sample. It is 0 for a greedy row."""
    return -exponentials([sampler.random if sampler.samples else None for sampler in samplers], count, device).log()
