"""Decides which runs compare, and which of them is the best. Headlines, tables, charts and `--within` all ask here.

Only finished runs compete, and only on the turns that all of them have. A winner has the best figure, is told apart
from every rival, and meets none of the objections below.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import is_not

import numpy as np
import pandas as pd

from harness.analysis.columns import ENDS, PER_BATCH
from harness.analysis.comparison import (
    LESS_IS_BETTER,
    SHARES,
    AlignedPair,
    Comparison,
    comparison_table,
    is_comparison_column,
    on_common_turns,
    rounding_limit,
)
from harness.analysis.intervals import Estimate
from harness.analysis.labels import setting_labels
from harness.analysis.number_formats import nats
from harness.analysis.ranking import RANKING_COLUMNS, Order, Ranking, rank
from harness.analysis.run_state import (
    WITHIN_ROUNDING,
    completed_share,
    completed_turns,
    evicted_nothing,
    has_evicted,
    schedule_of,
    unanswered_turns,
)
from harness.analysis.timing import awaits_timing, unlike_batch_limit
from harness.errors import InputError
from harness.metrics import Kind
from harness.store.saved_run import SavedRun
from harness.wording import counted

# These come from teacher forcing.
_FORCED = ("kl", "kl_worst_turn", "top1_agreement", "nll_delta")
_AFTER_THE_QUESTION = ("after_prompt", "while_decoding", "periodic")
# These are counted, so they need no interval to be told apart.
_EXACT = ("cache_bytes", "compressed_cache_bytes", "allocated_cache_bytes", "compressed_bytes_ratio")


@dataclass(frozen=True)
class Contender:
    label: str
    run_ids: Sequence[str]
    estimate: Estimate


@dataclass(frozen=True)
class Verdict:
    leader: Contender  # it has the best figure
    alike: Sequence[str]  # the labels of the rivals that the data cannot tell from it
    objection: str | None  # why it is not named the best in any case; it follows "since"

    @property
    def winner(self) -> Contender | None:
        return None if self.alike or self.objection else self.leader


class Standings:
    def __init__(self, own: Comparison, kinds: Mapping[str, Kind], unfinished: Sequence[SavedRun]) -> None:
        """`own` holds only finished runs. The `unfinished` count only for the settings' names."""
        self._unfinished = unfinished
        self._own = own
        self._kinds = kinds
        self._runs = {metrics.run.run_id: metrics.run for metrics in own.run_metrics}

    @cached_property
    def settings(self) -> dict[str, str]:
        """The name of each run's setting, by run_id."""
        return setting_labels(self._runs.values(), self._unfinished)

    @cached_property
    def aligned_pairs(self) -> list[AlignedPair]:
        return on_common_turns(self._own.aligned_pairs)

    @property
    def leaves_out_turns(self) -> bool:
        return any(map(is_not, self.aligned_pairs, self._own.aligned_pairs))

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """The comparison over the turns and tokens that all the runs of a baseline have."""
        return comparison_table(self._own.run_metrics, self.aligned_pairs) if self.leaves_out_turns else self._own.table

    def is_of_comparison(self, name: str) -> bool:
        return is_comparison_column(name, self._kinds)

    def rank(self, order: Order, among: Collection[str] | None = None, turns: np.ndarray | None = None) -> Ranking:
        """Ranks the settings by a metric or by a column of the comparison.

        `among` holds the ids of the runs that compete. `turns` marks the rows of the turns table that a metric covers.
        """
        if self.is_of_comparison(order.metric):
            return self._rank_by_column(order, among)
        run_metrics = self._own.run_metrics
        if turns is not None:
            by_run = np.split(turns, np.cumsum([len(metrics.run.turns) for metrics in run_metrics]))
            run_metrics = [
                metrics.only(order.metric, chosen) for metrics, chosen in zip(run_metrics, by_run, strict=False)
            ]
        return rank(run_metrics, self._kinds, order, among, self._unfinished)

    def verdict(self, ranking: Ranking) -> Verdict:
        """Judges a ranking whose differences are from its first setting."""
        leader, *rivals = [
            Contender(row["setting"], row["run_ids"].split(), Estimate(*(row[f"mean{end}"] for end in ENDS)))
            for row in ranking.table.to_dict("records")
        ]
        alike = [rival.label for rival, apart in zip(rivals, ranking.table["told_apart"][1:], strict=True) if not apart]
        objection = ranking.unfit or next(self._objections(ranking.metric, leader, rivals), None)
        return Verdict(leader, alike, objection)

    def verdict_by_intervals(self, name: str, contenders: Sequence[Contender], lowest_first: bool) -> Verdict | None:
        """Judges figures that are not paired turn by turn. It is None where fewer than two compete."""
        competing = [contender for contender in contenders if self._competes(name, contender.run_ids)]
        if len(competing) < 2:
            return None
        leader, *rivals = sorted(competing, key=lambda one: one.estimate.value, reverse=not lowest_first)
        alike = [rival.label for rival in rivals if not _are_apart(name, leader.estimate, rival.estimate)]
        return Verdict(leader, alike, next(self._objections(name, leader, rivals), None))

    def contenders(self, name: str, among: Collection[str] | None = None) -> list[Contender]:
        """Each setting that competes in a column of the comparison, with the mean of its seeds."""
        rows = self.comparison.dropna(subset=name)
        if among is not None:
            rows = rows[rows["run_id"].isin(among)]
        found = [
            Contender(str(label), list(seeds["run_id"]), mean_of_seeds(seeds, name))
            for label, seeds in rows.groupby(rows["run_id"].map(self.settings), sort=False)
        ]
        return [contender for contender in found if self._competes(name, contender.run_ids)]

    def is_within_rounding(self, name: str, run_ids: Collection[str], value: float) -> bool:
        """Tells whether a figure of these runs, which may cover only some of their turns, is mostly rounding."""
        if not self._is_forced(name) or self._untested.issuperset(run_ids):
            return False
        rows = self.comparison[self.comparison["run_id"].isin(run_ids)]
        if name == "kl":
            return value < rounding_limit(float(rows["kl_floor"].mean()))
        return bool(rows["within_rounding"].any())

    def rounding_note(self, name: str = "kl") -> str:
        """Says how far rounding reaches, if this figure feels it and it is large enough to show."""
        if not self._is_forced(name):
            return ""
        floors = self.comparison["kl_floor"].dropna()
        if floors.empty or nats(floors.max()) == "0":
            return ""
        amount = nats(floors.max()) if nats(floors.min()) == nats(floors.max()) else f"up to {nats(floors.max())}"
        return (
            f"Rounding alone gives a KL of {amount}. A run below twice its floor is {WITHIN_ROUNDING}, "
            "and is not ranked by KL, top token or loss."
        )

    def why_not_whole(self, run_ids: Sequence[str]) -> str | None:
        """Says so where a setting completed fewer of its turns than another did."""
        runs = [self._runs[run_id] for run_id in run_ids]
        if not any(map(unanswered_turns, runs)) or completed_share(runs) >= self._most_completed:
            return None
        return f"completed only {completed_turns(runs)}"

    def why_undecided(self, name: str) -> str | None:
        """Says so where some run has yet to get this figure, and could turn out the best."""
        waiting = 0
        if name in _FORCED:
            waiting = sum(aligned.awaits_forcing for aligned in self._own.aligned_pairs)
        elif name == "decode_speed_ratio":
            waiting = sum(map(awaits_timing, self._own.pairs))
        return f"the comparison of {counted(waiting, 'run')} is still missing" if waiting else None

    @cached_property
    def _most_completed(self) -> float:
        by_setting = defaultdict(list)
        for run_id, setting in self.settings.items():
            by_setting[setting].append(self._runs[run_id])
        return max(map(completed_share, by_setting.values()))

    @cached_property
    def _pairs(self) -> dict[str, AlignedPair]:
        return {aligned.pair.run.run_id: aligned for aligned in self.aligned_pairs}

    @cached_property
    def _untested(self) -> set[str]:
        return set(self.comparison.loc[self.comparison["tells_nothing"], "run_id"])

    def _is_forced(self, name: str) -> bool:
        return name in _FORCED and self.is_of_comparison(name)

    def _competes(self, name: str, run_ids: Sequence[str]) -> bool:
        """A cache that never acted agrees with its baseline for no merit of its own."""
        return not (self.is_of_comparison(name) and self._untested.issuperset(run_ids))

    def _objections(self, name: str, leader: Contender, rivals: Sequence[Contender]) -> Iterator[str]:
        leader_runs = self._runs_of(leader)
        rival_runs = [run for rival in rivals for run in self._runs_of(rival)]
        undecided = self.why_undecided(name)
        if undecided:
            yield undecided
        if self.is_within_rounding(name, leader.run_ids, leader.estimate.value):
            yield f"the leading figure is {WITHIN_ROUNDING}"
        partial = self.why_not_whole(leader.run_ids)
        if partial:
            yield f"{leader.label} leads, and {partial}"
        if all(map(evicted_nothing, leader_runs)) and any(map(has_evicted, rival_runs)):
            yield f"{leader.label} leads, and evicted nothing"
        if schedule_of(leader_runs[0]) in _AFTER_THE_QUESTION and "before_question" in map(schedule_of, rival_runs):
            yield f"{leader.label} leads, and saw each question before it compressed, which a rival did not"
        if name in self._kinds:
            return
        runs = [*leader_runs, *rival_runs]
        if name in PER_BATCH and unlike_batch_limit(runs):
            yield "the runs had batches of different sizes"
        timed = self.comparison.loc[self.comparison["run_id"].isin([run.run_id for run in runs]), "timed_batch_size"]
        if name == "decode_speed_ratio" and timed.nunique() > 1:
            yield "the runs were timed in batches of different sizes"
        if self.is_of_comparison(name) and all(run.run_id in self._pairs for run in runs):
            if len({self.settings[self._pairs[run.run_id].pair.baseline.run_id] for run in runs}) > 1:
                yield "the settings have different baselines"
        elif len({_coverage(run, name) for run in runs}) > 1:
            yield "the runs' figures do not cover the same turns and tokens"

    def _runs_of(self, contender: Contender) -> list[SavedRun]:
        return [self._runs[run_id] for run_id in contender.run_ids]

    def _rank_by_column(self, order: Order, among: Collection[str] | None) -> Ranking:
        name = order.metric
        lowest_first = order.ascending or name in LESS_IS_BETTER
        contenders = self.contenders(name, among)
        if len(contenders) < 2:
            reason = self.why_undecided(name)
            raise InputError(
                f"Ranking needs two compared settings that have {name} and put their cache to the test, and these "
                f"runs make {len(contenders)}{f', since {reason}' if reason else ''}."
            )
        blurred = [one for one in contenders if self.is_within_rounding(name, one.run_ids, one.estimate.value)]
        # By KL these keep the sweep's order, since their own would be rounding's.
        tied = blurred if name == "kl" else []
        contenders.sort(key=lambda one: 0 if one in tied else one.estimate.value, reverse=not lowest_first)
        first = contenders[0]
        places = pd.Series([one.estimate.value for one in contenders]).rank(method="min", ascending=lowest_first)
        rows = []
        for place, one in zip(places, contenders, strict=True):
            value, low, high = one.estimate
            best = first.estimate
            gap = Estimate(0.0) if one is first else Estimate(value - best.value, low - best.high, high - best.low)
            told_apart = _are_apart(name, best, one.estimate) and not (first in blurred and one in blurred)
            turns = len(self._pairs[one.run_ids[0]].turns)
            runs = (len(one.run_ids), " ".join(one.run_ids))
            shown = None if one in blurred else int(place)
            rows.append((shown, one.label, name, *one.estimate, *gap, first.label, told_apart, turns, *runs))
        table = pd.DataFrame(rows, columns=RANKING_COLUMNS).astype({"rank": "Int64"})
        caveats = list(self._caveats_of_column(name, table))
        units = counted(int(table["turns"].min()), "turn")
        kind = Kind(is_share=name in SHARES)
        return Ranking(name, kind, lowest_first, table, units, caveats, unfit=None, is_paired=False)

    def _caveats_of_column(self, name: str, table: pd.DataFrame) -> Iterator[str]:
        left_out = len(self.aligned_pairs) - table["runs"].sum()
        if left_out:
            yield f"The ranking leaves out {left_out} of the compared runs, which lack {name} or evicted nothing."
        if self.leaves_out_turns:
            yield "The ranking covers only the turns and tokens that all the compared runs have."


def mean_of_seeds(rows: pd.DataFrame, name: str) -> Estimate:
    """Averages the seeds' estimates and the ends of their intervals.

    Seeds share their prompts, so their errors are not independent. A mean's error is at most their mean error.
    """
    return Estimate(*(float(rows[name + end].mean(skipna=False)) if name + end in rows else math.nan for end in ENDS))


def _are_apart(name: str, one: Estimate, other: Estimate) -> bool:
    if name in _EXACT:
        return one.value != other.value
    return one.high < other.low or other.high < one.low


def _coverage(run: SavedRun, name: str) -> object:
    """Describes what a run's own figure was taken over. A loss also depends on how the model cuts its tokens."""
    if not run.task.evaluated_turns(run.turns):  # its figures do not depend on its tokens
        return None
    unanswered = frozenset(turn.key for turn in run.turns if not turn.is_answered)
    scored = (run.manifest.model, sum(len(turn.tokens) for turn in run.turns)) if name == "perplexity" else None
    return run.manifest.prompts_sha256, unanswered, scored
