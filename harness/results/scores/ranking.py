"""Ranks settings by a metric. Runs that differ only in their seed are one setting, and settings are paired by turn."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from harness.errors import InputError, suggest
from harness.metrics import BUILT_IN, Kind
from harness.metrics.requested import ACCURACY
from harness.results import intervals
from harness.results.compare.baselines import Baseline, is_baseline
from harness.results.intervals import Estimate
from harness.results.labels import run_labels
from harness.results.scores.run_metrics import ENDS, Measured, estimate, units_of
from harness.settings.keys import FILE_KEYS, IRRELEVANT

_SEEDS = ("seed", "cache.seed")
_SOURCE = tuple(f"prompts.{leaf}" for leaf in ("sha256", "id_field", "sheet"))
_READING = tuple(f"prompts.{leaf}" for leaf in FILE_KEYS)
_BY_TOKEN = ("length", "truncated", "repetition", "diversity", "mean_logprob")
RANKING_COLUMNS = (
    *("rank", "setting", "metric", *(f"{name}{end}" for name in ("mean", "difference") for end in ENDS)),
    *("against", "told_apart", "turns", "runs", "run_ids"),
)


@dataclass(frozen=True)
class Order:
    metric: str
    ascending: bool = False  # some built-in metrics always are
    baseline: Baseline | None = None  # the setting that differences are from, in place of the first


@dataclass(frozen=True)
class Ranking:
    metric: str
    kind: Kind
    lowest_first: bool
    table: pd.DataFrame  # a row for each setting, in order
    units: str  # what the intervals rest on, as in "20 prompts"
    caveats: Sequence[str]


def require_metric(name: str, kinds: Mapping[str, Kind]) -> None:
    if name in kinds:
        return
    if not kinds:
        raise InputError("These runs have no answers to rank. For losses and speeds, use compare without --metric.")
    hint = suggest(name, kinds)
    if name in (ACCURACY, "final_number"):
        hint = f"It needs references that are numbers. {suggest('', kinds)}"
    elif name in BUILT_IN:
        hint = "It needs " + ("references." if BUILT_IN[name].needs_references else "sampling.samples above 1.")
    raise InputError(f"These runs have no metric {name}. {hint}")


def rank(measured: Sequence[Measured], kinds: Mapping[str, Kind], order: Order) -> Ranking:
    require_metric(order.metric, kinds)
    metric, kind, baseline = order.metric, kinds[order.metric], order.baseline
    lowest_first = order.ascending or kind.lowest_first
    usable = [one for one in measured if metric in one.values and one.run.manifest["status"] == "done"]
    pools = _pools(usable)
    if len(pools) < 2:
        raise InputError(
            f"Ranking needs finished runs of two settings with {metric}, and these make {len(pools)}. "
            "Runs that differ only in their seed or choice of prompts are one setting."
        )
    every = _by_turn(pools, metric)
    common = every.dropna()
    if common.empty:
        raise InputError(f"These settings have no prompt with {metric} in common, so they cannot be ranked.")
    is_one_stream = any(one.is_one_stream for one in usable)
    units = units_of(common.index, is_one_stream)

    means = common.mean().round(12).sort_values(ascending=lowest_first, kind="stable")
    against = str(means.index[0]) if baseline is None else _baseline_of(pools, baseline)
    # The first is known only afterwards, so any pair of settings could have been the one compared.
    comparisons = math.comb(len(pools), 2) if baseline is None else len(pools) - 1
    rows = []
    for label, place in means.rank(method="min", ascending=lowest_first).items():
        gaps, pool = (common[label] - common[against]).to_numpy(), pools[str(label)]
        gap = intervals.difference_interval(np.bincount(units, gaps), np.bincount(units), kind.is_share, comparisons)
        gap = Estimate(0.0) if label == against else gap
        own = estimate(common[label].to_numpy(), units, pool[0].bounded(metric, kind))
        ids = " ".join(one.run.manifest["run_id"] for one in pool)
        apart = bool(gap.low > 0 or gap.high < 0)
        rows.append((int(place), label, metric, *own, *gap, against, apart, len(common), len(pool), ids))
    count = len(set(units))
    noun = f"block{'s' * (count != 1)} of one conversation" if is_one_stream else f"prompt{'s' * (count != 1)}"
    caveats = list(_caveats(metric, measured, usable, len(every), len(common)))
    return Ranking(
        metric, kind, lowest_first, pd.DataFrame(rows, columns=RANKING_COLUMNS), f"{count:,} {noun}", caveats
    )


def _pools(measured: Sequence[Measured]) -> dict[str, list[Measured]]:
    """By the setting's label."""
    pools, manifests = defaultdict(list), dict[str, Any]()
    for one in measured:
        manifest = one.run.manifest
        # In one long conversation, the choice of prompts changes each answer's context.
        pooled = {*_SEEDS, *(() if one.is_one_stream else IRRELEVANT)} - set(_READING)
        settings: dict[str, Any] = {key: value for key, value in one.run.settings.items() if key not in pooled}
        key = json.dumps([settings, manifest.get("template_sha256")], sort_keys=True)
        places = {name: value for name, value in one.run.settings.items() if name == "template.path"}
        manifests.setdefault(key, manifest | {"settings": settings | places})
        pools[key].append(one)
    return dict(zip(run_labels(list(manifests.values())), pools.values(), strict=True))


def _by_turn(pools: Mapping[str, Sequence[Measured]], metric: str) -> pd.DataFrame:
    """A column for each setting, of its means over seeds and samples."""
    sources = {tuple(one.run.settings.get(key) for key in _SOURCE) for pool in pools.values() for one in pool}
    # Within one file an id is enough, and so two wordings of a question are paired.
    is_one_file = len(sources) == 1 and next(iter(sources))[0] is not None
    columns = {}
    for label, pool in pools.items():
        scored = pd.concat([one.scored(metric) for one in pool])
        if not is_one_file:
            scored = scored[scored.columns.drop("prompt")].assign(words=scored["prompt"])
        columns[label] = scored.groupby(["prompt_id", "turn", *["words"] * (not is_one_file)], sort=False)[
            "value"
        ].mean()
    table = pd.concat(columns, axis=1, sort=False)
    is_recall = any(one.run.task == "recall" for pool in pools.values() for one in pool)  # each seed has its own trials
    return table if is_one_file or is_recall else table.droplevel("words")


def _baseline_of(pools: Mapping[str, Sequence[Measured]], baseline: Baseline) -> str:
    fitting = [label for label, pool in pools.items() if any(is_baseline(one.run, baseline) for one in pool)]
    if len(fitting) != 1:
        listed = "; ".join(fitting or pools)
        raise InputError(f"With --metric, --baseline must fit one setting, and it fits {len(fitting)} of: {listed}.")
    return fitting[0]


def _caveats(
    metric: str, measured: Sequence[Measured], usable: Sequence[Measured], turns: int, common: int
) -> Iterator[str]:
    if left_out := len(measured) - len(usable):
        yield f"The ranking leaves out {left_out} of {len(measured)} runs, which are unfinished or lack {metric}."
    if common < turns:
        yield f"The ranking covers only the {common:,} of {turns:,} turns that have {metric} under every setting."
    if metric in _BY_TOKEN and len({one.run.manifest["model"] for one in usable}) > 1:
        yield f"{metric} goes by tokens, so it does not compare between models whose tokenizers differ."
    if metric == "mean_logprob":
        yield "mean_logprob tells how predictable the answers were, not how good."
