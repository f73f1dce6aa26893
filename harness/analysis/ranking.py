"""Ranks settings by a metric. Runs that differ only in their seed are one setting, and settings are paired by turn."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import pandas as pd

from harness.analysis import intervals
from harness.analysis.baselines import Baseline, is_baseline
from harness.analysis.intervals import Estimate, Floats, mean_estimate, numbered, task_balanced, unit_sums, units_of
from harness.analysis.judged import have_unlike_opponents
from harness.analysis.labels import pooled_labels
from harness.analysis.number_formats import percent
from harness.analysis.run_metrics import RunMetrics, rests_on_marks
from harness.analysis.run_state import is_one_stream
from harness.analysis.turn_metrics import WHY_ONLY_HINTS, references_are_hints
from harness.content import Text
from harness.errors import InputError
from harness.metrics import BUILT_IN, Kind
from harness.metrics.benchmarks import BY_TASK
from harness.metrics.marks import is_markable
from harness.metrics.requested import ACCURACY, ANSWERED, is_sample_metric
from harness.records import TurnRecord
from harness.settings.keys import FILE_KEYS, NO_EFFECT_KEYS
from harness.store.saved_run import SavedRun
from harness.wording import counted, suggest

_CODE = re.compile(r"^[ \t]+(?:return|def|for|if|while)\b|[;{]$\n.*[;{}]$", re.MULTILINE)
# These reward an answer for having the reference's words and few others.
_OVERLAPS = ("chrf", "rouge_l")
_MOST_SHORT = 0.2  # of the references, for an overlap to rank
_FEWEST_MARKED = 0.5  # of the references, for accuracy to rank

# Runs that agree in these read the same records, so an id names the same prompt in both.
_file_of = attrgetter("spec.prompts.sha256", "spec.prompts.id_field", "spec.prompts.sheet")
_ROUNDING = 1e-9
RANKING_COLUMNS = (
    "rank",
    "setting",
    "metric",
    "mean",
    "mean_low",
    "mean_high",
    "difference",
    "difference_low",
    "difference_high",
    "against",
    "told_apart",
    "turns",
    "runs",
    "run_ids",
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
    unfit: str | None  # why the metric cannot say which setting is better
    is_paired: bool = True  # whether differences are taken turn by turn, and not from the settings' own intervals
    reversal: str = ""  # a sentence, where unanswered turns alone could change the order


def why_unfit(name: str, run_metrics: Sequence[RunMetrics]) -> str | None:
    """Why a metric does not suit these runs and their references, and so may name no winner."""
    if have_unlike_opponents(name, run_metrics):
        return "the runs were not all judged against the same opponents"
    needs_references = (
        name == ACCURACY or is_sample_metric(name) or (name in BUILT_IN and BUILT_IN[name].needs_references)
    )
    # A benchmark's own score has values only on that benchmark's prompts.
    if not needs_references or name in BY_TASK or name in run_metrics[0].replaced:
        return None
    runs = {metrics.run.manifest.prompts_sha256: metrics.run for metrics in run_metrics if metrics.run.turns}
    turns = [turn for run in runs.values() for turn in run.turns if turn.references]
    if not turns:
        return None
    if references_are_hints(turns):
        return WHY_ONLY_HINTS
    short = sum(map(_is_markable, turns)) / len(turns)
    if name not in _OVERLAPS:
        is_mostly_long = short < _FEWEST_MARKED and name not in ("f1", "exact_match")
        return f"only {short:.0%} of the references are short enough to mark" if is_mostly_long else None
    if short > _MOST_SHORT:
        return f"{short:.0%} of the references are short, and it puts a brief wrong answer above a wordy right one"
    if 2 * sum(bool(_CODE.search(turn.references[0])) for turn in turns) > len(turns):
        return "the references are code, which can be right in other words"
    if 2 * sum(_is_list(turn.references[0]) for turn in turns) > len(turns):
        return "the references are lists and not sentences, and it gives a wrong list nearly the score of the right one"
    return None


def require_metric(name: str, kinds: Mapping[str, Kind]) -> None:
    if name in kinds:
        return
    if not kinds:
        raise InputError(
            "These runs have no answers to rank. --metric also takes a column of the comparison, such as kl."
        )
    hint = suggest(name, kinds)
    if name in (ACCURACY, ANSWERED):
        hint = f"It needs references that are short enough to mark, and MT-Bench's are only hints. {suggest('', kinds)}"
    elif name == "final_number":
        hint = f"It needs references that are numbers. {suggest('', kinds)}"
    elif is_sample_metric(name) and not any(map(is_sample_metric, kinds)):
        hint = "It needs sampling.samples above 1, and references that can be marked."
    elif name in BUILT_IN:
        hint = "It needs sampling.samples above 1." if BUILT_IN[name].needs_samples else "It needs references."
    raise InputError(f"These runs have no metric {name}. {hint}")


def rank(
    run_metrics: Sequence[RunMetrics],
    kinds: Mapping[str, Kind],
    order: Order,
    among: Collection[str] | None,
    unfinished: Sequence[SavedRun],
) -> Ranking:
    """Ranks finished runs on the turns that all have. `among` holds the ids of the runs that compete, if not all do."""
    require_metric(order.metric, kinds)
    metric = order.metric
    kind = kinds[metric]
    lowest_first = order.ascending or kind.lowest_first
    usable = [metrics for metrics in run_metrics if metric in metrics.values]
    every_pool = _pools(usable, unfinished)
    pools = every_pool
    if among is not None:
        pools = _pools([metrics for metrics in usable if metrics.run.run_id in among], unfinished)
    if len(pools) < 2:
        raise InputError(
            f"Ranking needs finished runs of two settings with {metric}, and these make {len(pools)}. "
            "Runs that differ only in their seed or choice of prompts are one setting."
        )
    every_turn, tasks = _by_turn(every_pool, metric)
    common = every_turn.dropna()
    if common.empty:
        raise InputError(f"These settings have no prompt with {metric} in common, so they cannot be ranked.")
    if usable[0].is_by_task(metric):
        common_tasks = list(itertools.compress(tasks, every_turn.notna().all(axis=1)))
        common = common.apply(lambda values: task_balanced(values.to_numpy(), common_tasks))
    columns = {metrics: label for label, pool in every_pool.items() for metrics in pool}
    common = pd.DataFrame({label: common[columns[pool[0]]] for label, pool in pools.items()})
    is_stream = any(is_one_stream(metrics.run) for metrics in usable)
    units = units_of(common.index.to_numpy(), is_stream)

    means = common.mean().round(12).sort_values(ascending=lowest_first, kind="stable")
    against = str(means.index[0]) if order.baseline is None else _baseline_of(pools, order.baseline)
    # The first is known only afterwards, so any pair of settings could have been the one compared.
    comparisons = math.comb(len(pools), 2) if order.baseline is None else len(pools) - 1
    # Only one of a setting's seeds may be a win rate's baseline, so another's limits hold for the setting.
    typical = {label: min(pool, key=lambda metrics: metrics.is_baseline_in(metric)) for label, pool in pools.items()}
    rows = []
    for label, place in zip(means.index, means.rank(method="min", ascending=lowest_first), strict=True):
        pool = pools[label]
        values = common[label].to_numpy()
        mean = mean_estimate(values, units, typical[label].bounded(metric, kind))
        gap = Estimate(0.0)
        if label != against:
            has_baseline = any(typical[side].is_baseline_in(metric) for side in (label, against))
            gap = _gap(values - common[against].to_numpy(), units, kind, comparisons, has_baseline)
        run_ids = " ".join(metrics.run.run_id for metrics in pool)
        told_apart = bool(gap.low > 0 or gap.high < 0)
        rows.append((int(place), label, metric, *mean, *gap, against, told_apart, len(common), len(pool), run_ids))

    unit_count = len(set(units))
    basis = f"{counted(unit_count, 'block')} of one conversation" if is_stream else counted(unit_count, "prompt")
    caveats = list(_caveats(metric, run_metrics, usable, len(every_turn), len(common)))
    unfit = why_unfit(metric, usable)
    if unfit:
        caveats.append(f"{metric} does not show which setting is better, since {unfit}.")
    table = pd.DataFrame(rows, columns=RANKING_COLUMNS)
    if not rests_on_marks(metric, usable):
        return Ranking(metric, kind, lowest_first, table, basis, caveats, unfit)
    best_cases = {label: [metrics.best_case(metric) for metrics in pool] for label, pool in every_pool.items()}
    in_order = [columns[pools[label][0]] for label in table["setting"]]
    answered, at_best = (_by_turn(best_cases, name)[0].dropna()[in_order].mean() for name in (ANSWERED, metric))
    table[ANSWERED] = answered.to_numpy()
    reversal = _reversal(table.assign(at_best=at_best.to_numpy()))
    return Ranking(metric, kind, lowest_first, table, basis, caveats, unfit, reversal=reversal)


def _is_list(reference: str) -> bool:
    """Whether a text has neither a capital letter nor a sentence's end. Scripts without case do not count."""
    is_lower_case = all(character.islower() for character in reference if character.isalpha())
    return is_lower_case and not re.search(r"[.!?](?!\w)", reference)


def _reversal(table: pd.DataFrame) -> str:
    """Names the highest two settings that could change places if the lower one's unanswered turns were right."""
    rows = table.sort_values("mean", ascending=False, kind="stable").to_dict("records")
    for higher, lower in itertools.combinations(rows, 2):
        if lower["mean"] < higher["mean"] - _ROUNDING and higher["mean"] < lower["at_best"] - _ROUNDING:
            return (
                f"Unanswered turns alone could reverse the order of {higher['setting']} and {lower['setting']}: "
                f"no single answer could be taken from {percent(1 - lower[ANSWERED])} of the latter's turns."
            )
    return ""


def _gap(differences: Floats, units: np.ndarray, kind: Kind, comparisons: int, has_baseline: bool) -> Estimate:
    # A win is only one half above a baseline's own win rate, and the interval of shares expects a whole.
    step = 0.5 if has_baseline else 1.0
    totals, counts = unit_sums(units, differences)
    gap = intervals.difference_interval(totals / step, counts, kind.is_share, comparisons)
    width = kind.high - kind.low
    return Estimate(*map(float, step * np.clip(gap, -width, width)))


def _pools(run_metrics: Sequence[RunMetrics], unfinished: Sequence[SavedRun]) -> dict[str, list[RunMetrics]]:
    """Groups the runs that are one setting, under that setting's label."""
    of_prompts = set(NO_EFFECT_KEYS) - set(FILE_KEYS)

    def pooled(run: SavedRun) -> tuple[SavedRun, set[str]]:
        # In one long conversation, the choice of prompts changes each answer's context.
        return run, {*run.spec.seed_keys, *(() if is_one_stream(run) else of_prompts)}

    labels = pooled_labels((pooled(metrics.run) for metrics in run_metrics), map(pooled, unfinished))
    pools = defaultdict(list)
    for label, metrics in zip(labels, run_metrics, strict=True):
        pools[label].append(metrics)
    return dict(pools)


def _by_turn(pools: Mapping[str, Sequence[RunMetrics]], metric: str) -> tuple[pd.DataFrame, list[str | None]]:
    """A column for each setting, of its means over seeds and samples, and each row's category.

    The index numbers each row's prompt.
    """
    runs = [metrics.run for pool in pools.values() for metrics in pool]
    sources = set(map(_file_of, runs))
    # Within one file an id is enough, and so two wordings of a question are paired.
    is_one_file = len(sources) == 1 and next(iter(sources))[0] is not None
    categories = {turn.prompt_id: turn.category for run in runs for turn in run.turns}
    rows: dict[tuple[str, int, Text | None], int] = {}
    columns = {}
    for label, pool in pools.items():
        values = np.concatenate([metrics.values[metric] for metrics in pool])
        has_value = ~np.isnan(values)
        turns = itertools.compress((turn for metrics in pool for turn in metrics.run.turns), has_value)
        questions = ((turn.prompt_id, turn.turn, None if is_one_file else turn.prompt_text) for turn in turns)
        row_numbers = [rows.setdefault(question, len(rows)) for question in questions]
        columns[label] = pd.Series(values[has_value]).groupby(np.array(row_numbers)).mean()
    table = pd.DataFrame(columns).sort_index()
    tasks = {turn.prompt_id: run.task for run in runs for turn in run.turns}
    prompts = numbered(tasks[prompt_id].prompt_key(prompt_id, text) for prompt_id, _, text in rows)
    return table.set_axis(prompts), [categories[prompt_id] for prompt_id, _, _ in rows]


def _is_markable(turn: TurnRecord) -> bool:
    """A prompt can only make a reference markable, so it is seldom read."""
    if is_markable(turn.references):
        return True
    return not turn.prompt_text.missing_file() and is_markable(turn.references, turn.prompt)


def _baseline_of(pools: Mapping[str, Sequence[RunMetrics]], baseline: Baseline) -> str:
    fitting = [label for label, pool in pools.items() if any(is_baseline(metrics.run, baseline) for metrics in pool)]
    if len(fitting) != 1:
        listed = "; ".join(fitting or pools)
        raise InputError(f"With --metric, --baseline must fit one setting, and it fits {len(fitting)} of: {listed}.")
    return fitting[0]


def _caveats(
    metric: str, run_metrics: Sequence[RunMetrics], usable: Sequence[RunMetrics], turns: int, common: int
) -> Iterator[str]:
    candidates = sum(not metrics.run.task.measures_speed for metrics in run_metrics)
    if candidates > len(usable):
        yield f"The ranking leaves out {candidates - len(usable)} of {candidates} finished runs, which lack {metric}."
    if common < turns:
        yield f"The ranking covers only the {common:,} of {turns:,} turns that have {metric} under every setting."
    counts_tokens = metric in BUILT_IN and BUILT_IN[metric].counts_tokens
    if counts_tokens and len({metrics.run.manifest.model for metrics in usable}) > 1:
        yield f"{metric} goes by tokens, so it does not compare between models whose tokenizers differ."
    if metric == "mean_logprob":
        yield "mean_logprob tells how predictable the answers were, not how good."
