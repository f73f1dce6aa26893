"""What a finding is, and the phrases that its kinds share."""

from typing import NamedTuple

from harness.analysis.number_formats import (
    Show,
    interval,
    ratio,
    seconds,
)
from harness.views.display import (
    Row,
    paragraph,
)
from harness.wording import with_brackets

MOST_NAMED = 4


class Finding(NamedTuple):
    verdict: str  # it may be quoted alone, so it holds all that changes how it is read
    details: str = ""


def estimate(row: Row, name: str, show: Show, unit: str = "") -> str:
    return with_brackets(paragraph(show(row[name]), unit), interval(row, name, show))


def times_as_fast(row: Row) -> str | None:
    """None where the interval does not show a difference in speed."""
    differs = row["decode_speed_ratio_low"] > 1 or row["decode_speed_ratio_high"] < 1
    return estimate(row, "decode_speed_ratio", ratio, "times as fast") if differs else None


def compression_cost(mean_s: float) -> str:
    return f"Compressing a prompt took {seconds(mean_s)} s, which the speed ratio leaves out."
