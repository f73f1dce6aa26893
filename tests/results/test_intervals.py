"""How often the intervals hold the truth, on data whose truth is known."""

import itertools
import math

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import binomtest

from harness.analysis.intervals import (
    mean_interval,
    median_interval,
    positive_mean_interval,
    share_interval,
    speed_ratio_interval,
    wilson,
)

TRIALS = 2000


def normal_differences(random, units):
    lengths = random.integers(5, 100, units)
    totals = lengths * random.normal(0.3, 0.5, units) + random.normal(0, np.sqrt(lengths))
    return mean_interval(totals, lengths), 0.3


def skewed_divergences(random, units):
    lengths = random.integers(5, 100, units)
    return positive_mean_interval(
        random.gamma(lengths * 0.2, random.lognormal(0, 0.8, units) / 0.2), lengths
    ), math.exp(0.32)


def clustered_agreement(random, units):
    lengths = random.integers(5, 100, units)
    return share_interval(random.binomial(lengths, random.beta(18, 2, units)), lengths), 0.9


def same_answers(random, units):
    return share_interval(random.binomial(2, random.beta(3, 2, units)), np.full(units, 2)), 0.6


def speeds(random, laps):
    """The baseline slows along the stream, and each lap has a bias. Half the laps hold up some steps."""
    found = []
    for context in (np.arange(laps) + 0.5) / laps:
        seconds = [[1.0], [1.0 + 0.5 * context]] * random.lognormal(0, 0.02, (2, 1)) * random.lognormal(0, 0.04, (2, 6))
        if random.random() < 0.5:
            seconds *= 2 * random.choice([1, 4], seconds.shape, p=[0.75, 0.25])
        found.append(seconds)
    return speed_ratio_interval(*np.sum(found, axis=2).T), 1.25


def level_speeds(random, laps):
    """Nothing but chance parts the laps, which leaves their interval no slack."""
    seconds = random.lognormal(0, 0.03, (laps, 2, 1)) * random.lognormal(0, 0.04, (laps, 2, 6))
    return speed_ratio_interval(*seconds.sum(axis=2).T), 1.0


def repeated_times(random, repeats):
    return median_interval(random.lognormal(0, 0.2, repeats)), 1.0


def blocks_of_a_stream(random, units):
    """Neighbouring tokens are much alike, so resampling single tokens would seldom cover the truth."""
    stream = 0.2 + lfilter([1], [1, -0.9], random.normal(size=2100))[100:]
    return mean_interval(stream.reshape(10, -1).sum(axis=1), np.full(10, 200)), 0.2


@pytest.mark.parametrize(
    ("simulate", "units"),
    [
        *itertools.product((normal_differences, clustered_agreement, same_answers), (4, 8, 30)),
        *itertools.product((skewed_divergences,), (2, 4, 6, 8, 30)),
        *itertools.product((speeds, level_speeds), (4, 12, 48)),
        *itertools.product((repeated_times,), (3, 6, 30)),
        (blocks_of_a_stream, 10),
    ],
)
def test_intervals_cover_the_truth_at_least_93_times_in_100(simulate, units):
    random = np.random.default_rng(0)
    found = [simulate(random, units) for _ in range(TRIALS)]
    coverage = np.mean([estimate.low <= truth <= estimate.high for estimate, truth in found])
    assert coverage >= 0.93
    # Nor are they idly wide, but for a share of four prompts, and for a few laps that a busy process has met.
    assert coverage <= 0.995 or (units, simulate) in ((4, same_answers), (4, speeds))


def test_the_speed_ratio_is_that_of_the_total_times():
    slow_at_the_end = [1.0] * 12 + [4.0] * 6
    assert speed_ratio_interval([1.0] * 18, slow_at_the_end).value == pytest.approx(2)
    assert speed_ratio_interval(slow_at_the_end, [1.0] * 18).value == pytest.approx(0.5)


def test_wilson_s_interval_is_scipy_s():
    for hits in (0, 3, 8):
        assert wilson(hits / 8, 8)[1:] == pytest.approx(tuple(binomtest(hits, 8).proportion_ci(method="wilson")))


def test_what_has_no_spread_or_too_few_units_claims_nothing_more():
    assert mean_interval([0, 0, 0], [4, 5, 6]) == (0, 0, 0)
    assert np.isnan(mean_interval([3, 0], [2, 0])).tolist() == [False, True, True]
    assert np.isnan([*mean_interval([], []), *mean_interval([1, math.nan], [1, 1])]).all()
    assert share_interval([1] * 4, [1] * 4).low < 0.5
    value, low, high = positive_mean_interval([0] * 7 + [5], [1] * 8)
    assert 0 < low < value < high < math.inf


def test_many_units_are_pooled_without_widening_the_interval():
    values = np.random.default_rng(0).normal(size=50_000)
    estimate = mean_interval(values, np.ones(len(values)))
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 / len(values) ** 0.5, rel=0.15)
