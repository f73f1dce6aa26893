"""The judge's tables: each run's score, whole and by turn and category, and a row for each verdict."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from harness.metrics import Kind
from harness.records import TurnKey, TurnRecord
from harness.results import intervals
from harness.results.columns import Column, Row, estimate_columns
from harness.results.compare.alignment import AlignedPair
from harness.results.intervals import Estimate
from harness.results.judged.scores import JudgedRun, judged_runs, judged_text
from harness.results.metrics.run_metrics import RunMetrics, mean_estimate, numbered, units_of
from harness.results.tables import labelled_table
from harness.store.judgments import LOSS, TIE, WIN, Judgment
from harness.store.saved_run import SavedRun

WHOLE = "all"
DELTA = "_delta"

_PAIRWISE_COLUMNS = (
    Column("opponent", "str"),
    *(Column(name, "Int64") for name in ("wins", "ties", "losses", "swap_changed", "longer_wins")),
    *estimate_columns("length_delta"),
)
_SCORE_COLUMNS = (
    Column("metric", "str"),
    Column("by", "str"),
    Column("turn", "Int64"),
    Column("category", "str"),
    *estimate_columns("mean"),
    Column("judged", "int64"),
    Column("failed", "int64"),
    Column("characters", "float64"),
    *_PAIRWISE_COLUMNS,
)
_VERDICT_COLUMNS = (
    Column("metric", "str"),
    Column("prompt_id", "str"),
    Column("turn", "int64"),
    Column("sample_index", "int64"),
    Column("category", "str"),
    Column("opponent", "str"),
    Column("shown_as", "str"),
    Column("score", "float64"),
    Column("explanation", "str"),
    Column("fault", "str"),
)

# Judgments, each with the turn that it is about.
_Judged = Sequence[tuple[Judgment, TurnRecord]]


def judge_table(measured: Sequence[RunMetrics], kinds: Mapping[str, Kind]) -> pd.DataFrame:
    def rows(judged_run: JudgedRun) -> Iterator[Row]:
        for place, judged in _parts(judged_run):
            yield place | _figures(judged_run, judged, kinds.get(judged_run.name, Kind()))

    return _table(measured, rows, _SCORE_COLUMNS)


def verdicts_table(measured: Sequence[RunMetrics]) -> pd.DataFrame:
    def rows(judged_run: JudgedRun) -> Iterator[Row]:
        for judgment, turn in _with_turns(judged_run):
            row = {"metric": judged_run.name, "category": turn.category, "opponent": judgment.opponent}
            for game, side in zip(judgment.games, "AB", strict=False):
                yield row | turn.key._asdict() | vars(game) | {"shown_as": side if judgment.opponent else None}

    return _table(measured, rows, _VERDICT_COLUMNS)


def with_rating_deltas(
    comparison: pd.DataFrame, pairs: Sequence[AlignedPair], measured: Sequence[RunMetrics]
) -> pd.DataFrame:
    """Adds to the comparison each run's change in rating from its baseline, over the turns that both were rated on."""
    if not pairs:
        return comparison
    by_run = {metrics.run: metrics for metrics in measured}
    by_id = {aligned.pair.run.run_id: aligned for aligned in pairs}
    for name in _rating_names(measured):
        rows = [_rating_delta(by_id[run_id], by_run, name).as_row(name + DELTA) for run_id in comparison["run_id"]]
        comparison = comparison.join(pd.DataFrame(rows, index=comparison.index))
    return comparison


def _rating_names(measured: Sequence[RunMetrics]) -> list[str]:
    names = (judged_run.name for judged_run in judged_runs(measured) if not judged_run.judging.is_pairwise)
    return list(dict.fromkeys(names))


def _with_turns(judged_run: JudgedRun) -> _Judged:
    """Leaves out the judgments of turns that the run's journal has lost."""
    turns = {turn.key: turn for turn in judged_run.metrics.run.turns}
    return [(judgment, turns[judgment.key]) for judgment in judged_run.judging.judgments if judgment.key in turns]


def _table(
    measured: Sequence[RunMetrics], rows_of: Callable[[JudgedRun], Iterator[Row]], columns: Sequence[Column]
) -> pd.DataFrame:
    rows = [[row for judged_run in judged_runs([metrics]) for row in rows_of(judged_run)] for metrics in measured]
    return labelled_table([metrics.run for metrics in measured], rows, columns)


def _parts(judged_run: JudgedRun) -> Iterator[tuple[Row, _Judged]]:
    """Yields all of a run's judgments, then those of each turn, then those of each category."""
    judged = _with_turns(judged_run)
    whole = {"metric": judged_run.name, "by": WHOLE, "turn": None, "category": None}
    if judged:
        yield whole, judged
    for field in ("turn", "category"):
        groups = defaultdict(list)
        for judgment, turn in judged:
            groups[getattr(turn, field)].append((judgment, turn))
        groups.pop(None, None)
        for value in sorted(groups) if field == "turn" else groups:
            yield whole | {"by": field, field: value}, groups[value]


def _figures(judged_run: JudgedRun, judged: _Judged, kind: Kind) -> Row:
    valid = [(judgment, turn) for judgment, turn in judged if judgment.score is not None]
    scores = [(judgment.key, judgment.score) for judgment, _ in valid]
    lengths = [(turn.key, len(judged_text(turn))) for _, turn in valid]
    row: Row = dict.fromkeys(column.name for column in _PAIRWISE_COLUMNS)
    row |= _mean(scores, judged_run.metrics, kind).as_row("mean")
    row |= {"judged": len(valid), "failed": len(judged) - len(valid)}
    row["characters"] = _mean(lengths, judged_run.metrics, Kind()).value
    return row | _pairwise_figures(judged_run, valid) if judged_run.judging.is_pairwise else row


def _pairwise_figures(judged_run: JudgedRun, valid: _Judged) -> Row:
    scores = [judgment.score for judgment, _ in valid]
    row: Row = {
        "opponent": " ".join(judged_run.judging.opponents),
        "wins": scores.count(WIN),
        "ties": scores.count(TIE),
        "losses": scores.count(LOSS),
        "swap_changed": sum(len({game.score for game in judgment.games}) > 1 for judgment, _ in valid),
    }
    gaps = [
        (judgment, len(judged_text(turn)) - judgment.opponent_characters)
        for judgment, turn in valid
        if judgment.opponent_characters is not None
    ]
    if len(gaps) < len(valid):  # an opponent's answers are not in these folders
        return row
    row["longer_wins"] = sum(judgment.score == (WIN if gap > 0 else LOSS) for judgment, gap in gaps if gap)
    length_delta = _mean([(judgment.key, gap) for judgment, gap in gaps], judged_run.metrics, Kind())
    return row | length_delta.as_row("length_delta")


def _by_question(values: Sequence[tuple[TurnKey, float | None]], metrics: RunMetrics) -> tuple[np.ndarray, np.ndarray]:
    """Gives a mean for each prompt's turn, first within each sample and then over them, and its unit of resampling."""
    table = pd.DataFrame([(*key, value) for key, value in values], columns=[*TurnKey._fields, "value"])
    by_sample = table.groupby(list(TurnKey._fields), sort=False)["value"].mean()
    means = by_sample.groupby(["prompt_id", "turn"], sort=False).mean()
    return means.to_numpy(float), units_of(numbered(prompt_id for prompt_id, _ in means.index), metrics.is_one_stream)


def _mean(values: Sequence[tuple[TurnKey, float | None]], metrics: RunMetrics, kind: Kind) -> Estimate:
    return mean_estimate(*_by_question(values, metrics), kind) if values else Estimate(math.nan)


def _rating_delta(aligned: AlignedPair, by_run: Mapping[SavedRun, RunMetrics], name: str) -> Estimate:
    metrics = by_run[aligned.pair.run]
    scores = metrics.stored.get(name)
    baseline_scores = by_run[aligned.pair.baseline].stored.get(name)
    if scores is None or baseline_scores is None:
        return Estimate(math.nan)
    ratings = scores.values
    baseline_ratings = baseline_scores.values
    keys = [turn.key for turn, _ in aligned.turns if turn.key in ratings and turn.key in baseline_ratings]
    if not keys:
        return Estimate(math.nan)
    gaps, units = _by_question([(key, ratings[key] - baseline_ratings[key]) for key in keys], metrics)
    return intervals.difference_interval(np.bincount(units, gaps), np.bincount(units), of_shares=False)
