"""Compares runs with their baselines: aligns their turns and tokens, and makes the tables of what differs."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from harness.analysis import intervals
from harness.analysis import number_formats as formats
from harness.analysis.baselines import Pair, differing_keys, shared_turns
from harness.analysis.columns import ENDS, TURN_ROW_COLUMNS, Column, Row, compression_seconds, estimate_columns
from harness.analysis.intervals import Estimate, Floats, numbered, unit_sums
from harness.analysis.judged import DELTA, is_change_in_rating, rating_delta, rating_names
from harness.analysis.run_metrics import RunMetrics
from harness.analysis.run_state import answering_runs, is_one_stream
from harness.analysis.tables import labelled_table
from harness.analysis.timing import counted_laps, speed_ratio
from harness.cache import GROUP
from harness.metrics import Kind
from harness.metrics.requested import ACCURACY
from harness.records import Predictions, TurnKey, TurnRecord, first_difference
from harness.store.comparisons import Floor, conversations_of, predictions_for, read_timing
from harness.store.layout import TEACHER_FORCED
from harness.store.saved_run import SavedRun
from harness.tasks import Task

# Rounding adds about its own KL to a cache's, so below this many floors it is the larger part of the figure.
_FLOORS_OF_ROUNDING = 2

_past_context_loss = partial(Column, dtype="float64", show="{:.2f}".format, in_terminal=False)
COMPARISON_COLUMNS = (
    Column("baseline_run_id", "str"),
    Column("paired_turns", "int64"),
    Column("paired_tokens", "int64", heading="paired tokens", show=formats.count, in_terminal=False),
    Column("tells_nothing", "bool"),
    *estimate_columns("same_response", "same answers", formats.percent),
    *estimate_columns("kl", "KL, nats", formats.nats),
    Column("kl_worst_turn", "float64", heading="worst turn's KL", show=formats.nats, in_terminal=False),
    Column("kl_floor", "float64", heading="KL floor", show=formats.nats, in_terminal=False),
    Column("within_rounding", "bool"),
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
FIGURES = [column.name for column in COMPARISON_COLUMNS if column.is_number and not column.name.endswith(ENDS[1:])]
# For the other columns, more is better.
LESS_IS_BETTER = (
    "kl",
    "kl_worst_turn",
    "kl_floor",
    "compression_s",
    "nll_delta",
    "cache_bytes_ratio",
    "compressed_bytes_ratio",
    "past_context_tokens",
    "past_context_nll",
    "baseline_past_context_nll",
)
SHARES = ("same_response", "top1_agreement", "accuracy_delta")
_PAIRED_TURN_COLUMNS = (
    Column("baseline_run_id", "str"),
    *TURN_ROW_COLUMNS,
    Column("same_response", "boolean"),
    Column("first_divergence", "Int64"),
    Column("paired_tokens", "int64"),
    Column("past_context_tokens", "int64"),
    Column("kl", "float64"),
    Column("top1_agreement", "float64"),
    Column("nll_delta", "float64"),
)


@dataclass(frozen=True)
class AlignedTokens:
    """An array for each figure, with an entry for each compared token. NaN stands for what was not measured."""

    row: np.ndarray  # of the token's turn
    position: np.ndarray
    past_context: np.ndarray  # there, `kl` and `top1_agreement` are NaN
    kl: Floats
    top1_agreement: Floats
    nll: Floats
    baseline_nll: Floats

    def __len__(self) -> int:
        return len(self.row)

    def where(self, chosen: np.ndarray) -> Self:
        return type(self)(**{name: values[chosen] for name, values in vars(self).items()})


@dataclass(frozen=True)
class AlignedPair:
    pair: Pair
    turns: list[tuple[TurnRecord, TurnRecord]]  # the run's and the baseline's, in the baseline's order
    indices: np.ndarray  # [turns, 2], of those turns in their own runs
    metrics: tuple[RunMetrics, RunMetrics]
    is_forced: list[bool]  # whether each turn has been through teacher forcing
    tokens: AlignedTokens
    evicted: bool  # by either side, in the tokens that are compared
    kl_floor: float  # NaN where it was not measured

    @property
    def awaits_forcing(self) -> bool:
        return self.pair.logits_can_differ and not all(self.is_forced)

    @property
    def within(self) -> AlignedTokens:
        """The tokens inside the trained context."""
        return self.tokens.where(~self.tokens.past_context)

    @property
    def marks(self) -> Floats:
        return self.values(ACCURACY)

    def values(self, metric: str) -> Floats:
        """[turns, 2], for the run and the baseline. NaN stands for a turn that lacks the metric."""
        sides = zip(self.metrics, self.indices.T, strict=True)
        return np.column_stack([metrics.column(metric)[indices] for metrics, indices in sides])

    @property
    def compresses(self) -> bool:
        """Whether either side read a prompt whole and then compressed it, so that its peak hides what it saves."""
        return any(turn.measures.compressed_cache_bytes is not None for both in self.turns for turn in both)

    def decoding_caches(self) -> tuple[int, int]:
        """The bytes of both largest caches while answering, which is after any compression of the prompt."""
        return self.largest(decoding_bytes)

    def decoding_caches_within(self) -> tuple[int, int]:
        """`decoding_caches` over only the span that KL covers."""
        if not self.tokens.past_context.any():
            return self.decoding_caches()
        last = self.within.position.max(initial=-1)

        def peak(run: SavedRun) -> int:
            return int(run.token_column("cache_bytes")[run.token_column("position") <= last].max(initial=0))

        return peak(self.pair.run), peak(self.pair.baseline)

    def largest(self, size: Callable[[TurnRecord], int]) -> tuple[int, int]:
        return max(size(turn) for turn, _ in self.turns), max(size(base) for _, base in self.turns)


class Comparison:
    """Runs against their baselines, each on all the turns that it shares with its own."""

    def __init__(self, run_metrics: Sequence[RunMetrics], pairs: Sequence[Pair]) -> None:
        self.run_metrics = run_metrics
        self.pairs = pairs

    @cached_property
    def aligned_pairs(self) -> list[AlignedPair]:
        by_run = {metrics.run: metrics for metrics in self.run_metrics}
        return [_align(pair, (by_run[pair.run], by_run[pair.baseline])) for pair in self.pairs]

    @cached_property
    def table(self) -> pd.DataFrame:
        return comparison_table(self.run_metrics, self.aligned_pairs)


def is_comparison_column(name: str, kinds: Mapping[str, Kind]) -> bool:
    """A user's metric comes before a column of the same name."""
    return name not in kinds and (name in FIGURES or is_change_in_rating(name, kinds))


def rounding_limit(kl_floor: float) -> float:
    """A KL below this is within rounding."""
    return _FLOORS_OF_ROUNDING * kl_floor


def on_common_turns(pairs: Sequence[AlignedPair]) -> list[AlignedPair]:
    """Narrows each baseline's pairs to the turns and tokens that all of them have."""
    by_baseline = defaultdict(list)
    for aligned in pairs:
        by_baseline[aligned.pair.baseline].append(aligned)
    narrowed: dict[Pair, AlignedPair] = {}
    for peers in by_baseline.values():
        by_pair = {aligned.pair: _spans(aligned) for aligned in peers}
        spans = [found for found in by_pair.values() if found]
        if all(found == spans[0] for found in spans):
            continue
        common = {key: _overlap([found[key] for found in spans]) for key in set.intersection(*map(set, spans))}
        narrowed |= {aligned.pair: _narrowed(aligned, common) for aligned in peers if by_pair[aligned.pair]}
    return [narrowed.get(aligned.pair, aligned) for aligned in pairs]


def comparison_caveats(pairs: Sequence[AlignedPair], labels: Mapping[str, str]) -> Iterator[str]:
    for aligned in pairs:
        pair = aligned.pair
        run = labels[pair.run.run_id]
        baseline = labels[pair.baseline.run_id]
        if pair.other_differences:
            yield f"{run} also differs from its baseline {baseline} in {', '.join(pair.other_differences)}."
        if pair.run.turns and pair.baseline.turns and not aligned.turns:
            yield f"{run} and its baseline {baseline} have no turn in common."
        if pair.logits_can_differ and any(turn.dropped_turns for turn in pair.baseline.turns):
            yield f"{baseline} dropped turns, and KL is measured on its shortened stream, not on all that {run} read."
        if answering_runs([pair.run]) and aligned.tokens.past_context.any():
            yield (
                f"Past the trained context, the loss of {run} is on the answers of {baseline}. Those favour their "
                "author however broken they are, so judge quality there by task=score."
            )
    unknown = sum(map(_lacks_floor, pairs))
    if unknown:
        yield (
            f"{unknown} of the compared runs are in 16 bits and have no kl_floor, so a small KL may be only rounding. "
            f"To measure it, delete each one's {TEACHER_FORCED} and run `compare`."
        )
    waiting = sum(aligned.awaits_forcing and not aligned.pair.has_failed for aligned in pairs)
    if waiting:
        yield f"KL, agreement and loss are missing for {waiting} of the compared runs. The command `compare` adds them."


def comparison_table(run_metrics: Sequence[RunMetrics], pairs: Sequence[AlignedPair]) -> pd.DataFrame:
    """A row for each pair. Each of a judge's ratings adds columns for the change in it."""
    ratings = rating_names(run_metrics) if pairs else []
    columns = [*COMPARISON_COLUMNS, *(column for name in ratings for column in estimate_columns(name + DELTA))]
    rows = {aligned.pair.run: [_pair_row(aligned, ratings)] for aligned in pairs}
    runs = [metrics.run for metrics in run_metrics]
    return labelled_table(runs, [rows.get(run, []) for run in runs], columns)


def paired_turns_table(runs: Sequence[SavedRun], pairs: Sequence[AlignedPair]) -> pd.DataFrame:
    rows = {aligned.pair.run: list(_turn_rows(aligned)) for aligned in pairs}
    return labelled_table(runs, [rows.get(run, []) for run in runs], _PAIRED_TURN_COLUMNS)


def _lacks_floor(aligned: AlignedPair) -> bool:
    has_kl = not np.isnan(aligned.tokens.kl).all()
    return aligned.pair.baseline.manifest.dtype != "float32" and has_kl and math.isnan(aligned.kl_floor)


def _spans(aligned: AlignedPair) -> dict[TurnKey, range | None]:
    """Each turn that the run answered, with its compared positions inside the context if it has any."""
    within = aligned.within
    rows, firsts, counts = np.unique(within.row, return_index=True, return_counts=True)
    starts = within.position[firsts]
    by_row = dict(zip(rows.tolist(), map(range, starts.tolist(), (starts + counts).tolist()), strict=True))
    losses = aligned.pair.run.task.scored_losses  # a text that overflowed has been scored up to there
    turns = enumerate(aligned.turns)
    return {turn.key: by_row.get(row) for row, (turn, _) in turns if turn.is_answered or losses(turn)}


def _overlap(spans: Sequence[range | None]) -> range | None:
    present = [span for span in spans if span is not None]
    return range(max(span.start for span in present), min(span.stop for span in present)) if present else None


def _narrowed(aligned: AlignedPair, spans: Mapping[TurnKey, range | None]) -> AlignedPair:
    is_kept = np.array([turn.key in spans for turn, _ in aligned.turns])
    by_row = [spans.get(turn.key) or range(0) for turn, _ in aligned.turns]
    starts, stops = np.array([(span.start, span.stop) for span in by_row]).T[:, aligned.tokens.row]
    is_inside = (starts <= aligned.tokens.position) & (aligned.tokens.position < stops)
    tokens = aligned.tokens.where(is_kept[aligned.tokens.row] & (is_inside | aligned.tokens.past_context))
    return dataclasses.replace(
        aligned,
        turns=list(itertools.compress(aligned.turns, is_kept)),
        indices=aligned.indices[is_kept],
        is_forced=list(itertools.compress(aligned.is_forced, is_kept)),
        tokens=dataclasses.replace(tokens, row=(is_kept.cumsum() - 1)[tokens.row]),
    )


def _peak_bytes(turn: TurnRecord) -> int:
    return turn.measures.cache_bytes or 0


def decoding_bytes(turn: TurnRecord) -> int:
    compressed = turn.measures.compressed_cache_bytes
    if compressed is None:
        return _peak_bytes(turn)
    # The first token's figure may be from before the compression.
    return max([compressed, *turn.tokens.cache_bytes[1:]])


def _align(pair: Pair, metrics: tuple[RunMetrics, RunMetrics]) -> AlignedPair:
    shared = shared_turns(pair)
    predicted = predictions_for(pair.run.path, pair.baseline) if pair.logits_can_differ else {}
    columns: dict[str, list[Any]] = {field.name: [] for field in dataclasses.fields(AlignedTokens)}
    turns: list[tuple[TurnRecord, TurnRecord]] = []
    indices = []
    is_forced = []
    evicted = False
    baseline_indices = itertools.count()
    for sha256, baseline_turns in conversations_of(pair.baseline).items():
        conversation = predicted.get(sha256)
        for number, (base, baseline_index) in enumerate(zip(baseline_turns, baseline_indices, strict=False)):
            index = shared.get(base.key)
            if index is None:
                continue
            turn = pair.run.turns[index]
            predictions = conversation.turns[number] if conversation else None
            token_count = _add_tokens(columns, len(turns), turn, base, predictions, pair.run.task)
            turns.append((turn, base))
            indices.append((index, baseline_index))
            is_forced.append(predictions is not None)
            evicted |= conversation is not None and conversation.evicted
            if predictions is None or len(predictions.nll) < token_count:  # some figures are from the runs themselves
                evicted |= bool(turn.measures.evicted_tokens or base.measures.evicted_tokens)

    dtypes = {"row": np.int64, "position": np.int64, "past_context": np.bool_}
    tokens = AlignedTokens(**{name: np.array(values, dtypes.get(name, float)) for name, values in columns.items()})
    floor = _mean_floor([conversation.floor for conversation in predicted.values() if conversation.floor])
    both_indices = np.array(indices, np.int64).reshape(-1, 2)
    return AlignedPair(pair, turns, both_indices, metrics, is_forced, tokens, evicted, floor)


def _mean_floor(floors: Sequence[Floor]) -> float:
    tokens = sum(floor.tokens for floor in floors)
    return math.fsum(floor.kl * floor.tokens for floor in floors) / tokens if tokens else math.nan


def _add_tokens(
    columns: dict[str, list[Any]],
    row: int,
    turn: TurnRecord,
    base: TurnRecord,
    predictions: Predictions | None,
    task: Task,
) -> int:
    """Appends one turn's tokens to the columns, and returns their number."""
    if not (turn.has_token_ids and base.has_token_ids):
        return 0
    positions = task.compared_positions(turn, base, len(predictions.nll) if predictions else None)
    count = len(positions)
    within = min(count, len(predictions.kl)) if predictions else count
    columns["row"] += [row] * count
    columns["position"] += positions
    columns["past_context"] += [False] * within + [True] * (count - within)

    forced = predictions or Predictions([], [], [], [])
    figures: dict[str, Sequence[float]] = {
        "kl": forced.kl,
        "top1_agreement": forced.agrees,
        "nll": forced.nll,
        "baseline_nll": forced.baseline_nll,
    }
    if predictions:  # past the context a given text was not fed, since both journals have its losses
        for name, side in (("nll", turn), ("baseline_nll", base)):
            start = positions.start + len(figures[name]) - side.tokens.position[0]
            figures[name] = [*figures[name], *task.scored_losses(side)[start:]]
    for name, values in figures.items():
        columns[name] += values[:count]
        columns[name] += [math.nan] * (count - len(values))
    return count


def _pair_row(aligned: AlignedPair, ratings: Sequence[str]) -> Row:
    pair = aligned.pair
    past = aligned.tokens.where(aligned.tokens.past_context)
    divergences = [index for index in _divergences(aligned) if index is not None]
    row: Row = {
        "baseline_run_id": pair.baseline.run_id,
        "paired_turns": len(aligned.turns),
        "paired_tokens": len(aligned.tokens),
        "tells_nothing": _tells_nothing(aligned),
        "within_rounding": False,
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
    by_prompt = not is_one_stream(pair.baseline) and prompts.max() > 0
    row["resampled"] = "prompts" if by_prompt else "blocks"
    estimates = _turn_estimates(aligned, prompts if by_prompt else intervals.blocks(len(prompts)))
    if pair.logits_can_differ and not aligned.awaits_forcing:  # or a part would stand for the whole
        tokens = aligned.within
        estimates |= _token_estimates(tokens, prompts[tokens.row] if by_prompt else intervals.blocks(len(tokens)))
        totals, counts = unit_sums(tokens.row, tokens.kl)
        row["kl_worst_turn"] = np.max(totals[counts > 0] / counts[counts > 0]) if len(tokens) else None
        row["kl_floor"] = aligned.kl_floor
        row["within_rounding"] = not row["tells_nothing"] and estimates["kl"].value < rounding_limit(aligned.kl_floor)
    if aligned.compresses:
        row["compressed_bytes_ratio"] = _size_ratio(aligned, decoding_bytes)
    timing = read_timing(pair.run, pair.baseline)
    if timing and timing.laps:
        estimates["decode_speed_ratio"] = speed_ratio(timing.laps)
        row["timed_steps"] = sum(len(lap.run_s) for lap in counted_laps(timing.laps))
        row["timed_batch_size"] = min(lap.rows for lap in timing.laps)
    for name in ratings:
        estimates[name + DELTA] = rating_delta(name, *aligned.metrics, (turn.key for turn, _ in aligned.turns))
    for name, estimate in estimates.items():
        row |= estimate.as_row(name)
    return row


def _tells_nothing(aligned: AlignedPair) -> bool:
    """Whether these are two caches of one model that never evicted or quantised a token."""
    pair = aligned.pair
    if not pair.logits_can_differ or any(key.startswith("model.") for key in differing_keys(pair.run, pair.baseline)):
        return False
    quantises = pair.run.spec.bits or pair.baseline.spec.bits
    return not (aligned.evicted or (quantises and (aligned.tokens.position > GROUP).any()))


def _same_responses(aligned: AlignedPair) -> list[bool | None]:
    """None stands for a turn in which one side has no answer."""
    task = aligned.pair.run.task
    same = []
    for turn, base in aligned.turns:
        have_answers = turn.is_answered and base.is_answered and task.response(turn) is not None
        same.append(task.response(turn) == task.response(base) if have_answers else None)
    return same


def _divergences(aligned: AlignedPair) -> list[int | None]:
    """The first token at which each turn's answers differ, where the two are known to share a vocabulary."""
    is_same_model = aligned.pair.run.manifest.model == aligned.pair.baseline.manifest.model
    indices = []
    for (turn, base), same, is_forced in zip(aligned.turns, _same_responses(aligned), aligned.is_forced, strict=True):
        is_comparable = same is False and turn.has_token_ids and base.has_token_ids and (is_forced or is_same_model)
        indices.append(first_difference(turn.response_ids, base.response_ids) if is_comparable else None)
    return indices


def _sums_of_present(units: np.ndarray, values: Floats) -> tuple[np.ndarray, np.ndarray]:
    is_present = ~np.isnan(values)
    return unit_sums(units[is_present], values[is_present])


def _turn_estimates(aligned: AlignedPair, units: np.ndarray) -> dict[str, Estimate]:
    same = np.array(_same_responses(aligned), float)
    gains = aligned.marks[:, 0] - aligned.marks[:, 1]
    size_ratio = _size_ratio(aligned, _peak_bytes)
    return {
        "same_response": intervals.share_interval(*_sums_of_present(units, same)),
        "accuracy_delta": intervals.difference_interval(*_sums_of_present(units, gains), of_shares=True),
        # Sizes are counted, not sampled, so they have no spread.
        "cache_bytes_ratio": Estimate(size_ratio, size_ratio, size_ratio),
    }


def _size_ratio(aligned: AlignedPair, size: Callable[[TurnRecord], int]) -> float:
    run_bytes, baseline_bytes = aligned.largest(size)
    is_known = all(turn.measures.cache_bytes is not None for turn, _ in aligned.turns)
    return run_bytes / baseline_bytes if is_known and baseline_bytes else math.nan


def _token_estimates(tokens: AlignedTokens, units: np.ndarray) -> dict[str, Estimate]:
    return {
        "kl": intervals.positive_mean_interval(*unit_sums(units, tokens.kl)),
        "top1_agreement": intervals.share_interval(*unit_sums(units, tokens.top1_agreement)),
        "nll_delta": intervals.mean_interval(*unit_sums(units, tokens.nll - tokens.baseline_nll)),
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
