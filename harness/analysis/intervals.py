"""95% intervals from resampling units: prompts, or blocks of one stream. A unit brings both runs' figures with it.

Experiments have few units, and losses are skewed. The usual percentile interval is then far too narrow, so these are
studentised, and never narrower than Student's. scipy's bootstrap has no such method.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, ndtri, stdtrit

from harness.metrics import Kind

Floats = NDArray[np.float64]
# From the totals over all units [..., columns] to an estimate [...] and its gradient by those totals [..., columns].
Statistic = Callable[[Floats], tuple[Floats, Floats]]

_UPPER = 0.975
_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 50
_ROUNDING = 1e-14  # a relative error below this comes from units that are all equal
_MOST_UNITS = 200  # more are pooled at random, which leaves the pools independent
# The least error of a resample, as a share of the sample's. One of equal units would make the interval endless.
_LEAST_ERROR = 0.2
# Fewer units all lean one way by chance more often than one time in twenty.
_FEWEST_DIFFERING = 6
# A stream is cut into this many blocks. Each is then long enough to depend little on the one before.
_BLOCKS = 10
# With these two, the intervals of skewed data hold in the tests' simulations at every number of units.
_UNSEEN_UNITS = 3
_MOST_TIMES = 20  # of the estimate; on a log scale, two or three units would give an endless interval


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan

    def as_row(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean_interval(totals: ArrayLike, counts: ArrayLike) -> Estimate:
    """Estimates the mean of all the items, from each unit's total and its number of items."""
    return _studentised(_units(totals, counts), _mean)


def positive_mean_interval(totals: ArrayLike, counts: ArrayLike) -> Estimate:
    """Estimates the mean of items that cannot be negative, and that a few units have most of.

    The ends are found on a log scale, where they cannot reach 0. A sample often lacks the rare unit that is far above
    the rest, and no resample can bring it back. So the upper end also allows for more units like the worst.
    """
    sums = _units(totals, counts)
    plain = _studentised(sums, _mean)
    if not (plain.value > 0 and plain.high > plain.value):
        return plain
    with np.errstate(divide="ignore", invalid="ignore"):  # a resample may hold only zeros
        logs = _studentised(sums, _log_mean)
    high = max(plain.high, math.exp(min(logs.high, math.log(_MOST_TIMES * plain.value))))
    worst = sums[np.argmax(sums[:, 0] - plain.value * sums[:, 1])]
    with_more, _ = _mean(sums.sum(axis=0) + _UNSEEN_UNITS * worst)
    return Estimate(plain.value, math.exp(logs.low), high + float(with_more) - plain.value)


def speed_ratio_interval(run_s: ArrayLike, baseline_s: ArrayLike) -> Estimate:
    """Estimates the baseline's total time over the run's, from each lap's seconds in order of context length.

    The ratio changes along a stream, and the laps are spread evenly over it. So the error comes from how much each lap
    differs from the next, and not from how much it differs from their mean.
    """
    run = np.asarray(run_s, float)
    baseline = np.asarray(baseline_s, float)
    value = float(baseline.sum() / run.sum())
    count = len(run)
    if count < 2:
        return Estimate(value)
    # A long lap pulls the ratio towards itself, so its residual is taken from the other laps' ratio.
    others = (baseline.sum() - baseline) / (run.sum() - run)
    residuals = (baseline - others * run) / baseline.mean()
    error = math.sqrt((np.diff(residuals) ** 2).mean() / 2 / count)
    freedom = 2 * (count - 1) ** 2 / (3 * count - 4)  # neighbouring differences share a lap
    reach = math.exp(stdtrit(freedom, _UPPER) * error)
    return Estimate(value, value / reach, value * reach)


def share_interval(hits: ArrayLike, counts: ArrayLike) -> Estimate:
    """Estimates a share by Wilson's interval, for as many independent items as would give the resamples' variance."""
    sums = _units(hits, counts)
    if not len(sums):
        return Estimate(math.nan)
    share = float(_mean(sums.sum(axis=0))[0])
    if len(sums) == 1:
        return Estimate(share)
    items = float(sums[:, 1].sum())
    resampled_shares, _ = _mean(_resampled_totals(sums))
    variance = float(resampled_shares.var()) * len(sums) / (len(sums) - 1)
    if variance > 1e-12:
        items = min(items, share * (1 - share) / variance)
    return wilson(share, items, stdtrit(len(sums) - 1, _UPPER))


def difference_interval(totals: ArrayLike, counts: ArrayLike, of_shares: bool, comparisons: int = 1) -> Estimate:
    """Estimates a mean of paired differences.

    Bonferroni's rule widens the interval, so that those of all the `comparisons` hold together at 95%.
    """
    sums = _units(totals, counts)
    if not len(sums):
        return Estimate(math.nan)
    value = float(_mean(sums.sum(axis=0))[0])
    freedom = max(1, len(sums) - 1)
    quantile = stdtrit(freedom, 1 - (1 - _UPPER) / comparisons)
    if of_shares and len(sums) > 1:
        # Bonett and Price's: one more win and one more loss, since a few wins alone show no spread.
        size = sums[:, 1].sum() / np.count_nonzero(np.asarray(counts))  # each is of a whole unit
        sums = np.vstack([sums, [[size, size], [-size, size]]])
        middle, error = _with_error(sums, _mean)
        reach = quantile * error
        low = max(-1.0, float(middle - reach))
        high = min(1.0, float(middle + reach))
        return Estimate(value, min(value, low), max(value, high))
    if np.count_nonzero(sums[:, 0].round(12)) < _FEWEST_DIFFERING:
        return Estimate(value)
    alone = _studentised(sums, _mean)
    widening = quantile / stdtrit(freedom, _UPPER)
    return Estimate(value, *(float(value + (end - value) * widening) for end in alone[1:]))


def is_clearly_negative(totals: ArrayLike, counts: ArrayLike) -> bool:
    """Tests a mean of paired differences by Student's test, one-sided at 95%. A single unit is taken at its word."""
    sums = _units(totals, counts)
    if not len(sums):
        return False
    value, error = _with_error(sums, _mean)
    return bool(round(value + stdtrit(max(1, len(sums) - 1), 0.95) * error, 12) < 0)


def win_rate_interval(totals: ArrayLike, counts: ArrayLike) -> Estimate:
    """Estimates a share of games in which a tie counts one half, by way of the share won less the share lost."""
    margin = difference_interval(2 * np.asarray(totals) - np.asarray(counts), counts, of_shares=True)
    return Estimate(*((1 + end) / 2 for end in margin))


def median_interval(values: ArrayLike) -> Estimate:
    """Estimates the median of positive values, such as times, from their order alone.

    Fewer than six are too few for that. They get their range, widened to Student's interval on a log scale.
    """
    ordered = np.sort(np.asarray(values, float))
    count = len(ordered)
    median = float(np.median(ordered))
    if count < 2:
        return Estimate(median)
    # The median lies outside the values of these two ranks in at most 5% of samples.
    ranks = np.flatnonzero(bdtr(np.arange(count), count, 0.5) <= 1 - _UPPER)
    if len(ranks):
        return Estimate(median, float(ordered[ranks[-1]]), float(ordered[-1 - ranks[-1]]))
    logs = np.log(ordered)
    reach = stdtrit(count - 1, _UPPER) * logs.std(ddof=1) / math.sqrt(count)
    low = min(float(ordered[0]), math.exp(logs.mean() - reach))
    return Estimate(median, low, max(float(ordered[-1]), math.exp(logs.mean() + reach)))


def blocks(count: int) -> NDArray[np.int64]:
    """The block of each item of a stream."""
    return np.arange(count) * _BLOCKS // max(count, 1)


def wilson(share: float, items: float, quantile: float = ndtri(_UPPER)) -> Estimate:
    pull = quantile**2 / items
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, min(share, max(0.0, middle - reach)), max(share, min(1.0, middle + reach)))


def numbered(items: Iterable[Hashable]) -> np.ndarray:
    """Numbers the items from 0 in the order of their first appearance. Equal items get the same number."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64)


def units_of(prompt_numbers: np.ndarray, is_one_stream: bool) -> np.ndarray:
    """The unit of resampling for each turn: its prompt, or its block of one long conversation."""
    return blocks(len(prompt_numbers)) if is_one_stream else prompt_numbers


def task_balanced(values: Floats, tasks: Sequence[Hashable]) -> Floats:
    """Rescales the values, so that their plain mean is the mean of their tasks' means.

    A benchmark's tasks are fixed and only its prompts are a sample, so the spread that remains is that within tasks.
    """
    numbers = numbered(tasks)
    sizes = np.bincount(numbers)
    if len(sizes) < 2:
        return values
    means = np.bincount(numbers, values) / sizes
    weights = len(values) / (len(sizes) * sizes)
    balanced: Floats = means.mean() + weights[numbers] * (values - means[numbers])
    # A task's only prompt shows no spread of its own, so the spread between tasks has to stand for it.
    return balanced if sizes.min() > 1 else means.mean() + weights[numbers] * (values - means.mean())


def mean_estimate(values: Floats, units: np.ndarray, kind: Kind) -> Estimate:
    totals, counts = unit_sums(units, values)
    mean = float(values.mean())
    unit_count = int(np.count_nonzero(counts))
    if kind.has_ties:
        found = win_rate_interval(totals, counts)
    elif not kind.is_share:
        found = mean_interval(totals, counts)
        if math.isclose(found.low, found.high):  # equal values tell nothing of how rare another is
            return Estimate(mean)
    elif mean in (0, 1) or (unit_count == len(values) and np.isin(values, (0, 1)).all()):
        found = wilson(mean, unit_count)
    else:
        found = share_interval(totals, counts)
    return Estimate(mean, *map(float, np.clip(found[1:], kind.low, kind.high)))


def unit_sums(units: np.ndarray, values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's total and its number of items, which is what the intervals take."""
    return np.bincount(units, values), np.bincount(units)


def _units(totals: ArrayLike, counts: ArrayLike) -> Floats:
    """Stacks the units' sums as [units, 2], without the units that have no items."""
    stacked = np.column_stack([totals, counts]).astype(float)
    sums: Floats = stacked[stacked[:, 1] != 0]
    if len(sums) > _MOST_UNITS:
        pools = np.array_split(np.random.default_rng(0).permutation(sums), _MOST_UNITS)
        return np.array([pool.sum(axis=0) for pool in pools])
    return sums


@lru_cache(maxsize=4)
def _resample_counts(units: int) -> Floats:
    """How often each resample draws each unit, as [resamples, units]. A resample's totals are then a product."""
    draws = np.random.default_rng(0).integers(units, size=(_RESAMPLES, units))
    draws += np.arange(_RESAMPLES)[:, None] * units
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)


def _with_error(sums: Floats, statistic: Statistic) -> tuple[float, float]:
    """The estimate and its standard error, from each unit's influence on it (the delta method)."""
    value, gradient = statistic(sums.sum(axis=0))
    influences = sums @ gradient
    return float(value), math.sqrt((influences**2).sum() * len(sums) / max(1, len(sums) - 1))


def _resampled_with_errors(sums: Floats, statistic: Statistic) -> tuple[Floats, Floats]:
    """`_with_error` of every resample, from the second moments of the units that it draws."""
    units, columns = sums.shape
    values, gradients = statistic(_resampled_totals(sums))
    products = (sums[:, :, None] * sums[:, None, :]).reshape(units, -1)
    moments = _resampled_totals(products).reshape(-1, columns, columns)
    variances = np.einsum("ri,rij,rj->r", gradients, moments, gradients) * units / (units - 1)
    return values, np.sqrt(np.maximum(variances, 0))


def _resampled_totals(sums: Floats) -> Floats:
    """Sums each column over each resample's units, as [resamples, columns]."""
    # In small blocks, since BLAS would start threads for one large product, and they cost more than they save.
    counts = _resample_counts(len(sums)).reshape(-1, _RESAMPLES_AT_ONCE, len(sums))
    return (counts @ sums).reshape(_RESAMPLES, -1)


def _mean(totals: Floats) -> tuple[Floats, Floats]:
    items = totals[..., 1]
    mean = totals[..., 0] / items
    return mean, np.stack([1 / items, -mean / items], axis=-1)


def _log_mean(totals: Floats) -> tuple[Floats, Floats]:
    mean, gradient = _mean(totals)
    return np.log(mean), gradient / mean[..., None]


def _studentised(sums: Floats, statistic: Statistic) -> Estimate:
    """The bootstrap-t interval."""
    if not len(sums) or not np.isfinite(sums).all():
        return Estimate(math.nan)
    value, error = _with_error(sums, statistic)
    if len(sums) < 2:
        return Estimate(value)
    if error <= _ROUNDING * abs(value):
        return Estimate(value, value, value)
    values, errors = _resampled_with_errors(sums, statistic)
    low, high = np.nanquantile((values - value) / np.maximum(errors, _LEAST_ERROR * error), [1 - _UPPER, _UPPER])
    student = stdtrit(len(sums) - 1, _UPPER)
    return Estimate(value, float(value - max(high, student) * error), float(value - min(low, -student) * error))
