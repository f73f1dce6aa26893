"""Numbers as people read them, for the page and the terminal alike."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from harness.metrics import Kind

Show = Callable[[float], str]

_NOISE = 1e-9  # below this, a divergence or a change in loss is rounding


def significant(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return str(value)
    if abs(value) < _NOISE:
        return "0"
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def nats(value: float) -> str:
    return significant(value, 2)


def signed_nats(value: float) -> str:
    return f"+{nats(value)}" if value >= _NOISE else nats(value)


def count(value: float) -> str:
    return f"{value:,.0f}"


def percent(value: float) -> str:
    """Only all or none is shown as 100% or 0%."""
    text = f"{value:.0%}"
    if text in ("-0%", "0%", "100%") and value not in (0, 1):
        return fine_percent(value)
    return text


def fine_percent(value: float) -> str:
    if 0 < value < 1:
        value = min(max(value, 0.001), 0.999)
    return f"{value:.1%}"


def points(value: float) -> str:
    return f"{100 * value:+.0f}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.095 else significant(value, 2)


def perplexity(nll: float) -> str:
    return significant(math.exp(min(nll, 700)))


def megabytes(value: float) -> str:
    size = value / 1e6
    if size >= 100:
        return f"{size:,.0f}"
    return f"{size:.1f}" if size >= 1 else f"{size:.3f}"


def seconds(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.3f}"


def milliseconds(value_s: float) -> str:
    return significant(1e3 * value_s)


def rate(value: float) -> str:
    return f"{value:,.1f}"


def metric_format(kind: Kind) -> Show:
    if kind.is_share:
        return percent
    return significant if kind.decimals is None else f"{{:,.{kind.decimals}f}}".format


def difference_format(kind: Kind) -> Show:
    if kind.is_share:
        return lambda value: f"{100 * value:+.1f}"
    show = metric_format(kind)
    return lambda value: f"+{show(value)}" if value >= 0 else show(value)


def interval(row: Mapping[Any, Any], name: str, show: Show) -> str:
    """It is empty where a column has no interval, or where its value is exact."""
    low = row.get(f"{name}_low", math.nan)
    high = row.get(f"{name}_high", math.nan)
    return "" if pd.isna(low) or pd.isna(high) or show(low) == show(high) else f"{show(low)} to {show(high)}"
