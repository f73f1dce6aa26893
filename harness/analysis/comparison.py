"""The comparison's tables: a row for each pair of runs, and one for each turn that they share."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter

import numpy as np
import pandas as pd

from harness.analysis import intervals
from harness.analysis import number_formats as formats
from harness.analysis.alignment import AlignedPair, AlignedTokens
from harness.analysis.baselines import differing_keys
from harness.analysis.columns import Column, Row, compression_seconds, estimate_columns
from harness.analysis.intervals import Estimate, Floats
from harness.analysis.run_metrics import numbered
from harness.analysis.speed_ratios import counted_laps, speed_ratio
from harness.analysis.tables import labelled_table
from harness.cache import GROUP
from harness.records import first_difference
from harness.store.comparisons import read_timing
from harness.store.saved_run import SavedRun

# Past the context an answer favours its author, so these losses are shown only for a given text.
_past_context_loss = partial(
    Column, dtype="float64", show="{:.2f}".format, in_terminal=False, needs=attrgetter("scores_text")
)

COMPARISON_COLUMNS = (
    Column("baseline_run_id", "str"),
    Column("paired_turns", "int64"),
    Column("paired_tokens", "int64", heading="paired tokens", show=formats.count, in_terminal=False),
    Column("tells_nothing", "bool"),
    *estimate_columns("same_response", "same answers", formats.percent),
    *estimate_columns("kl", "KL, nats", formats.nats),
    Column("kl_worst_turn", "float64", heading="worst turn's KL", show=formats.nats, in_terminal=False),
    *estimate_columns("top1_agreement", "same top token", formats.percent),
    *estimate_columns("nll_delta", "change in loss", formats.signed_nats),
    *estimate_columns("accuracy_delta", "accuracy, points", formats.points),
    *estimate_columns("cache_bytes_ratio", "cache ratio", formats.ratio),
    Column("compressed_bytes_ratio", "float64", heading="compressed ratio", show=formats.ratio),
    *estimate_columns("decode_speed_ratio", "speed ratio", formats.ratio),
    Column("compression_s", "float64", heading="compression, s", show=formats.seconds),
    Column("first_divergence_p50", "float64", heading="first other token", show="{:,g}".format, in_terminal=False),
    Column("past_context_tokens", "int64"),
    _past_context_loss("past_context_nll", heading="loss past context"),
    _past_context_loss("baseline_past_context_nll", heading="baseline's there"),
    Column("resampled", "str"),
    Column("other_differences", "str"),
    Column("timed_steps", "Int64"),
    Column("timed_batch_size", "Int64"),
)
_PAIRED_TURN_COLUMNS = (
    Column("baseline_run_id", "str"),
    Column("prompt_id", "str"),
    Column("turn", "int64"),
    Column("sample_index", "int64"),
    Column("category", "str"),
    Column("same_response", "boolean"),
    Column("first_divergence", "Int64"),
    Column("paired_tokens", "int64"),
    Column("past_context_tokens", "int64"),
    Column("kl", "float64"),
    Column("top1_agreement", "float64"),
    Column("nll_delta", "float64"),
)


def comparison_table(runs: Sequence[SavedRun], pairs: Sequence[AlignedPair]) -> pd.DataFrame:
    rows = {aligned.pair.run: [_pair_row(aligned)] for aligned in pairs}
    return labelled_table(runs, [rows.get(run, []) for run in runs], COMPARISON_COLUMNS)


def paired_turns_table(runs: Sequence[SavedRun], pairs: Sequence[AlignedPair]) -> pd.DataFrame:
    rows = {aligned.pair.run: list(_turn_rows(aligned)) for aligned in pairs}
    return labelled_table(runs, [rows.get(run, []) for run in runs], _PAIRED_TURN_COLUMNS)


def _pair_row(aligned: AlignedPair) -> Row:
    pair = aligned.pair
    past = aligned.tokens.where(aligned.tokens.past_context)
    divergences = [index for index in _divergences(aligned) if index is not None]
    row: Row = dict.fromkeys(column.name for column in COMPARISON_COLUMNS)
    row |= {
        "baseline_run_id": pair.baseline.run_id,
        "paired_turns": len(aligned.turns),
        "paired_tokens": len(aligned.tokens),
        "tells_nothing": _tells_nothing(aligned),
        "first_divergence_p50": np.median(divergences) if divergences else None,
        "past_context_tokens": len(past),
        "past_context_nll": past.nll.mean() if len(past) else None,
        "baseline_past_context_nll": past.baseline_nll.mean() if len(past) else None,
        "compression_s": compression_seconds(pair.run),
        "other_differences": ", ".join(pair.other_differences) or None,
    }
    if not aligned.turns:
        return row

    prompts = numbered(turn.prompt_id for turn, _ in aligned.turns)
    by_prompt = pair.baseline.spec.prompts.conversation != "continuous" and prompts.max() > 0
    row["resampled"] = "prompts" if by_prompt else "blocks"
    estimates = _turn_estimates(aligned, prompts if by_prompt else intervals.blocks(len(prompts)))
    if pair.logits_can_differ and not aligned.awaits_forcing:  # or a part would stand for the whole
        tokens = aligned.within
        estimates |= _token_estimates(tokens, prompts[tokens.row] if by_prompt else intervals.blocks(len(tokens)))
        totals, counts = _sums(tokens.row, tokens.kl)
        row["kl_worst_turn"] = np.max(totals[counts > 0] / counts[counts > 0]) if len(tokens) else None
    if aligned.compresses and pair.run.capabilities.has_cache and pair.baseline.capabilities.has_cache:
        run_bytes, baseline_bytes = aligned.decoding_caches()
        row["compressed_bytes_ratio"] = run_bytes / baseline_bytes
    timing = read_timing(pair.run, pair.baseline)
    if timing and timing.laps:
        estimates["decode_speed_ratio"] = speed_ratio(timing.laps)
        row["timed_steps"] = sum(len(lap.run_s) for lap in counted_laps(timing.laps))
        row["timed_batch_size"] = min(lap.rows for lap in timing.laps)
    for name, estimate in estimates.items():
        row |= estimate.as_row(name)
    return row


def _tells_nothing(aligned: AlignedPair) -> bool:
    """Tells whether these are two caches of one model that never evicted or quantised a token."""
    pair = aligned.pair
    if not pair.logits_can_differ or any(key.startswith("model.") for key in differing_keys(pair.run, pair.baseline)):
        return False
    quantises = pair.run.spec.bits or pair.baseline.spec.bits
    return not (aligned.evicted or (quantises and (aligned.tokens.position > GROUP).any()))


def _same_responses(aligned: AlignedPair) -> list[bool | None]:
    """Tells for each turn whether the answers are equal, or gives None where one side has no answer."""
    answers = not aligned.pair.run.task.scores_text
    return [
        turn.response == base.response if answers and turn.is_answered and base.is_answered else None
        for turn, base in aligned.turns
    ]


def _divergences(aligned: AlignedPair) -> list[int | None]:
    """Gives the first token at which each turn's answers differ, where the two are known to share a vocabulary."""
    run = aligned.pair.run
    baseline = aligned.pair.baseline
    have_tokens = run.capabilities.has_tokenizer and baseline.capabilities.has_tokenizer
    is_same_model = have_tokens and run.manifest.model == baseline.manifest.model
    indices = []
    for (turn, base), same, is_forced in zip(aligned.turns, _same_responses(aligned), aligned.is_forced, strict=True):
        is_comparable = same is False and (is_forced or is_same_model)
        indices.append(first_difference(turn.response_ids, base.response_ids) if is_comparable else None)
    return indices


def _sums(units: np.ndarray, values: Floats) -> tuple[np.ndarray, np.ndarray]:
    """Gives each unit's total and its number of items."""
    return np.bincount(units, values), np.bincount(units)


def _sums_of_present(units: np.ndarray, values: Floats) -> tuple[np.ndarray, np.ndarray]:
    is_present = ~np.isnan(values)
    return _sums(units[is_present], values[is_present])


def _turn_estimates(aligned: AlignedPair, units: np.ndarray) -> dict[str, Estimate]:
    same = np.array(_same_responses(aligned), float)
    gains = aligned.marks[:, 0] - aligned.marks[:, 1]
    run_bytes, baseline_bytes = aligned.largest_caches()
    size_ratio = run_bytes / baseline_bytes if baseline_bytes and aligned.pair.run.capabilities.has_cache else math.nan
    return {
        "same_response": intervals.share_interval(*_sums_of_present(units, same)),
        "accuracy_delta": intervals.difference_interval(*_sums_of_present(units, gains), of_shares=True),
        # Sizes are counted, not sampled, so they have no spread.
        "cache_bytes_ratio": Estimate(size_ratio, size_ratio, size_ratio),
    }


def _token_estimates(tokens: AlignedTokens, units: np.ndarray) -> dict[str, Estimate]:
    return {
        "kl": intervals.positive_mean_interval(*_sums(units, tokens.kl)),
        "top1_agreement": intervals.share_interval(*_sums(units, tokens.top1_agreement)),
        "nll_delta": intervals.mean_interval(*_sums(units, tokens.nll - tokens.baseline_nll)),
    }


def _turn_rows(aligned: AlignedPair) -> Iterator[Row]:
    within = aligned.within
    by_turn = partial(np.bincount, minlength=len(aligned.turns))
    counts = by_turn(aligned.tokens.row)
    counts_within = by_turn(within.row)
    with np.errstate(invalid="ignore"):  # a turn may lie wholly past the context
        columns = {
            "same_response": _same_responses(aligned),
            "first_divergence": _divergences(aligned),
            "paired_tokens": counts.tolist(),
            "past_context_tokens": (counts - counts_within).tolist(),
            "kl": (by_turn(within.row, within.kl) / counts_within).tolist(),
            "top1_agreement": (by_turn(within.row, within.top1_agreement) / counts_within).tolist(),
            "nll_delta": (by_turn(within.row, within.nll - within.baseline_nll) / counts_within).tolist(),
        }
    for number, (turn, _) in enumerate(aligned.turns):
        row = {name: values[number] for name, values in columns.items()}
        yield row | turn.key._asdict() | {"category": turn.category, "baseline_run_id": aligned.pair.baseline.run_id}
