"""The figures of a judge's verdicts, whether `judge` asked for them or `--scores` brought them.

They become a metric, a table of scores by turn and category, a table of replies, and caveats.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.columns import TURN_ROW_COLUMNS, Column, Row, estimate_columns
from harness.analysis.intervals import Estimate, difference_interval, mean_estimate, numbered, unit_sums, units_of
from harness.analysis.labels import setting_labels
from harness.analysis.run_metrics import MOVED_FROM, RunMetrics
from harness.analysis.run_state import is_one_stream
from harness.analysis.tables import labelled_table
from harness.analysis.turn_metrics import declared
from harness.metrics import Kind
from harness.metrics.builtin import RATING, WIN_RATE
from harness.records import TurnKey, TurnRecord
from harness.store.saved_run import SavedRun
from harness.store.scores import LOSS, TIE, WIN, Judging, Judgment, Scores
from harness.wording import counted, listed

WHOLE = "all"
DELTA = "_delta"

_SCORE_COLUMNS = (
    Column("metric", "str"),
    Column("by", "str"),
    Column("turn", "Int64"),
    Column("category", "str"),
    *estimate_columns("mean"),
    Column("judged", "int64"),
    Column("failed", "int64"),
    Column("characters", "float64"),
    Column("opponent", "str"),
    *(Column(name, "Int64") for name in ("wins", "ties", "losses", "swap_changed", "longer_wins")),
    *estimate_columns("length_delta"),
)
_VERDICT_COLUMNS = (
    Column("metric", "str"),
    *TURN_ROW_COLUMNS,
    Column("opponent", "str"),
    Column("shown_as", "str"),
    Column("score", "float64"),
    Column("explanation", "str"),
    Column("fault", "str"),
)

# Judgments, each with the turn that it is about.
_Judged = Sequence[tuple[Judgment, TurnRecord]]


@dataclass(frozen=True, eq=False)
class JudgedRun:
    metrics: RunMetrics
    name: str  # of the metric
    judging: Judging

    @property
    def run(self) -> SavedRun:
        return self.metrics.run


def metric_name(judge: str, is_pairwise: bool) -> str:
    return re.sub(r"\W+", "_", f"{'win_rate' if is_pairwise else 'judge'} {judge}").strip("_").lower()


def scores_of(judging: Judging, source: Mapping[str, Any], scale: Kind = RATING) -> Scores:
    return Scores(source, judging.values, kind=declared(WIN_RATE if judging.is_pairwise else scale), judging=judging)


def judged_text(turn: TurnRecord) -> str:
    """An answer as a judge sees it: without its reasoning, and stripped as FastChat strips its own."""
    return turn.parts.final_response.strip()


def judged_runs(run_metrics: Sequence[RunMetrics]) -> Iterator[JudgedRun]:
    for metrics in run_metrics:
        for name, scores in metrics.stored.items():
            if scores.judging is not None:
                yield JudgedRun(metrics, name, scores.judging)


def have_unlike_opponents(name: str, run_metrics: Sequence[RunMetrics]) -> bool:
    """Whether the runs' win rates cannot be set side by side.

    They can if all met the same opponents, or each met all the others. Seeds of one setting count as one opponent.
    """
    judged = [one for one in judged_runs(run_metrics) if one.name == name and one.judging.is_pairwise]
    if not judged:
        return False
    labels = setting_labels(metrics.run for metrics in run_metrics)
    settings = {metrics.run.saved_id: labels[metrics.run.run_id] for metrics in run_metrics}
    opponent_sets = set()
    player_sets = set()
    for judged_run in judged:
        setting = settings[judged_run.run.saved_id]
        names = judged_run.judging.opponents or [setting]
        opponents = frozenset(settings.get(opponent, opponent) for opponent in names)
        opponent_sets.add(opponents)
        player_sets.add(opponents | {setting})
    return len(opponent_sets) > 1 and len(player_sets) > 1


def judge_table(run_metrics: Sequence[RunMetrics], kinds: Mapping[str, Kind]) -> pd.DataFrame:
    def rows(judged_run: JudgedRun) -> Iterator[Row]:
        for place, judged in _parts(judged_run):
            yield place | _figures(judged_run, judged, kinds.get(judged_run.name, Kind()))

    return _table(run_metrics, rows, _SCORE_COLUMNS)


def verdicts_table(run_metrics: Sequence[RunMetrics]) -> pd.DataFrame:
    def rows(judged_run: JudgedRun) -> Iterator[Row]:
        for judgment, turn in _with_turns(judged_run):
            row = {"metric": judged_run.name, "category": turn.category, "opponent": judgment.opponent}
            for game, side in zip(judgment.games, "AB", strict=False):
                yield row | turn.key._asdict() | vars(game) | {"shown_as": side if judgment.opponent else None}

    return _table(run_metrics, rows, _VERDICT_COLUMNS)


def rating_names(run_metrics: Sequence[RunMetrics]) -> list[str]:
    names = (judged_run.name for judged_run in judged_runs(run_metrics) if not judged_run.judging.is_pairwise)
    return list(dict.fromkeys(names))


def rating_delta(name: str, metrics: RunMetrics, baseline: RunMetrics, turns: Iterable[TurnKey]) -> Estimate:
    """A run's change in rating from its baseline, over those of the turns that both were rated on."""
    ratings, base = (side.stored[name].values if name in side.stored else {} for side in (metrics, baseline))
    gaps = [(key, ratings[key] - base[key]) for key in turns if key in ratings and key in base]
    if not gaps:
        return Estimate(math.nan)
    means, units = _by_question(gaps, metrics.run)
    return difference_interval(*unit_sums(units, means), of_shares=False)


def judge_caveats(run_metrics: Sequence[RunMetrics], labels: Mapping[str, str]) -> Iterator[str]:
    by_name = defaultdict(list)
    for judged_run in judged_runs(run_metrics):
        by_name[judged_run.name].append(judged_run)
    for name, judged in by_name.items():
        yield from _omissions(name, judged)
        yield from _unsound(name, judged)
        yield from _unfairness(name, judged, labels)


def is_change_in_rating(name: str, kinds: Mapping[str, Kind]) -> bool:
    return name.startswith("judge_") and name not in kinds and name.removesuffix(DELTA) in kinds


def _with_turns(judged_run: JudgedRun) -> _Judged:
    """Leaves out the judgments of turns that the run's journal has lost."""
    turns = {turn.key: turn for turn in judged_run.run.turns}
    return [(judgment, turns[judgment.key]) for judgment in judged_run.judging.judgments if judgment.key in turns]


def _table(
    run_metrics: Sequence[RunMetrics], rows_of: Callable[[JudgedRun], Iterator[Row]], columns: Sequence[Column]
) -> pd.DataFrame:
    rows = [[row for judged_run in judged_runs([metrics]) for row in rows_of(judged_run)] for metrics in run_metrics]
    return labelled_table([metrics.run for metrics in run_metrics], rows, columns)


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
    row: Row = _mean(scores, judged_run.run, kind).as_row("mean")
    row |= {"judged": len(valid), "failed": len(judged) - len(valid)}
    row["characters"] = _mean(lengths, judged_run.run, Kind()).value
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
    length_delta = _mean([(judgment.key, gap) for judgment, gap in gaps], judged_run.run, Kind())
    return row | length_delta.as_row("length_delta")


def _by_question(values: Sequence[tuple[TurnKey, float | None]], run: SavedRun) -> tuple[np.ndarray, np.ndarray]:
    """A mean for each prompt's turn, first within each sample and then over them, and its unit of resampling."""
    table = pd.DataFrame([(*key, value) for key, value in values], columns=[*TurnKey._fields, "value"])
    by_sample = table.groupby(list(TurnKey._fields), sort=False)["value"].mean()
    means = by_sample.groupby(["prompt_id", "turn"], sort=False).mean()
    return means.to_numpy(float), units_of(numbered(prompt_id for prompt_id, _ in means.index), is_one_stream(run))


def _mean(values: Sequence[tuple[TurnKey, float | None]], run: SavedRun, kind: Kind) -> Estimate:
    return mean_estimate(*_by_question(values, run), kind) if values else Estimate(math.nan)


def _omissions(name: str, judged: Sequence[JudgedRun]) -> Iterator[str]:
    judgments = [judgment for judged_run in judged for judgment in judged_run.judging.judgments]
    failed = [judgment for judgment in judgments if judgment.score is None]
    faults = [next(filter(None, (game.fault for game in judgment.games)), None) for judgment in failed]
    is_pairwise = judged[0].judging.is_pairwise
    total = counted(len(judgments), "pair" if is_pairwise else "answer")
    if faults.count(None):
        flaws = "that it only repeats from its prompt" if is_pairwise else "off the scale or repeated from its prompt"
        yield (
            f"{name} leaves out {faults.count(None):,} of {total}, for which the judge's reply held no verdict, "
            f"or one {flaws}."
        )
    cut = sum(any(game.is_cut for game in judgment.games) for judgment in judgments)
    if cut:
        yield f"For {cut:,} of {total} in {name}, judge.max_new_tokens or the judge's context cut its reply short."
    if any(faults):
        yield (
            f"{name} leaves out {len(faults) - faults.count(None):,} of {total}, for which no reply came. "
            f"The same `judge` command asks for those again. The first fault: {next(filter(None, faults))}"
        )
    left_out = sum((Counter(judged_run.judging.left_out) for judged_run in judged), Counter())
    for why, count in left_out.items():
        yield f"{name} leaves out {counted(count, 'turn')}, since {why}."


def _unsound(name: str, judged: Sequence[JudgedRun]) -> Iterator[str]:
    """Names the verdicts that `judge` would fail, where FastChat's files or stored scores count them."""
    kind = Kind(**judged[0].metrics.stored[name].kind or {})
    keys = [
        judgment.key
        for judged_run in judged
        for judgment in judged_run.judging.judgments
        if judgment.score is not None
        and (not kind.low <= judgment.score <= kind.high or any(game.is_quoted for game in judgment.games))
    ]
    if keys:
        yield (
            f"{name} counts {counted(len(keys), 'verdict')} outside {kind.low:g} to {kind.high:g} or only repeated "
            f"from the judge's prompt, as for {keys[0]}. The command `judge` leaves such verdicts out."
        )


def _unfairness(name: str, judged: Sequence[JudgedRun], labels: Mapping[str, str]) -> Iterator[str]:
    stored_as = judged[0].metrics.stored[name].source.get(MOVED_FROM)
    if stored_as:
        yield (
            f"{name} holds the {stored_as} of runs that had another judge or other prompts, and the two do not "
            "compare. Judge the runs together, by one `judge` command."
        )
    models = list(dict.fromkeys(model for judged_run in judged for model in judged_run.judging.served_models))
    if len(models) > 1:
        yield f"The verdicts of {name} came from several models, which the server called {listed(models)}."
    self_judged = [one.run for one in judged if one.run.manifest.model == one.judging.judge]
    if 0 < len(self_judged) < len(judged):
        label = labels[self_judged[0].run_id]
        yield f"The judge of {name} also wrote the answers of {label}, and judges favour their own."
