"""The temperature, and the filters that cut the unlikely tokens before one is sampled."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.device.transfer import upload
from harness.engine.sampling.sampler import Sampler
from harness.settings import SamplingSettings

# Takes scores [rows, vocabulary] and each row's setting [rows, 1]. It gives how it ranks the tokens, and which it cuts.
Filter = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def warp(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Applies the temperature and the filters to [rows, vocabulary], in transformers' order and by its rules."""
    vocabulary = logits.shape[1]
    by_row = [_warp_settings(sampler, vocabulary) for sampler in samplers]
    table = np.array(by_row, np.float32)
    temperature, below_top_k, cut_mass, log_min_p, cuttable = upload(table.T[:, :, None], logits.device)
    scores = _filtered(samplers, logits / temperature, _BEFORE_TOP_K)
    if any(settings.cuttable for settings in by_row):
        # top_k, top_p and min_p share one sort.
        ascending, order = scores.sort(dim=1, stable=True)
        is_cut = ascending < ascending.gather(1, below_top_k.long())
        is_cut |= ascending.masked_fill(is_cut, -math.inf).softmax(dim=1).cumsum(dim=1) <= cut_mass
        is_cut |= ascending - ascending[:, -1:] < log_min_p
        is_cut &= torch.arange(vocabulary, device=logits.device) < cuttable
        scores.masked_fill_(torch.empty_like(is_cut).scatter_(1, order, is_cut), -math.inf)
    return _filtered(samplers, scores, _AFTER_MIN_P)


def has_other_filters(sampler: Sampler) -> bool:
    """Tells whether it uses any filter besides top_k, top_p and min_p."""
    return any(_uses(sampler, key) for key in (*_BEFORE_TOP_K, *_AFTER_MIN_P))


class _WarpSettings(NamedTuple):
    temperature: float
    below_top_k: int  # the number of tokens that top_k cuts
    cut_mass: float  # the probability that top_p cuts
    log_min_p: float
    cuttable: int  # the most tokens that these three together may cut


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


def _uses(sampler: Sampler, key: str) -> bool:
    return sampler.samples and bool(getattr(sampler.settings, key) != _OFF[key])


def _filtered(samplers: Sequence[Sampler], scores: Tensor, filters: dict[str, Filter]) -> Tensor:
    """Applies each filter in place, to only the rows that use it."""
    for key, cut in filters.items():
        rows = [row for row, sampler in enumerate(samplers) if _uses(sampler, key)]
        if not rows:
            continue
        places = upload(np.array(rows), scores.device)
        values = upload(np.array([[getattr(samplers[row].settings, key)] for row in rows], np.float32), scores.device)
        fewest = [min(samplers[row].fewest_kept, scores.shape[1]) for row in rows]
        last_kept = upload(np.array(fewest)[:, None] - 1, scores.device)
        selected = scores.index_select(0, places)
        ranks, is_cut = cut(selected, values)
        is_cut &= ranks < ranks.topk(max(fewest), dim=1).values.gather(1, last_kept)
        scores.index_copy_(0, places, selected.masked_fill_(is_cut, -math.inf))
    return scores


def _entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities * log_probabilities.exp()).nansum(dim=1, keepdim=True)


def _top_n_sigma(scores: Tensor, sigmas: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the scores within so many standard deviations of the highest (arXiv 2411.07641)."""
    possible = scores.masked_fill(scores == -math.inf, math.nan)  # a banned token would make the deviation infinite
    squares = (possible - possible.nanmean(dim=1, keepdim=True)).square().nansum(dim=1, keepdim=True)
    deviation = (squares / (possible.isfinite().sum(dim=1, keepdim=True) - 1)).sqrt()
    return scores, scores < scores.amax(dim=1, keepdim=True) - sigmas * deviation


def _typical(scores: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the tokens whose surprise is nearest to the entropy (arXiv 2202.00666)."""
    log_probabilities = scores.log_softmax(dim=1)
    distances = (log_probabilities + _entropy(log_probabilities)).abs()
    ascending, order = distances.sort(dim=1)
    covered = scores.gather(1, order).softmax(dim=1).cumsum(dim=1)
    last = (covered < mass).sum(dim=1, keepdim=True).clamp_(max=scores.shape[1] - 1)
    return -distances, distances > ascending.gather(1, last)


def _epsilon(scores: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the tokens that have at least this probability (arXiv 2210.15191)."""
    return scores, scores.softmax(dim=1) < epsilon


def _eta(scores: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the tokens above a bound on the probability that falls as the entropy rises (arXiv 2210.15191)."""
    bound = epsilon.sqrt() * (-_entropy(scores.log_softmax(dim=1))).exp()
    return _epsilon(scores, torch.minimum(epsilon, bound))


_BEFORE_TOP_K: dict[str, Filter] = {"top_n_sigma": _top_n_sigma}
_AFTER_MIN_P: dict[str, Filter] = {"typical_p": _typical, "epsilon_cutoff": _epsilon, "eta_cutoff": _eta}
_OFF = {key: SamplingSettings.model_fields[key].default for key in (*_BEFORE_TOP_K, *_AFTER_MIN_P)}
