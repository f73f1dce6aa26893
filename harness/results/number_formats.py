"""Numbers as people read them, for the page and the terminal alike."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from harness.metrics import BUILT_IN, Kind

Show = Callable[[float], str]

_NOISE = 1e-9  # below this, a divergence or a change in loss is rounding


def significant(value: float, digits: int = 3) -> str:
    if abs(value) < _NOISE or not math.isfinite(value):
        return "0" if abs(value) < _NOISE else str(value)
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def nats(value: float) -> str:
    return significant(value, 2)


def signed_nats(value: float) -> str:
    return "+" * (value >= _NOISE) + nats(value)


def percent(value: float) -> str:
    """Only all or none is shown as 100% or 0%."""
    text = f"{value:.0%}"
    if text in ("0%", "100%") and value not in (0, 1):
        return f"{min(max(value, 0.001), 0.999):.1%}"
    return text


def points(value: float) -> str:
    return f"{100 * value:+.0f}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.095 else significant(value, 2)


def perplexity(nll: float) -> str:
    return significant(math.exp(min(nll, 700)))


def megabytes(value: float) -> str:
    count = value / 1e6
    return f"{count:,.0f}" if count >= 100 else f"{count:.1f}" if count >= 1 else f"{count:.3f}"


def seconds(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.3f}"


def metric_format(name: str, kind: Kind) -> Show:
    if kind.is_share:
        return percent
    return "{:,.1f}".format if name in ("length", "chrf") else "{:.3f}".format if name in BUILT_IN else significant


def difference_format(name: str, kind: Kind) -> Show:
    show = metric_format(name, kind)
    if kind.is_share:
        return lambda value: f"{100 * value:+.1f}"
    return lambda value: "+" * (value >= 0) + show(value)


def interval(row: Mapping[Any, Any], name: str, show: Show) -> str:
    """Empty where there is none, or the value is exact."""
    low, high = row.get(f"{name}_low", math.nan), row.get(f"{name}_high", math.nan)
    return "" if pd.isna(low) or pd.isna(high) or show(low) == show(high) else f"{show(low)} to {show(high)}"


# The comparison's estimates: column, heading and format.
ESTIMATES: tuple[tuple[str, str, Show], ...] = (
    ("same_response", "same answers", percent),
    ("kl", "KL, nats", nats),
    ("top1_agreement", "same top token", percent),
    ("nll_delta", "change in loss", signed_nats),
    ("accuracy_delta", "accuracy, points", points),
    ("cache_bytes_ratio", "cache ratio", ratio),
    ("decode_speed_ratio", "speed ratio", ratio),
)
