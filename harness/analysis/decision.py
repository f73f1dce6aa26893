"""`compare --within`: for each baseline, the setting with the least cache memory that stays within the bounds."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.columns import Row
from harness.analysis.comparison import FIGURES, LESS_IS_BETTER, SHARES, AlignedPair, Comparison, rounding_limit
from harness.analysis.intervals import is_clearly_negative, numbered, unit_sums, units_of
from harness.analysis.judged import DELTA, is_change_in_rating
from harness.analysis.labels import setting_labels
from harness.analysis.number_formats import metric_format, nats, significant
from harness.analysis.ranking import require_metric
from harness.analysis.run_state import WITHIN_ROUNDING, completed_share, completed_turns, is_finished, is_one_stream
from harness.errors import InputError
from harness.metrics import Kind
from harness.metrics.requested import BUILT_IN_NAMES
from harness.wording import suggest

_BOUND = re.compile(r"\s*([^<>=\s]+)\s*(<=|>=|=)\s*(\S+?)\s*(%?)\s*")

DECISION_COLUMNS = (
    "setting",
    "baseline",
    "is_within",
    "is_chosen",
    "reason",
    "cache_bytes",
    "baseline_cache_bytes",
    "decode_speed_ratio",
    "decode_speed_ratio_low",
    "decode_speed_ratio_high",
    "run_ids",
)

_Rows = Mapping[str, Mapping[Any, Any]]  # a table's rows, by run_id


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
        bound = replace(self, is_change_in_rating=is_change_in_rating(self.name, kinds))
        if self.sign != "=":
            return bound
        if bound.is_change_in_rating or self.name == "accuracy_delta":  # "within 2 points" allows a loss of that many
            return replace(bound, sign=">=", limit=-abs(self.limit))
        less_is_better = self.name in LESS_IS_BETTER if self.is_of_comparison else kinds[self.name].lowest_first
        return replace(bound, sign="<=" if less_is_better else ">=")


def read_bounds(given: Mapping[str, object] | Iterable[str] | str) -> list[Bound]:
    """Takes texts such as `kl=0.02` and `accuracy>=80%`, or a mapping from names to limits."""
    if isinstance(given, Mapping):
        given = [f"{name}={limit}" for name, limit in given.items()]
    return [_read_bound(text) for text in ([given] if isinstance(given, str) else given)]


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


def decision_table(
    bounds: Sequence[Bound], comparison: Comparison, summary: pd.DataFrame, guarded: Mapping[str, Kind]
) -> pd.DataFrame:
    """A row for each setting, the smallest cache first.

    A setting is within only if each of its seeds is, and if it is not clearly worse in a `guarded` metric.
    """
    compared = {row["run_id"]: row for row in comparison.table.to_dict("records")}
    summed = {row["run_id"]: row for row in summary.to_dict("records")}
    labels = setting_labels(run for pair in comparison.pairs for run in (pair.run, pair.baseline))
    by_setting = defaultdict(list)
    for aligned in comparison.aligned_pairs:
        by_setting[labels[aligned.pair.run.run_id], labels[aligned.pair.baseline.run_id]].append(aligned)
    rows: list[Row] = []
    for (setting, baseline), seeds in by_setting.items():
        reasons = itertools.chain(
            *(_objections(aligned, compared) for aligned in seeds),
            *(_beyond_bounds(aligned.pair.run.run_id, compared, summed, bounds) for aligned in seeds),
            _losses_in_quality(seeds, guarded, bounds),
        )
        reason = next(reasons, None)
        row = {"setting": setting, "baseline": baseline, "is_within": reason is None, "reason": reason}
        rows.append(row | _savings(seeds, compared))
    table = pd.DataFrame(rows, columns=DECISION_COLUMNS)
    # Of two caches of one size, one that is clearly faster comes first, and else the one closer to its baseline.
    timed_rows = pd.Series([compared[row["run_ids"].split()[0]]["timed_batch_size"] for row in rows], dtype="Int64")
    alike = [table["cache_bytes"], timed_rows.fillna(0)]  # ratios compare only at one batch size
    fastest = table["decode_speed_ratio_low"].where(table["is_within"]).groupby(alike).transform("max")
    is_slower = table["decode_speed_ratio_high"] < fastest
    divergences = [max(_clear_kl(compared[run_id]) for run_id in row["run_ids"].split()) for row in rows]
    # A cache that overflowed as its baseline did is small for that reason, so one that went on comes before it.
    answered = pd.Series([completed_share([aligned.pair.run for aligned in seeds]) for seeds in by_setting.values()])
    most_answered = answered.where(table["is_within"]).groupby(table["baseline"]).transform("max")
    is_eligible = table["is_within"] & (answered == most_answered)
    order = np.lexsort(np.array([divergences, is_slower, table["cache_bytes"]], float))
    table = table.iloc[order]
    table["is_chosen"] = is_eligible & (is_eligible.iloc[order].groupby(table["baseline"]).cumsum() == 1)
    return table.reset_index(drop=True)


def paired_values(seeds: Sequence[AlignedPair], name: str) -> pd.DataFrame:
    """The `run`'s and the `baseline`'s value of a metric, and the `prompt_id`, for each turn that both have."""
    values = pd.DataFrame(np.vstack([aligned.values(name) for aligned in seeds]), columns=["run", "baseline"])
    return values.assign(prompt_id=[turn.prompt_id for aligned in seeds for turn, _ in aligned.turns]).dropna()


def is_clearly_worse(seeds: Sequence[AlignedPair], name: str, kind: Kind) -> bool:
    """Whether a setting does worse than its baseline by a metric, in a one-sided paired test at 95%."""
    values = paired_values(seeds, name)
    gains = (values["run"] - values["baseline"]) * (-1 if kind.lowest_first else 1)
    units = units_of(numbered(values["prompt_id"]), is_one_stream(seeds[0].pair.baseline))
    return is_clearly_negative(*unit_sums(units, gains))


def _clear_kl(row: Mapping[Any, Any]) -> float:
    """Runs within rounding are all as close as can be shown."""
    return 0.0 if row["within_rounding"] else float(row["kl"])


def _read_bound(text: str) -> Bound:
    found = _BOUND.fullmatch(str(text))
    try:
        limit = float(found[3]) if found else math.nan
    except ValueError:
        limit = math.nan
    if not (found and math.isfinite(limit)):
        raise InputError(
            f"--within takes NAME=NUMBER, such as kl=0.02, and not {text}. Repeat the flag for several bounds."
        )
    return Bound(found[1], found[2], limit / 100 if found[4] else limit)


def _objections(aligned: AlignedPair, compared: _Rows) -> Iterator[str]:
    """Yields each reason for which a run's figures do not stand for its cache, whatever the bounds."""
    run = aligned.pair.run
    baseline = aligned.pair.baseline
    if not (is_finished(run) and is_finished(baseline)):
        yield "it or its baseline did not finish"
    if completed_share([run]) < completed_share([baseline]):
        yield f"it completed only {completed_turns([run])}, and its baseline {completed_turns([baseline])}"
    if len(aligned.turns) < sum(turn.has_output for turn in baseline.turns):
        yield "it lacks some of its baseline's turns"
    if compared[run.run_id]["tells_nothing"]:
        yield "it evicted and quantised nothing, so it was not put to the test"


def _beyond_bounds(run_id: str, compared: _Rows, summed: _Rows, bounds: Sequence[Bound]) -> Iterator[str]:
    for bound in bounds:
        row = (compared if bound.is_of_comparison else summed)[run_id]
        end = bound.name + ("_high" if bound.sign == "<=" else "_low")
        worst = row.get(end, row.get(bound.name))  # a count has no interval
        verb = "may be" if end in row else "is"
        if pd.isna(row.get(bound.name)):
            yield f"it has no {bound.name}"
        elif bound.name == "kl" and max(bound.limit, row["kl"]) < rounding_limit(row["kl_floor"]):
            yield f"its kl and the bound are both {WITHIN_ROUNDING}, with a kl_floor of {nats(row['kl_floor'])}"
        elif pd.isna(worst):
            yield f"there is too little data for an interval of {bound.name}"
        elif bound.sign == "<=" and worst > bound.limit:
            yield f"{bound.name} {verb} as high as {significant(worst)}"
        elif bound.sign == ">=" and worst < bound.limit:
            yield f"{bound.name} {verb} as low as {significant(worst)}"


def _losses_in_quality(
    seeds: Sequence[AlignedPair], guarded: Mapping[str, Kind], bounds: Sequence[Bound]
) -> Iterator[str]:
    """A small mean KL can hide the one turn that needed what was evicted. A bound on the metric overrules this."""
    for name, kind in guarded.items():
        values = paired_values(seeds, name)
        if values.empty or any(bound.name in (name, name + DELTA) for bound in bounds):
            continue
        if is_clearly_worse(seeds, name, kind):
            of_run, of_baseline = map(metric_format(kind), values[["run", "baseline"]].mean())
            yield f"its {name} is clearly worse, at {of_run} against {of_baseline}, and no bound on {name} allows that"


def _savings(seeds: Sequence[AlignedPair], compared: _Rows) -> Row:
    sizes = [aligned.decoding_caches() for aligned in seeds if aligned.turns]
    speeds = pd.DataFrame([compared[aligned.pair.run.run_id] for aligned in seeds])
    return {
        "cache_bytes": max((size for size, _ in sizes), default=math.nan),
        "baseline_cache_bytes": max((size for _, size in sizes), default=math.nan),
        "decode_speed_ratio": speeds["decode_speed_ratio"].median(),
        "decode_speed_ratio_low": speeds["decode_speed_ratio_low"].min(),
        "decode_speed_ratio_high": speeds["decode_speed_ratio_high"].max(),
        "run_ids": " ".join(speeds["run_id"]),
    }
