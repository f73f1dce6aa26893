"""95% intervals from resampling units: prompts, or blocks of one stream. A unit brings both runs' figures with it.

Experiments have few units, and losses are skewed. The usual percentile interval is then far too narrow, so these are
studentised, and never narrower than Student's. scipy's bootstrap has no such method.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

Floats = NDArray[np.float64]
# From sums [..., units, columns] to an estimate [...] and each unit's influence on it [..., units].
Statistic = Callable[[Floats], tuple[Floats, Floats]]

_UPPER = 0.975
_RESAMPLES = 2000
_MOST_UNITS = 200  # more are pooled at random, which leaves the pools independent
# Of the sample's error. A resample of equal units has none, and would make the interval endless.
_LEAST_ERROR = 0.2
# Fewer units all lean one way by chance more often than one time in twenty.
_FEWEST_DIFFERING = 6
# Long enough, each, that what carries over from the last matters little.
_BLOCKS = 10


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


def mean_interval(totals: ArrayLike, counts: ArrayLike) -> Estimate:
    """Of all the items, from each unit's total and its number of items."""
    return _studentised(_units(totals, counts), _mean)


def positive_mean_interval(totals: ArrayLike, counts: ArrayLike) -> Estimate:
    """For items that cannot be negative. Its lower end is found on a log scale, where it cannot reach 0."""
    plain = mean_interval(totals, counts)
    if not plain.value > 0:
        return plain
    with np.errstate(divide="ignore", invalid="ignore"):  # a resample may hold only zeros
        return plain._replace(low=math.exp(_studentised(_units(totals, counts), _log_mean).low))


def speed_ratio_interval(
    tokens: ArrayLike, seconds: ArrayLike, base_tokens: ArrayLike, base_seconds: ArrayLike
) -> Estimate:
    sums = _units(tokens, seconds, base_tokens, base_seconds)
    if not sums.any(axis=0).all():
        return Estimate(math.nan)
    with np.errstate(divide="ignore", invalid="ignore"):  # a resample may hold only answers of one token
        return Estimate(*map(float, np.exp(_studentised(sums, _log_speed_ratio))))


def share_interval(hits: ArrayLike, counts: ArrayLike) -> Estimate:
    """Wilson's interval, for as many independent items as would give the resamples' variance."""
    sums = _units(hits, counts)
    if len(sums) < 2:
        return Estimate(float(_mean(sums)[0]) if len(sums) else math.nan)
    share, items = float(_mean(sums)[0]), float(sums[:, 1].sum())
    variance = float(_mean(_resamples(sums))[0].var()) * len(sums) / (len(sums) - 1)
    if variance > 1e-12:
        items = min(items, share * (1 - share) / variance)
    return wilson(share, items, stdtrit(len(sums) - 1, _UPPER))


def difference_interval(totals: ArrayLike, counts: ArrayLike, of_shares: bool, comparisons: int = 1) -> Estimate:
    """Of paired differences. It is widened by Bonferroni's rule, so that so many intervals all hold at 95%."""
    sums = _units(totals, counts)
    if not len(sums):
        return Estimate(math.nan)
    value, freedom = float(_mean(sums)[0]), max(1, len(sums) - 1)
    quantile = stdtrit(freedom, 1 - (1 - _UPPER) / comparisons)
    if of_shares and len(sums) > 1:
        # Bonett and Price's: one more win and one more loss, since a few wins alone show no spread.
        size = sums[:, 1].sum() / np.count_nonzero(np.asarray(counts))  # each is of a whole unit
        sums = np.vstack([sums, [[size, size], [-size, size]]])
        middle, influence = _mean(sums)
        reach = quantile * math.sqrt((influence**2).sum() * len(sums) / (len(sums) - 1))
        return Estimate(
            value, min(value, max(-1.0, float(middle - reach))), max(value, min(1.0, float(middle + reach)))
        )
    if np.count_nonzero(sums[:, 0].round(12)) < _FEWEST_DIFFERING:
        return Estimate(value)
    alone, widening = _studentised(sums, _mean), quantile / stdtrit(freedom, _UPPER)
    return Estimate(value, *(float(value + (end - value) * widening) for end in alone[1:]))


def blocks(count: int) -> NDArray[np.int64]:
    """The block of each item of a stream."""
    return np.arange(count) * _BLOCKS // max(count, 1)


def wilson(share: float, items: float, quantile: float = ndtri(_UPPER)) -> Estimate:
    pull = quantile**2 / items
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, min(share, max(0.0, middle - reach)), max(share, min(1.0, middle + reach)))


def _units(*columns: ArrayLike) -> Floats:
    """Without those that have no items."""
    sums = np.column_stack(columns).astype(float)
    sums = sums[sums[:, 1::2].any(axis=1)]
    if len(sums) > _MOST_UNITS:
        pools = np.array_split(np.random.default_rng(0).permutation(sums), _MOST_UNITS)
        return np.array([pool.sum(axis=0) for pool in pools])
    return sums


def _resamples(sums: Floats) -> Floats:
    return sums[np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))]


def _mean(sums: Floats) -> tuple[Floats, Floats]:
    totals, counts = sums[..., 0], sums[..., 1]
    items = counts.sum(axis=-1, keepdims=True)
    mean = totals.sum(axis=-1, keepdims=True) / items
    return mean[..., 0], (totals - mean * counts) / items


def _log_mean(sums: Floats) -> tuple[Floats, Floats]:
    mean, influence = _mean(sums)
    return np.log(mean), influence / mean[..., None]


def _log_speed_ratio(sums: Floats) -> tuple[Floats, Floats]:
    signs, totals = np.array([1.0, -1.0, -1.0, 1.0]), sums.sum(axis=-2, keepdims=True)
    return np.log(totals[..., 0, :]) @ signs, (sums / totals) @ signs


def _studentised(sums: Floats, statistic: Statistic) -> Estimate:
    count = len(sums)
    if not count or not np.isfinite(sums).all():
        return Estimate(math.nan)

    def with_error(sample: Floats) -> tuple[Floats, Floats]:
        value, influence = statistic(sample)
        return value, np.sqrt((influence**2).sum(axis=-1) * count / max(1, count - 1))

    value, error = map(float, with_error(sums))
    if count < 2:
        return Estimate(value)
    if error == 0:
        return Estimate(value, value, value)
    values, errors = with_error(_resamples(sums))
    low, high = np.nanquantile((values - value) / np.maximum(errors, _LEAST_ERROR * error), [1 - _UPPER, _UPPER])
    student = stdtrit(count - 1, _UPPER)
    return Estimate(value, float(value - max(high, student) * error), float(value - min(low, -student) * error))
