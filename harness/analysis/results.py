"""`Results`: the tables of a results folder, each built when it is first wanted.

It decides once which runs are finished, which compare and which is best. Views only draw that.
"""

import copy
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from harness.analysis.baselines import Baseline, Pair, find_pairs, unclear_pairs, unforced
from harness.analysis.caveats import busy_machine, own_time_caveats, run_caveats
from harness.analysis.comparison import AlignedPair, Comparison, comparison_caveats, paired_turns_table
from harness.analysis.decision import DECISION_COLUMNS, Bound, decision_table
from harness.analysis.judged import judge_caveats, judge_table, verdicts_table
from harness.analysis.labels import result_labels
from harness.analysis.long_columns import long_columns, with_whole_texts
from harness.analysis.ranking import RANKING_COLUMNS, Order, Ranking, why_unfit
from harness.analysis.recall import recall_table
from harness.analysis.run_metrics import (
    RunMetrics,
    kinds_of,
    metric_caveats,
    metrics_of,
    metrics_table,
    truncation_caveats,
    with_means,
    with_values,
)
from harness.analysis.run_state import answering_runs, is_finished
from harness.analysis.standings import Standings
from harness.analysis.tables import summary_table, task_table, tokens_table, turns_table
from harness.analysis.timing import speed_runs, timing_caveats
from harness.errors import InputError
from harness.metrics import Kind
from harness.metrics.benchmarks import BY_TASK
from harness.metrics.requested import ACCURACY
from harness.store.contexts import describe_missing
from harness.store.layout import TEACHER_FORCED
from harness.store.saved_run import SavedRun, missing_contexts, read_runs
from harness.wording import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Completeness:
    total: int
    unfinished: tuple[SavedRun, ...]
    uncompared: tuple[SavedRun, ...]  # they have all their turns, and the sweep was stopped before it compared them

    @property
    def is_complete(self) -> bool:
        return not (self.unfinished or self.uncompared)

    @property
    def finished(self) -> int:
        return self.total - len(self.unfinished) - len(self.uncompared)

    @property
    def status(self) -> str:
        """Such as "2 of 8 runs finished"."""
        status = f"{self.finished:,} of {counted(self.total, 'run')} finished"
        return f"{status}, {len(self.uncompared):,} not yet compared" if self.uncompared else status

    @property
    def sentence(self) -> str:
        return f"{self.status}."


class Results:
    """The tables of a sweep, built from its journals, so a sweep that was killed shows every finished turn."""

    def __init__(
        self,
        path: Path,
        *others: Path,
        baseline: Baseline | None = None,
        order: Order | None = None,
        opened: Iterable[SavedRun] = (),
        bounds: Sequence[Bound] = (),
    ) -> None:
        """With no `baseline`, each cache is paired with the full cache of the same other settings."""
        self.path = path
        self.sources = (path, *others)
        self.baseline = baseline
        self.order = order
        self._bounds = bounds
        self.runs = read_runs(*self.sources, opened=opened)
        self.unfinished_runs = [run for run in self.runs if not is_finished(run)]  # `only` leaves these as they are

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r}, runs={len(self.runs)})"

    def _repr_html_(self) -> str:
        return str(_notebook().results_html(self))

    @cached_property
    def figures(self) -> dict[str, "Figure"]:
        """The report's charts as matplotlib figures, by the names of their files."""
        return dict(_notebook().figures_of(self))

    @cached_property
    def finished(self) -> "Results":
        """The same results without the runs that did not finish, whose figures cover only some of the prompts."""
        return self.only(is_finished)

    def only(self, is_wanted: Callable[[SavedRun], bool]) -> "Results":
        """The same results with only some of the runs, which keep their labels."""
        if all(map(is_wanted, self.runs)):
            return self
        part = copy.copy(self)
        for name, member in vars(Results).items():
            if isinstance(member, cached_property):
                vars(part).pop(name, None)
        part.runs = list(filter(is_wanted, self.runs))
        part.run_metrics = [metrics for metrics in self.run_metrics if is_wanted(metrics.run)]
        part.labels = {run.run_id: self.labels[run.run_id] for run in part.runs}
        return part

    @cached_property
    def of_quality(self) -> "Results":
        """Without the runs of `task=speed` in a folder that has others too. Their keys are no part of that sweep."""
        return self if self.has_only_speed_runs else self.only(lambda run: not run.task.measures_speed)

    @property
    def answering_runs(self) -> list[SavedRun]:
        return answering_runs(self.runs)

    @property
    def has_only_speed_runs(self) -> bool:
        return speed_runs(self.runs) == self.runs

    @cached_property
    def completeness(self) -> Completeness:
        waiting = (pair.run for pair in _planned_pairs(list(filter(is_finished, self.runs))) if unforced(pair))
        return Completeness(len(self.runs), tuple(run for run in self.runs if not is_finished(run)), tuple(waiting))

    @cached_property
    def standings(self) -> Standings:
        """Decides which runs compare, and which is the best."""
        if self.finished is not self:
            return self.finished.standings
        return Standings(self._comparison, self.metric_kinds, self.unfinished_runs)

    @cached_property
    def turns(self) -> pd.DataFrame:
        missing = missing_contexts(self.runs)
        if missing:  # the folder may have gone since the caveats were read
            warnings.warn(f"{describe_missing(missing)} Until then, any such text is empty.", stacklevel=3)
        return with_whole_texts(self.brief_turns, long_columns(self.runs))

    @cached_property
    def brief_turns(self) -> pd.DataFrame:
        """`turns` with only the two ends of each long text. Reporting uses this, so that it holds no whole prompt."""
        table = turns_table(self.runs, [metrics.built_in for metrics in self.run_metrics])
        return with_values(table, self.run_metrics, self.metric_kinds)

    @cached_property
    def tokens(self) -> pd.DataFrame:
        return tokens_table(self.runs)

    @cached_property
    def summary(self) -> pd.DataFrame:
        return with_means(summary_table(self.runs), self.metrics, self.metric_kinds)

    @cached_property
    def run_metrics(self) -> list[RunMetrics]:
        return metrics_of(self.runs)

    @cached_property
    def metric_kinds(self) -> dict[str, Kind]:
        return kinds_of(self.run_metrics)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each run and metric."""
        return metrics_table(self.run_metrics, self.metric_kinds)

    @cached_property
    def main_metric(self) -> str | None:
        """The metric that settings are ranked by: the first candidate that several runs have, or else any run."""
        if self.order is not None and self.order.metric in self.metric_kinds:
            return self.order.metric
        asked = [name for metrics in self.run_metrics for name in metrics.stored]
        usual = [name for name in self._usual_metrics if not why_unfit(name, self.run_metrics)]
        present = [name for name in dict.fromkeys(asked + usual) if name in self.metric_kinds]
        shared = [name for name in present if sum(name in metrics.values for metrics in self.run_metrics) > 1]
        return next(iter(shared or present), None)

    @property
    def _usual_metrics(self) -> list[str]:
        return [name for name in (*BY_TASK, ACCURACY, "chrf") if name in self.metric_kinds] if self.recall.empty else []

    @cached_property
    def main_ranking(self) -> Ranking | None:
        """The ranking by the main metric. It is None where there is nothing to rank, unless an order was asked for."""
        if self.order is not None:
            if not self.finished.runs:
                raise InputError("Ranking needs finished runs, and none of these has finished.")
            return self.standings.rank(self.order)
        with suppress(InputError):
            if self.main_metric is not None and self.finished.runs:
                return self.standings.rank(Order(self.main_metric))
        return None

    @property
    def ranking(self) -> pd.DataFrame:
        """A row for each setting, pooled over its seeds."""
        return pd.DataFrame(columns=RANKING_COLUMNS) if self.main_ranking is None else self.main_ranking.table

    def task_table(self, name: str) -> pd.DataFrame:
        return task_table(self.runs, name)

    @cached_property
    def recall(self) -> pd.DataFrame:
        """A row for each run and distance, under `task=recall` or `prompts=memory`."""
        return recall_table(self.run_metrics)

    @cached_property
    def speed(self) -> pd.DataFrame:
        """A row for each run and context length, under `task=speed`."""
        return self.task_table("speed")

    @cached_property
    def judge(self) -> pd.DataFrame:
        """A row for each run and judge's metric, and one more for each of its turns and categories."""
        return judge_table(self.run_metrics, self.metric_kinds)

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """A row for each reply of a judge, with its explanation."""
        return verdicts_table(self.run_metrics)

    @cached_property
    def pairs(self) -> list[Pair]:
        return find_pairs(self.runs, self.baseline)

    @property
    def is_comparison(self) -> bool:
        """Whether the folder is summed up by its runs' costs against their baselines."""
        return bool(self.pairs) and self.speed.empty

    @cached_property
    def _comparison(self) -> Comparison:
        return Comparison(self.run_metrics, self.pairs)

    @property
    def aligned_pairs(self) -> list[AlignedPair]:
        return self._comparison.aligned_pairs

    @property
    def comparison(self) -> pd.DataFrame:
        return self._comparison.table

    @cached_property
    def paired_turns(self) -> pd.DataFrame:
        return paired_turns_table(self.runs, self.aligned_pairs)

    @cached_property
    def bounds(self) -> list[Bound]:
        """What `compare` was given as `within`."""
        return [bound.with_side(self.metric_kinds) for bound in self._bounds]

    @cached_property
    def decision(self) -> pd.DataFrame:
        """A row for each compared setting, which says whether it stays within the bounds. Without any, it is empty."""
        if not (self.bounds and self.pairs):
            return pd.DataFrame(columns=DECISION_COLUMNS)
        return decision_table(self.bounds, self._comparison, self.summary, self.guarded_metrics)

    @cached_property
    def guarded_metrics(self) -> dict[str, Kind]:
        """The metrics in which a chosen cache must not be clearly worse: the main one, and accuracy."""
        names = [name for name in (self.main_metric, ACCURACY) if name and name in self.metric_kinds]
        return {name: self.metric_kinds[name] for name in names if not why_unfit(name, self.run_metrics)}

    @cached_property
    def labels(self) -> dict[str, str]:
        """A short name for each run, by run_id."""
        return result_labels(self.runs)

    @cached_property
    def caveats(self) -> list[str]:
        """What to know before comparing the runs."""
        return [*self._verdict_caveats, *own_time_caveats(self.runs, self.labels)]

    def caveats_to_print(self, is_verbose: bool) -> list[str]:
        """A comparison's short form has none of the runs' own times, unless it gives that of compressing."""
        is_brief = self.is_comparison and not is_verbose
        if is_brief and self.comparison["compression_s"].notna().any():
            return [*self._verdict_caveats, *busy_machine(self.runs, self.labels)]
        return self._verdict_caveats if is_brief else self.caveats

    @cached_property
    def _verdict_caveats(self) -> list[str]:
        """Those that bear on a comparison's verdict, which rests on no run's own times or peak memory."""
        found = [*run_caveats(self.runs, self.labels), *comparison_caveats(self.aligned_pairs, self.labels)]
        for run_id, setting in unclear_pairs(self.runs, self.baseline) if self.baseline else ():
            advice = f"Pick one, as by --baseline {setting}"
            found.append(f"{self.labels[run_id]} is left out, since several baselines fit it. {advice}")
        found += timing_caveats(self.pairs, self.labels)
        found += judge_caveats(self.run_metrics, self.labels)
        if self.main_metric is None and self._usual_metrics and len(self.runs) > 1:
            name = self._usual_metrics[-1]
            found.append(f"The settings are not ranked by {name}, since {why_unfit(name, self.run_metrics)}.")
        # A planted fact is due at once, so the limit that comes with its question cuts off no right answer.
        if self.recall.empty or not all(run.spec.prompts.own_limits for run in self.runs):
            found += truncation_caveats(self.run_metrics)
        found += metric_caveats(self.run_metrics)
        if self.main_ranking is not None:
            found += self.main_ranking.caveats
            if self.finished is not self:
                found.append(f"The ranking leaves out {_unfinished_runs(self)}.")
        return found


def completeness_by_status(runs: Sequence[SavedRun]) -> Completeness:
    """Reads no journal, and so misses one that has lost turns and a comparison that stopped halfway through a run."""
    pairs = _planned_pairs([run for run in runs if run.is_done])
    waiting = (pair.run for pair in pairs if pair.logits_can_differ and not (pair.run.path / TEACHER_FORCED).exists())
    return Completeness(len(runs), tuple(run for run in runs if not run.is_done), tuple(waiting))


def unfinished_note(results: Results) -> str:
    """Says that the unfinished runs are left out. It is empty where there are none."""
    return "" if results.finished is results else f"This leaves out {_unfinished_runs(results)}."


def _planned_pairs(runs: Sequence[SavedRun]) -> list[Pair]:
    """The pairs that their own sweep was to compare."""
    pairs = find_pairs([run for run in runs if run.spec.runner.compare])
    return [pair for pair in pairs if pair.run.path.parent == pair.baseline.path.parent]


def _unfinished_runs(results: Results) -> str:
    return f"{counted(len(results.runs) - len(results.finished.runs), 'run')} that did not finish"


def _notebook() -> Any:
    """A notebook asks the object itself how it looks, though views stand above this package."""
    return pkgutil.resolve_name("harness.views.notebook")
