"""Each run's metrics: a value for each turn, and their mean with its interval."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from harness.analysis.columns import ENDS, Column, Row, estimate_columns
from harness.analysis.intervals import Estimate, Floats, mean_estimate, numbered, task_balanced, unit_sums, units_of
from harness.analysis.number_formats import fine_percent
from harness.analysis.run_state import is_one_stream
from harness.analysis.tables import labelled_table
from harness.analysis.turn_metrics import built_in_values, code_sha256
from harness.metrics import BUILT_IN, Kind
from harness.metrics.benchmarks import BY_TASK
from harness.metrics.builtin import RATING, SHARE
from harness.metrics.requested import ACCURACY, ANSWERED, BUILT_IN_NAMES, MAJORITY, is_sample_metric
from harness.store.derived import MetricValues, ScoredTurns, read_metric_values, write_metric_values
from harness.store.saved_run import SavedRun, missing_contexts
from harness.store.scores import TIE, Scores, read_scores
from harness.wording import counted

MOVED_FROM = "moved_from"  # in a metric's source: the name under which it is stored

_COLUMNS = (Column("metric", "str"), *estimate_columns("mean"), Column("turns", "int64"))
_DESCRIPTIVE = {name for name, metric in BUILT_IN.items() if not metric.needs_references}
_NOTABLY_CUT = 0.1
_LIMITS = {"length": "length limit", "overflow": "model's context"}


class RunMetrics:
    def __init__(self, run: SavedRun, built_in: ScoredTurns, is_saved: bool) -> None:
        self.run = run
        self.stored = read_scores(run.path)  # users' own metrics and judges' scores
        # The names that are the user's own. A built-in metric of such a name is left out.
        self.replaced = {name for name, scores in self.stored.items() if scores.source.get("_target_") != name}
        self.outdated: list[str] = []  # the metrics that it has only from another version than the other runs
        self.built_in = built_in
        self._is_saved = is_saved

    def save(self) -> None:
        """Stores the built-in metrics beside the journal, unless they were read from there or may lack a prompt."""
        if not (self._is_saved or (self.built_in.failures and missing_contexts([self.run]))):
            write_metric_values(self.run, code_sha256(), self.built_in)

    @cached_property
    def values(self) -> MetricValues:
        """Each metric that some turn has, by name. NaN stands for a turn that lacks it."""
        found = {}
        for name, scores in self.stored.items():
            column = np.array([scores.values.get(turn.key) for turn in self.run.turns], float)
            if not np.isnan(column).all():
                found[name] = column
        return found | {name: column for name, column in self.built_in.values.items() if name not in self.replaced}

    @property
    def failures(self) -> dict[str, str]:
        """Where and why each metric raised."""
        return self.built_in.failures | {name: scores.failure for name, scores in self.stored.items() if scores.failure}

    def column(self, name: str) -> Floats:
        """NaN for every turn if the run lacks the metric."""
        return self.values[name] if name in self.values else np.full(len(self.run.turns), math.nan)

    def only(self, name: str, is_chosen: np.ndarray) -> Self:
        """A copy that has this one metric, and only for the chosen turns."""
        values = np.where(is_chosen, self.column(name), math.nan)
        return self._with_values({} if np.isnan(values).all() else {name: values})

    def best_case(self, name: str) -> Self:
        """A copy with `answered` on this metric's turns, and with the metric as if each unanswered turn were right.

        For pass@k and the majority, that is an upper bound.
        """
        answered = np.where(np.isnan(self.values[name]), np.nan, self.built_in.values[ANSWERED])
        missing = np.nan_to_num(1 - answered)
        if is_sample_metric(name):
            questions, _ = self._numbers
            drawn = self.run.spec.sampling.samples if name == MAJORITY else int(name.rpartition("_")[2])
            missing = drawn * np.divide(*unit_sums(questions, missing))[questions]
        return self._with_values({name: np.minimum(1, self.values[name] + missing), ANSWERED: answered})

    def mean(self, name: str, kind: Kind) -> Estimate:
        """Averages over each turn's samples first, so that every turn counts once."""
        has_value = ~np.isnan(self.values[name])
        questions, prompts = (pd.factorize(numbers[has_value])[0] for numbers in self._numbers)
        by_question = np.divide(*unit_sums(questions, self.values[name][has_value]))
        _, first_samples = np.unique(questions, return_index=True)
        if self.is_by_task(name):
            turns = np.flatnonzero(has_value)[first_samples]
            by_question = task_balanced(by_question, [self.run.turns[index].category for index in turns])
        units = units_of(prompts[first_samples], is_one_stream(self.run))
        return mean_estimate(by_question, units, self.bounded(name, kind))

    def is_by_task(self, name: str) -> bool:
        """Whether the metric is a benchmark's own score, which weighs its tasks alike."""
        return name in BY_TASK and name not in self.replaced

    def is_baseline_in(self, name: str) -> bool:
        """Whether the metric is a win rate against this very run, which is one half by definition."""
        judging = self.stored[name].judging if name in self.stored else None
        return judging is not None and bool(judging.baseline_turns)

    def bounded(self, name: str, kind: Kind) -> Kind:
        """Adds any limit that this run's settings put on the metric."""
        if self.is_baseline_in(name):
            return replace(kind, low=TIE, high=TIE)
        limit = self.run.spec.sampling.max_new_tokens if name == "length" else None
        # A prompt may have a higher limit of its own.
        return kind if limit is None or np.nanmax(self.values[name]) > limit else replace(kind, high=limit)

    @cached_property
    def _numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """For each turn, a number that its other samples share, and one that all turns of its prompt share."""
        questions = numbered((turn.prompt_id, turn.turn) for turn in self.run.turns)
        return questions, numbered(turn.prompt_id for turn in self.run.turns)

    def _with_values(self, values: MetricValues) -> Self:
        other = copy.copy(self)
        other.values = values
        return other


def separate_judges(by_run: Sequence[dict[str, Scores]]) -> list[dict[str, Scores]]:
    """Keeps one judge to a column. The first keeps a name, and others that are stored under it get NAME_2 and so on."""
    stored_names = {name for stored in by_run for name in stored}
    columns: dict[tuple[str, str | None], str] = {}

    def placed(name: str, scores: Scores) -> tuple[str, Scores]:
        if scores.judging is None:
            return name, scores
        others = (f"{name}_{number}" for number in itertools.count(2) if f"{name}_{number}" not in stored_names)
        free = next(column for column in itertools.chain([name], others) if column not in columns.values())
        column = columns.setdefault((name, scores.judging.protocol), free)
        return column, scores if column == name else replace(scores, source={**scores.source, MOVED_FROM: name})

    return [dict(itertools.starmap(placed, stored.items())) for stored in by_run]


def metrics_of(runs: Iterable[SavedRun]) -> list[RunMetrics]:
    """Opens the runs' metrics. A name that is the user's in one run means the same in all of them."""
    saved = {run: read_metric_values(run, code_sha256()) for run in runs}
    unscored = [run for run, scored in saved.items() if scored is None]
    computed = dict(zip(unscored, built_in_values(unscored), strict=True))
    run_metrics = [RunMetrics(run, scored or computed[run], scored is not None) for run, scored in saved.items()]
    _keep_one_version(run_metrics)
    for metrics, stored in zip(run_metrics, separate_judges([metrics.stored for metrics in run_metrics]), strict=True):
        metrics.replaced |= stored.keys() - metrics.stored.keys()
        metrics.stored = stored
    replaced = {name for metrics in run_metrics for name in metrics.replaced}
    for metrics in run_metrics:
        metrics.replaced = replaced
    return run_metrics


def kinds_of(run_metrics: Sequence[RunMetrics]) -> dict[str, Kind]:
    """Every metric that some run has, with those that were asked for first."""
    present = {name for metrics in run_metrics for name in metrics.values}
    of_samples = sorted(filter(is_sample_metric, present), key=lambda name: (len(name), name))
    asked = (name for metrics in run_metrics for name in metrics.stored)
    names = dict.fromkeys((*asked, ACCURACY, ANSWERED, *of_samples, *BUILT_IN))
    return {name: _kind_of(name, run_metrics) for name in names if name in present}


def metrics_table(run_metrics: Sequence[RunMetrics], kinds: dict[str, Kind]) -> pd.DataFrame:
    def rows(metrics: RunMetrics) -> Iterator[Row]:
        for name, kind in kinds.items():
            if name in metrics.values:
                turns = np.count_nonzero(~np.isnan(metrics.values[name]))
                yield {"metric": name, **metrics.mean(name, kind).as_row("mean"), "turns": turns}

    runs = [metrics.run for metrics in run_metrics]
    return labelled_table(runs, [list(rows(metrics)) for metrics in run_metrics], _COLUMNS)


def with_values(turns: pd.DataFrame, run_metrics: Sequence[RunMetrics], kinds: dict[str, Kind]) -> pd.DataFrame:
    """Adds a column for each metric to the turns table. Accuracy is there already, as `correct`."""
    names = dict.fromkeys((*BUILT_IN, *(name for name in kinds if name in run_metrics[0].replaced)))
    return turns.assign(**{name: np.concatenate([metrics.column(name) for metrics in run_metrics]) for name in names})


def with_means(summary: pd.DataFrame, metrics: pd.DataFrame, kinds: dict[str, Kind]) -> pd.DataFrame:
    """Adds each metric's mean and interval to the summary."""
    names = list(dict.fromkeys((*BUILT_IN_NAMES, *kinds)))
    every_pair = pd.MultiIndex.from_product([names, summary["run_id"]])
    rows = metrics.set_index(["metric", "run_id"]).reindex(every_pair)
    by_end = {end: rows[f"mean{end}"].to_numpy().reshape(len(names), len(summary)) for end in ENDS}
    columns = {name + end: by_end[end][number] for number, name in enumerate(names) for end in ENDS}
    return summary.drop(columns=list(columns), errors="ignore").join(pd.DataFrame(columns, index=summary.index))


def truncation_note(run_metrics: Sequence[RunMetrics]) -> str | None:
    """A sentence if the length limit may have decided the scores."""
    scored = [metrics for metrics in run_metrics if metrics.values.keys() - _DESCRIPTIVE]
    shares = [float(np.nanmean(metrics.values["truncated"])) for metrics in scored if "truncated" in metrics.values]
    if max(shares, default=0) <= _NOTABLY_CUT:
        return None
    span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    limits = [words for reason, words in _LIMITS.items() if reason in _cut_by(run_metrics)]
    return f"The {' or the '.join(limits)} cut {span} of each run's answers, and they are scored as they stand."


def _cut_by(run_metrics: Sequence[RunMetrics]) -> set[str]:
    return {turn.finish_reason for metrics in run_metrics for turn in metrics.run.turns if turn.is_cut_short}


def truncation_caveats(run_metrics: Sequence[RunMetrics]) -> Iterator[str]:
    truncation = truncation_note(run_metrics)
    if truncation:
        remedy = "A higher sampling.max_new_tokens" if "length" in _cut_by(run_metrics) else "A longer context"
        yield f"{truncation} {remedy} may change the scores."


def metric_caveats(run_metrics: Sequence[RunMetrics]) -> Iterator[str]:
    failures = {name: why for metrics in reversed(run_metrics) for name, why in metrics.failures.items()}
    for name, why in failures.items():
        yield f"The metric {name} has no value where it failed, as on {why}"
    for name in dict.fromkeys(name for metrics in run_metrics for name in metrics.stored):
        scored = [(metrics.run, metrics.stored[name]) for metrics in run_metrics if name in metrics.stored]
        outdated = sum(name in metrics.outdated for metrics in run_metrics)
        if outdated:
            yield (
                f"The metric {name} is left out for {counted(outdated, 'run')} that another version of it scored. "
                "Add it to all of them by `report`."
            )
        withheld = next((scores.why_no_source for _, scores in scored if scores.why_no_source), None)
        if withheld:
            yield f"The source of the metric {name} is not saved, so nobody else can verify it. {withheld}"
        if any(scores.turns not in (None, len(run.turns)) for run, scores in scored):
            yield f"A run has gone on since {name} was computed, and its later turns lack it. Add it again by `report`."
        if not any(name in metrics.values for metrics in run_metrics):
            yield f"The metric {name} has no value for any turn."


def rests_on_marks(name: str, run_metrics: Sequence[RunMetrics]) -> bool:
    """Such a metric counts a turn as wrong where no single answer could be taken from it, which may hide right ones."""
    is_mark = name in (ACCURACY, "final_number") or is_sample_metric(name)
    return is_mark and all(name not in one.replaced and ANSWERED in one.built_in.values for one in run_metrics)


def unanswered_note(name: str, run_metrics: Sequence[RunMetrics]) -> str:
    """A sentence for the caption of a metric that counts unanswered turns as wrong, if there are any."""
    marked = [metrics for metrics in run_metrics if name in metrics.values]
    if not marked or not rests_on_marks(name, marked):
        return ""
    shares = [float(np.nanmean(metrics.built_in.values[ANSWERED])) for metrics in marked]
    span = " to ".join(dict.fromkeys(map(fine_percent, (min(shares), max(shares)))))
    return f"Of each run's turns, {span} were answered. The rest count as wrong." if min(shares) < 1 else ""


def _keep_one_version(run_metrics: Sequence[RunMetrics]) -> None:
    """Sets aside the scores of a user's metric that come from another version than the last run's."""
    latest: dict[str, Scores] = {}
    for metrics in reversed(run_metrics):
        for name, scores in list(metrics.stored.items()):
            if "_target_" in scores.source and not latest.setdefault(name, scores).is_same_version(scores):
                metrics.outdated.append(name)
                del metrics.stored[name]


def _kind_of(name: str, run_metrics: Sequence[RunMetrics]) -> Kind:
    if not any(name in metrics.replaced for metrics in run_metrics):
        return BUILT_IN[name].kind if name in BUILT_IN else SHARE
    values = np.concatenate([metrics.column(name) for metrics in run_metrics])
    values = values[~np.isnan(values)]
    stored = [metrics.stored[name] for metrics in run_metrics if name in metrics.stored]
    kind = next((Kind(**scores.kind) for scores in stored if scores.kind), None)
    if kind is None and name.startswith("judge_") and "file" in stored[0].source:
        kind = RATING  # a column of a file declares no range
    if kind is not None and kind.low <= values.min() and values.max() <= kind.high:
        return kind
    first = next((value for scores in stored for value in scores.values.values()), None)
    are_marks = (values == 1).any() or isinstance(first, bool)  # zeros alone may be a count
    return SHARE if are_marks and np.isin(values, (0, 1)).all() else Kind()
