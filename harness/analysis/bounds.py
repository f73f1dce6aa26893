"""Reads the bounds of `compare --within`, and knows on which side of each a good run lies."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from harness.analysis.columns import ENDS
from harness.analysis.comparison import COMPARISON_COLUMNS
from harness.analysis.judged import DELTA
from harness.analysis.ranking import require_metric
from harness.errors import InputError
from harness.metrics import Kind
from harness.metrics.requested import BUILT_IN_NAMES
from harness.wording import suggest

FIGURES = [column.name for column in COMPARISON_COLUMNS if column.is_number and not column.name.endswith(ENDS[1:])]
# For the other columns, more is better.
LESS_IS_BETTER = (
    "kl",
    "kl_worst_turn",
    "compression_s",
    "nll_delta",
    "cache_bytes_ratio",
    "compressed_bytes_ratio",
    "past_context_tokens",
    "past_context_nll",
    "baseline_past_context_nll",
)
SHARES = ("same_response", "top1_agreement", "accuracy_delta")
_FORM = re.compile(r"\s*([^<>=\s]+)\s*(<=|>=|=)\s*(\S+?)\s*(%?)\s*")


@dataclass(frozen=True)
class Bound:
    name: str  # of a column of the comparison, or of a metric
    sign: str  # "<=", ">=", or "=" for the side on which the name is better
    limit: float
    is_change_in_rating: bool = False

    def __str__(self) -> str:
        return f"{self.name}{self.sign}{self.limit:g}"

    @property
    def is_of_comparison(self) -> bool:
        return self.name in FIGURES or self.is_change_in_rating

    def with_side(self, kinds: Mapping[str, Kind]) -> "Bound":
        """Replaces "=" by the side that it stands for."""
        if is_change_in_rating(self.name, kinds):
            bound = self._allowing_a_loss() if self.sign == "=" else self
            return replace(bound, is_change_in_rating=True)
        if self.sign != "=":
            return self
        if self.name == "accuracy_delta":
            return self._allowing_a_loss()
        less_is_better = self.name in LESS_IS_BETTER if self.is_of_comparison else kinds[self.name].lowest_first
        return Bound(self.name, "<=" if less_is_better else ">=", self.limit)

    def is_on(self, metric: str) -> bool:
        """Tells whether it bounds this metric, or the change in it."""
        return self.name in (metric, metric + DELTA)

    def _allowing_a_loss(self) -> "Bound":
        """Reads "within 2 points" as a loss of at most that many."""
        return Bound(self.name, ">=", -abs(self.limit))


def is_change_in_rating(name: str, kinds: Mapping[str, Kind]) -> bool:
    return name.startswith("judge_") and name not in kinds and name.removesuffix(DELTA) in kinds


def read_bounds(given: Mapping[str, object] | Iterable[str] | str) -> list[Bound]:
    """Takes texts such as `kl=0.02` and `accuracy>=80%`, or a mapping from names to limits."""
    if isinstance(given, Mapping):
        given = [f"{name}={limit}" for name, limit in given.items()]
    return [_read_bound(text) for text in ([given] if isinstance(given, str) else given)]


def _read_bound(text: str) -> Bound:
    found = _FORM.fullmatch(str(text))
    try:
        limit = float(found[3]) if found else math.nan
    except ValueError:
        limit = math.nan
    if not (found and math.isfinite(limit)):
        raise InputError(
            f"--within takes NAME=NUMBER, such as kl=0.02, and not {text}. Repeat the flag for several bounds."
        )
    return Bound(found[1], found[2], limit / 100 if found[4] else limit)


def require_known_names(bounds: Sequence[Bound], kinds: Mapping[str, Kind]) -> None:
    for bound in bounds:
        if is_change_in_rating(bound.name, kinds):
            continue
        if not bound.is_of_comparison and bound.name not in kinds:
            if bound.name in BUILT_IN_NAMES and kinds:
                require_metric(bound.name, kinds)
            hint = suggest(bound.name, [*FIGURES, *kinds])
            raise InputError(f"{bound.name} is no column of the comparison, and no metric of these runs. {hint}")
        is_share = bound.name in SHARES if bound.is_of_comparison else kinds[bound.name].is_share
        if is_share and abs(bound.limit) > 1:
            raise InputError(f"{bound.name} is a share of 1. Write {bound.limit / 100:g} or {bound.limit:g}%.")
