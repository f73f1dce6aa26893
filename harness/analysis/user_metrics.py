"""Runs a user's metrics over saved answers, and stores what they give."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.analysis.columns import ENDS, FIXED_NAMES, LATER_NAMES
from harness.analysis.turn_values import answers_of, marks_of, measure_turns
from harness.errors import InputError, RunError, first_line, writing
from harness.files.secrets import redacted
from harness.files.text import text_sha256
from harness.files.user_code import exit_as_failure, present_hashes
from harness.metrics import BUILT_IN, Answer, Kind
from harness.metrics.requested import ANSWERED, BUILT_IN_NAMES, RequestedMetric
from harness.store.journal import journal_sha256
from harness.store.layout import scores_lock
from harness.store.manifest import SavedCode, write_code
from harness.store.saved_run import SavedRun
from harness.store.scores import Scores, add_scores, read_scores

_RECHECK_S = 2.0
TABLE_NAMES = FIXED_NAMES | LATER_NAMES | {"run", "tokens", "kl", "nll"}
TABLE_NAMES |= {name + end for name in BUILT_IN_NAMES for end in ENDS}
TAKEN_NAMES = TABLE_NAMES - LATER_NAMES - {ANSWERED} - {name for name, metric in BUILT_IN.items() if metric.added_later}


def require_free_names(metrics: Iterable[RequestedMetric]) -> None:
    for metric in metrics:
        if metric.measure is not None and (metric.name in TAKEN_NAMES or metric.name.endswith(ENDS[1:])):
            raise InputError(
                f"The tables have their own use for the name {metric.name}. Give the metric another, as in "
                f"metrics.my_{metric.name.replace('_', '')}={metric.source['_target_']}"
            )


def apply_metrics(metrics: Sequence[RequestedMetric], runs: Iterable[SavedRun], afresh: bool = False) -> None:
    """Scores the answers that lack a score from this very code, or all of them if `afresh`.

    Nothing is stored until all is computed, or an interruption would leave the runs scored in two ways.
    """
    scorable = [run for run in runs if metrics and run.task.answers_prompts]
    kept = {metric.name for metric in metrics if not afresh and _repeats_its_scores(metric, scorable)}
    computed = {}
    for run in scorable:
        earlier = {name: scores for name, scores in read_scores(run.path).items() if name in kept} if kept else {}
        computed[run.path] = {metric.name: _scores(metric, run, earlier.get(metric.name)) for metric in metrics}
    for metric in metrics:
        metric.checked_runs.update(computed)
    for metric in metrics:
        _require_a_value(metric.name, [scores[metric.name] for scores in computed.values()])
    for path, scores in computed.items():
        add_scores(path, {metric.name: _with_saved_source(path, metric, scores[metric.name]) for metric in metrics})


def _repeats_its_scores(metric: RequestedMetric, runs: Sequence[SavedRun]) -> bool:
    """Scores saved answers again for a moment, since a metric can read what no hash covers."""
    measure = metric.measure
    if measure is None or metric.code is None or metric.code.is_self_contained:
        return True
    deadline = time.monotonic() + _RECHECK_S
    for run in runs:
        earlier = None if run.path in metric.checked_runs else read_scores(run.path).get(metric.name)
        if earlier is None or earlier.failure or not _is_current(earlier, metric):
            continue
        answers = answers_of(run, marks_of(run)[0])
        hashes = _sample_hashes(answers.values())
        unchanged = set(earlier.answer_hashes)
        for index, answer in answers.items():
            if hashes[answer.prompt_id, answer.turn] not in unchanged:
                continue
            today = _value_or_infinity(measure, answer)
            has_changed = not _is_same(today, earlier.values.get(run.turns[index].key, math.nan))
            if has_changed and _is_same(today, _value_or_infinity(measure, answer)):  # or else it is only random
                return False
            if time.monotonic() > deadline:
                return True
    return True


def _value_or_infinity(measure: Callable[[Answer], object], answer: Answer) -> float:
    try:
        with exit_as_failure():
            return _as_number(measure(_copy_of(answer)))
    except Exception:  # a user's code; scoring everything again will name the fault
        return math.inf


def _is_same(one: float, other: float) -> bool:
    return bool(np.isclose(one, other, rtol=1e-6, atol=0, equal_nan=True))


def _with_saved_source(run: Path, metric: RequestedMetric, scores: Scores) -> Scores:
    """Saves the source. One that holds a secret stays out of the folder, and its scores stand without it."""
    if metric.code is None:
        return scores
    code = SavedCode.of(metric.code)
    try:
        with writing(run), scores_lock(run):
            write_code(run, f"metrics.{metric.name}", code)
    except InputError as error:
        return replace(scores, code_files={}, why_no_source=first_line(error))
    return replace(scores, code_files=code.files, why_no_source=None)


def runs_to_score(metric: RequestedMetric, folder: Sequence[SavedRun], run_ids: Collection[str]) -> list[SavedRun]:
    """Gives the named runs and all others that have this metric, since one table must hold one version of it."""

    def has_metric(run: SavedRun) -> bool:
        scores = read_scores(run.path).get(metric.name)
        return metric.measure is not None and scores is not None and "_target_" in scores.source

    return [run for run in folder if run.run_id in run_ids or has_metric(run)]


def _require_a_value(name: str, scores: Sequence[Scores]) -> None:
    """Refuses a metric that only ever raised, since the fault is then in its code and not in a row."""
    failure = next((of_run.failure for of_run in scores if of_run.failure), None)
    if failure and not any(of_run.values for of_run in scores):
        raise RunError(f"The metric {name} failed on {failure}")


def _scores(metric: RequestedMetric, run: SavedRun, earlier: Scores | None) -> Scores:
    measure = metric.measure
    if measure is None:
        return Scores(metric.source)
    if earlier is None or earlier.failure or not _is_current(earlier, metric):
        earlier = Scores(metric.source)
    elif earlier.journal_sha256 == journal_sha256(run.path):
        return earlier
    marks, _ = marks_of(run)
    answers = answers_of(run, marks)
    hashes = _sample_hashes(answers.values())
    unchanged = set(earlier.answer_hashes)
    earlier_values = earlier.values

    def value_at(index: int) -> float:
        answer = answers[index]
        if hashes[answer.prompt_id, answer.turn] in unchanged:
            return earlier_values.get(run.turns[index].key, math.nan)
        return _within(metric.kind, _as_number(measure(_copy_of(answer))))

    measured, failure = measure_turns(run, answers, value_at)
    return Scores(
        metric.source,
        values={run.turns[index].key: value for index, value in measured.items() if not math.isnan(value)},
        turns=len(run.turns),
        code_sha256=metric.code.sha256 if metric.code else None,
        data_files={**earlier.data_files, **metric.data_files},
        journal_sha256=run.journal.sha256,
        answer_hashes=list(hashes.values()),
        kind=declared(metric.kind) if metric.kind else None,
        failure=failure,
    )


def _is_current(scores: Scores, metric: RequestedMetric) -> bool:
    if metric.code is None or (scores.source, scores.code_sha256) != (metric.source, metric.code.sha256):
        return False
    return present_hashes(scores.data_files) == scores.data_files


def declared(kind: Kind) -> dict[str, Any]:
    """Gives the fields that differ from their defaults. JSON has no infinity."""
    return {name: value for name, value in vars(kind).items() if value != getattr(Kind, name)}


def _within(kind: Kind | None, value: float) -> float:
    if kind is not None and (value < kind.low or value > kind.high):
        raise RunError(f"it gave {value:g}, and its range is {kind.low:g} to {kind.high:g}.")
    return value


def _sample_hashes(answers: Iterable[Answer]) -> dict[tuple[str, int], str]:
    """Hashes all the samples of each prompt's turn together, since a metric of one may read the others."""
    samples = defaultdict(list)
    for answer in answers:
        samples[answer.prompt_id, answer.turn].append(
            replace(answer, other_samples=(), other_responses=(), other_extracted_answers=())
        )
    return {question: text_sha256(repr(answers))[:16] for question, answers in samples.items()}


def _copy_of(answer: Answer) -> Answer:
    """Copies all that a metric could alter for the next one. `deepcopy` would walk every token of every sample."""
    return replace(
        answer,
        meta=copy.deepcopy(answer.meta),
        response_ids=list(answer.response_ids),
        other_samples=[list(ids) for ids in answer.other_samples],
    )


def _as_number(value: Any) -> float:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if value is None:
        return math.nan
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) and not math.isinf(float(value)):
            return float(value)
    # A key that has been cut is no longer recognised.
    raise RunError(f"it gave {redacted(repr(value)):.80}, which is no finite number, bool or None.")
