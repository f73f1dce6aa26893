"""The comparison's tables: a row for each pair of runs, and one for each turn that they share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.cache import GROUP
from harness.results import intervals
from harness.results.compare.alignment import Paired
from harness.results.compare.baselines import Pair, differing_keys
from harness.results.intervals import Estimate
from harness.results.tables import Row, labelled_table
from harness.store.saved_run import SavedRun, attempts_of, environment

_ESTIMATES = (
    "same_response",
    "kl",
    "top1_agreement",
    "nll_delta",
    "accuracy_delta",
    "cache_bytes_ratio",
    "decode_speed_ratio",
)
_COLUMNS = (
    {"baseline_run_id": "str", "paired_turns": "int64", "paired_tokens": "int64", "tells_nothing": "bool"}
    | {f"{name}{end}": "float64" for name in _ESTIMATES for end in ("", "_low", "_high")}
    | {"first_divergence_p50": "float64", "past_context_tokens": "int64"}
    | {"past_context_nll": "float64", "baseline_past_context_nll": "float64"}
    | {"resampled": "str", "other_differences": "str"}
)
_TURN_COLUMNS = (
    {"baseline_run_id": "str", "prompt_id": "str", "turn": "int64", "sample_index": "int64", "category": "str"}
    | {"same_response": "boolean", "first_divergence": "Int64", "paired_tokens": "int64"}
    | {"past_context_tokens": "int64"}
    | {"kl": "float64", "top1_agreement": "float64", "nll_delta": "float64"}
)


def comparison_table(runs: Sequence[SavedRun], pairs: Sequence[Paired]) -> pd.DataFrame:
    rows = {paired.pair.run.path: [_pair_row(paired)] for paired in pairs}
    return labelled_table(runs, [rows.get(run.path, []) for run in runs], _COLUMNS)


def paired_turns_table(runs: Sequence[SavedRun], pairs: Sequence[Paired]) -> pd.DataFrame:
    rows = {paired.pair.run.path: list(_turn_rows(paired)) for paired in pairs}
    return labelled_table(runs, [rows.get(run.path, []) for run in runs], _TURN_COLUMNS)


def comparison_caveats(pairs: Sequence[Paired], labels: Mapping[str, str]) -> Iterator[str]:
    for paired in pairs:
        pair = paired.pair
        run, baseline = (labels[side.manifest["run_id"]] for side in (pair.run, pair.baseline))
        if pair.other_differences:
            yield f"{run} also differs from its baseline {baseline} in {', '.join(pair.other_differences)}."
        if paired.turns.empty:
            yield f"{run} and its baseline {baseline} have no turn in common."
        if any(turn["dropped_turns"] for turn in pair.baseline.turns) and pair.predicts_otherwise:
            yield f"{baseline} dropped turns, and KL is measured on its shortened stream, not on all that {run} read."
        if pair.run.task == "generate" and paired.tokens["past_context"].any():
            yield (
                f"Past the trained context, the loss of {run} is on the answers of {baseline}. Those favour their "
                "author however broken they are, so judge quality there by task=score."
            )
    if any(paired.pair.run.manifest["dtype"] != "float32" and paired.tokens["kl"].notna().any() for paired in pairs):
        yield "In 16 bits, rounding alone gives some KL. Check a small one with model.dtype=float32."
    if waiting := sum(bool(paired.unfollowed) and not paired.pair.has_failed for paired in pairs):
        yield f"KL, agreement and loss are missing for {waiting} of the compared runs. The command `compare` adds them."


def why_untimed(pairs: Sequence[Pair[SavedRun]]) -> list[str]:
    """Each reason for which a pair that decodes has no speed ratio."""
    return list(dict.fromkeys(filter(None, (_why_speeds_differ(pair) for pair in pairs if pair.run.task != "score"))))


def _why_speeds_differ(pair: Pair[SavedRun]) -> str | None:
    """A reason, other than what is compared, for which two runs' speeds may differ."""
    sides = (pair.run, pair.baseline)
    attempts = [attempt for side in sides for attempt in attempts_of(side.manifest)]
    machines = [environment(attempt) | {"platform": None, "memory_bytes": None} for attempt in attempts]
    if any(turn.get("shared_batch") for side in sides for turn in side.turns):
        return "shared batches"
    if "runner.batch_size" in differing_keys(*sides) or len({side.manifest.get("batch_limit") for side in sides}) > 1:
        return "other batch sizes"
    if len({any(turn["measures"].get("shared_prefill_tokens") for turn in side.turns) for side in sides}) > 1 and any(
        side.largest_batch > 1 for side in sides
    ):
        return "other work in the batch"
    is_asked = {"model.attention", "model.kernels"}.intersection(differing_keys(*sides))
    if len({side.manifest.get("attention") == "native" for side in sides}) > 1 and not is_asked:
        return "other attention kernels (see model.attention=eager)"
    if any(machine != machines[0] for machine in machines) or len({attempt["device"] for attempt in attempts}) > 1:
        return "other hardware or versions"
    return "a shared machine" if any(attempt.get("workers_on_machine", 1) > 1 for attempt in attempts) else None


def _pair_row(paired: Paired) -> Row:
    pair, turns, tokens = paired.pair, paired.turns, paired.tokens
    past, estimates = tokens[tokens["past_context"]], dict.fromkeys(_ESTIMATES, Estimate(math.nan))
    row = {
        "baseline_run_id": pair.baseline.manifest["run_id"],
        "paired_turns": len(turns),
        "paired_tokens": len(tokens),
        "tells_nothing": _tells_nothing(paired),
        "first_divergence_p50": turns["first_divergence"].astype(float).dropna().median() if len(turns) else None,
        "past_context_tokens": len(past),
        "past_context_nll": past["nll"].mean(skipna=False),
        "baseline_past_context_nll": past["baseline_nll"].mean(skipna=False),
        "resampled": None,
        "other_differences": ", ".join(pair.other_differences) or None,
    }
    if len(turns):
        by_prompt = (
            pair.baseline.settings.get("prompts.conversation") != "continuous" and turns["prompt_id"].nunique() > 1
        )
        row["resampled"] = "prompts" if by_prompt else "blocks"
        estimates |= _turn_estimates(paired, by_prompt)
        if not paired.unfollowed:  # a part would stand for the whole
            estimates |= _token_estimates(paired, by_prompt)
    for name, estimate in estimates.items():
        row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row


def _tells_nothing(paired: Paired) -> bool:
    """Two caches of one model that never evicted or quantised a token."""
    pair = paired.pair
    keys = differing_keys(pair.run, pair.baseline)
    if not pair.predicts_otherwise or any(key.startswith("model.") for key in keys):
        return False
    quantises = any(side.settings["cache.bits"] for side in (pair.run, pair.baseline))
    return not (paired.evicted or (quantises and (paired.tokens["position"] > GROUP).any()))


def _sums(units: Any, values: "pd.Series[float]") -> tuple[np.ndarray, np.ndarray]:
    """Each unit's total and number of items."""
    return np.bincount(units, values), np.bincount(units)


def _turn_estimates(paired: Paired, by_prompt: bool) -> dict[str, Estimate]:
    turns = paired.turns
    units = pd.factorize(turns["prompt_id"])[0] if by_prompt else intervals.blocks(len(turns))
    answered, marked = turns["same_response"].notna(), turns["accuracy_delta"].notna()
    # Sizes are counted, not sampled, so they have no spread.
    sizes = (
        float(turns["cache_bytes"].max() / turns["baseline_cache_bytes"].max())
        if turns["baseline_cache_bytes"].any()
        else math.nan
    )
    gains = _sums(units[marked], turns["accuracy_delta"][marked])
    found = {
        "same_response": intervals.share_interval(*_sums(units[answered], turns["same_response"][answered])),
        "accuracy_delta": intervals.difference_interval(*gains, of_shares=True),
        "cache_bytes_ratio": Estimate(sizes, sizes, sizes),
    }
    if _why_speeds_differ(paired.pair) is None:
        names = ("decoded", "decode_s", "baseline_decoded", "baseline_decode_s")
        found["decode_speed_ratio"] = intervals.speed_ratio_interval(
            *(np.bincount(units, turns[name]) for name in names)
        )
    return found


def _token_estimates(paired: Paired, by_prompt: bool) -> dict[str, Estimate]:
    tokens = paired.within
    if not paired.pair.predicts_otherwise:
        return {}
    units = pd.factorize(paired.turns["prompt_id"])[0][tokens["row"]] if by_prompt else intervals.blocks(len(tokens))
    return {
        "kl": intervals.positive_mean_interval(*_sums(units, tokens["kl"])),
        "top1_agreement": intervals.share_interval(*_sums(units, tokens["top1_agreement"])),
        "nll_delta": intervals.mean_interval(*_sums(units, tokens["nll"] - tokens["baseline_nll"])),
    }


def _turn_rows(paired: Paired) -> Iterator[Row]:
    tokens = paired.tokens.assign(nll_delta=paired.tokens["nll"] - paired.tokens["baseline_nll"])
    within = tokens[~tokens["past_context"]].groupby("row")[["kl", "top1_agreement", "nll_delta"]].mean(skipna=False)
    counts = np.bincount(tokens["row"], minlength=len(paired.turns))
    past = counts - np.bincount(paired.within["row"], minlength=len(paired.turns))
    for row in paired.turns.join(within).assign(paired_tokens=counts, past_context_tokens=past).to_dict("records"):
        same = None if math.isnan(row["same_response"]) else bool(row["same_response"])
        yield {str(name): value for name, value in row.items()} | {
            "baseline_run_id": paired.pair.baseline.manifest["run_id"],
            "same_response": same,
        }


def comparable(rows: pd.DataFrame) -> pd.DataFrame:
    """Of each baseline's runs with a KL, those measured on as many tokens as most are. Only these can be ranked."""
    rows = rows[~rows["tells_nothing"]].dropna(subset="kl")
    tokens = rows["paired_tokens"] - rows["past_context_tokens"]
    return rows[tokens == tokens.groupby(rows["baseline_run_id"]).transform(lambda counts: counts.mode().max())]
