"""Computes metrics for each turn of a run: the built-in ones, and a user's own, whose scores are stored."""

import copy
import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from harness.analysis.columns import ENDS
from harness.analysis.measuring import Measuring, measure_all
from harness.analysis.run_state import answering_runs
from harness.content import Text, unread
from harness.errors import InputError, RunError, first_line, writing
from harness.files.secrets import redacted
from harness.files.text import text_sha256
from harness.files.user_code import exit_as_failure, present_hashes
from harness.metrics import BUILT_IN, Answer, Kind
from harness.metrics.benchmarks import BENCHMARK, found_share
from harness.metrics.builtin import BuiltIn
from harness.metrics.marks import Mark, mark
from harness.metrics.marks.commitments import continued
from harness.metrics.requested import (
    ACCURACY,
    ANSWERED,
    RequestedMetric,
    sample_metric_names,
    sample_metrics,
)
from harness.records import TurnRecord
from harness.store.derived import MetricValues, ScoredTurns
from harness.store.journal import journal_sha256
from harness.store.layout import scores_lock
from harness.store.manifest import SavedCode, harness_sha256, write_code
from harness.store.migration import RESERVED_NAMES
from harness.store.saved_run import SavedRun
from harness.store.scores import Scores, add_scores, read_scores

WHY_ONLY_HINTS = "MT-Bench is scored by a judge, and its references are only hints for that judge"
# MT-Bench's ids begin at 81, and each category has ten in a row.
_CATEGORIES = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_CATEGORY_BY_ID = {str(81 + number): _CATEGORIES[number // 10] for number in range(80)}

_Value = TypeVar("_Value")

_DECIDING_LIBRARIES = ("sacrebleu", "math-verify")

_RECHECK_S = 2.0


def references_are_hints(turns: Iterable[TurnRecord]) -> bool:
    """Whether there are references, and all of them belong to MT-Bench's questions."""
    referenced = [turn for turn in turns if turn.references]
    return bool(referenced) and all(is_of_mt_bench(turn.prompt_id, turn.category) for turn in referenced)


def is_of_mt_bench(prompt_id: str, category: str | None) -> bool:
    return prompt_id in _CATEGORY_BY_ID and category == _CATEGORY_BY_ID[prompt_id]


def built_in_values(runs: Sequence[SavedRun]) -> list[ScoredTurns]:
    markings = list(map(_marking, runs))
    measure_all(markings)
    answers = [_answers_of(one.run, one.values) if answering_runs([one.run]) else {} for one in markings]
    measurings = list(map(_built_in_measurings, runs, answers))
    measure_all(measuring for by_name in measurings for measuring in by_name.values())
    return list(map(_scored_turns, markings, answers, measurings))


def _built_ins(run: SavedRun, answers: Mapping[int, Answer]) -> dict[str, BuiltIn]:
    """Those that the run can have."""
    is_counted = all(answer.response_tokens is not None for answer in answers.values())  # a server may not
    return {
        name: metric
        for name, metric in BUILT_IN.items()
        if (run.capabilities.has_tokenizer or not metric.needs_token_ids) and (is_counted or name != "length")
    }


def _built_in_measurings(run: SavedRun, answers: Mapping[int, Answer]) -> dict[str, Measuring[float | None]]:
    referenced = [index for index, answer in answers.items() if answer.references]
    return {
        name: Measuring(run, referenced if metric.needs_references else answers, _by_index(metric.measure, answers))
        for name, metric in _built_ins(run, answers).items()
        if not metric.measure_all
    }


def _scored_turns(
    marking: Measuring[Mark], answers: Mapping[int, Answer], measured: Mapping[str, Measuring[float | None]]
) -> ScoredTurns:
    run, marks = marking.run, marking.values
    failures = {ACCURACY: marking.failure} | {name: measuring.failure for name, measuring in measured.items()}
    by_metric: dict[str, Mapping[int, float | None]] = {ACCURACY: {index: marks[index].correct for index in marks}}
    by_metric[ANSWERED] = {index: one.extracted is not None for index, one in marks.items() if one.correct is not None}
    by_metric |= _of_samples(run, marks)
    for name, metric in _built_ins(run, answers).items():
        if metric.measure_all:
            by_metric[name] = dict(zip(answers, metric.measure_all(list(answers.values())), strict=True))
        else:
            by_metric[name] = measured[name].values

    values: MetricValues = {}
    for name, by_index in by_metric.items():
        column = np.full(len(run.turns), math.nan)
        column[list(by_index)] = np.array(list(by_index.values()), float)
        if not np.isnan(column).all():
            values[name] = column
    extracted = [marks[index].extracted if index in marks else None for index in range(len(run.turns))]
    return ScoredTurns(values, extracted, {name: why for name, why in failures.items() if why})


@cache
def code_sha256() -> str:
    """Hashes the code behind the built-in metrics, so that stored values are computed again once it has changed."""
    digest = hashlib.sha256(" ".join(map(metadata.version, _DECIDING_LIBRARIES)).encode())
    digest.update(bytes(find_spec(name) is not None for name in ("jieba", "rouge")))
    digest.update(harness_sha256().encode())
    return digest.hexdigest()


def require_free_names(metrics: Iterable[RequestedMetric]) -> None:
    for metric in metrics:
        if metric.measure is not None and (metric.name in RESERVED_NAMES or metric.name.endswith(ENDS[1:])):
            raise InputError(
                f"The tables have their own use for the name {metric.name}. Give the metric another, as in "
                f"metrics.my_{metric.name.replace('_', '')}={metric.source['_target_']}"
            )


def apply_metrics(metrics: Sequence[RequestedMetric], runs: Iterable[SavedRun], afresh: bool = False) -> None:
    """Scores the answers that lack a score from this very code, or all of them if `afresh`.

    Nothing is stored until all is computed, or an interruption would leave the runs scored in two ways.
    """
    scorable = answering_runs(runs) if metrics else []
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


def runs_to_score(metric: RequestedMetric, folder: Sequence[SavedRun], run_ids: Collection[str]) -> list[SavedRun]:
    """The named runs and all others that have this metric, since one table must hold one version of it."""

    def has_metric(run: SavedRun) -> bool:
        scores = read_scores(run.path).get(metric.name)
        return metric.measure is not None and scores is not None and "_target_" in scores.source

    return [run for run in folder if run.run_id in run_ids or has_metric(run)]


def declared(kind: Kind) -> dict[str, Any]:
    """The fields that differ from their defaults. JSON has no infinity."""
    return {name: value for name, value in vars(kind).items() if value != getattr(Kind, name)}


def _measured(measuring: Measuring[_Value]) -> Measuring[_Value]:
    """For a user's metric, whose scores are stored, and so must not lack a prompt."""
    measure_all([measuring])
    measuring.require_prompts()
    return measuring


def _marking(run: SavedRun) -> Measuring[Mark]:
    def marked(index: int) -> Mark:
        turn = run.turns[index]
        if run.task.marks_answers:
            return Mark(turn.response.strip() or None, run.task.mark(turn), "text")
        if turn.meta.get(BENCHMARK) in ("ruler", "needles", "memory"):  # these want all of their references
            response = turn.parts.final_response
            return Mark(response.strip() or None, found_share(response, turn.references, turn.category) == 1, "text")
        response = continued(turn.answer_prefix, turn.parts.final_response)
        return mark(response, turn.references, turn.prompt, is_cut=turn.is_cut_short)

    answered = [index for index, turn in enumerate(run.turns) if turn.is_answered]
    markable = [index for index in answered if run.task.marks_answers or run.turns[index].references]
    return Measuring(run, [] if references_are_hints(run.turns) else markable, marked)


def _answers_of(run: SavedRun, marks: Mapping[int, Mark]) -> dict[int, Answer]:
    """By their turn's index. A turn that failed, or whose prompt did not fit, has no answer."""
    answers = {}
    for indices in _samples_of(run):
        ids = [run.turns[index].response_ids for index in indices]
        texts = [run.turns[index].parts.final_response for index in indices]
        extracted = [marks.get(index, Mark()).extracted for index in indices]
        for number, index in enumerate(indices):
            turn = run.turns[index]
            answers[index] = Answer(
                response=texts[number],
                references=list(turn.references),
                prompt=cast(str, vars(turn)["prompt"]),  # a long one is still unread
                prompt_id=turn.prompt_id,
                turn=turn.turn,
                sample_index=turn.sample_index,
                category=turn.category,
                meta=turn.meta,
                finish_reason=turn.finish_reason,
                response_ids=turn.response_ids,
                nll=turn.tokens.losses(),
                other_samples=ids[:number] + ids[number + 1 :],
                reasoning=turn.parts.reasoning,
                answer_prefix=turn.answer_prefix,
                extracted_answer=extracted[number],
                correct=marks.get(index, Mark()).correct,
                other_responses=texts[:number] + texts[number + 1 :],
                other_extracted_answers=extracted[:number] + extracted[number + 1 :],
                response_tokens=turn.response_length,
            )
    return dict(sorted(answers.items()))


def _samples_of(run: SavedRun) -> Iterable[list[int]]:
    """The indices of the answered samples of each prompt's turn."""
    samples = defaultdict(list)
    for index, turn in enumerate(run.turns):
        if turn.is_answered:
            samples[turn.prompt_id, turn.turn].append(index)
    return samples.values()


def _by_index(measure: Callable[[Answer], _Value], answers: Mapping[int, Answer]) -> Callable[[int], _Value]:
    return lambda index: measure(answers[index])


def _of_samples(run: SavedRun, marks: Mapping[int, Mark]) -> dict[str, dict[int, float]]:
    """pass@k and the majority's mark. Each sample of a turn gets the turn's value."""
    samples = run.spec.sampling.samples
    found: dict[str, dict[int, float]] = {name: {} for name in sample_metric_names(samples)}
    if not found:
        return found
    for indices in _samples_of(run):
        marked = [marks[index] for index in indices if marks.get(index, Mark()).correct is not None]
        for name, value in sample_metrics(marked, samples).items():
            found[name] |= dict.fromkeys(indices, value)
    return found


def _repeats_its_scores(metric: RequestedMetric, runs: Sequence[SavedRun]) -> bool:
    """Scores saved answers again for a moment, since a metric can read what no hash covers."""
    measure = metric.measure
    if measure is None or metric.code is None or metric.code.is_self_contained:
        return True
    deadline = time.monotonic() + _RECHECK_S
    for run in runs:
        earlier = None if run.path in metric.checked_runs else read_scores(run.path).get(metric.name)
        if earlier is None or not _is_current(earlier, metric):
            continue
        answers, _, saved = _with_saved_values(run, earlier)
        for index, value in saved.items():
            answer = answers[index]
            today = _value_or_infinity(measure, answer)
            has_changed = not _is_same(today, value)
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


def _require_a_value(name: str, scores: Sequence[Scores]) -> None:
    """Refuses a metric that only ever raised, since the fault is then in its code and not in a row."""
    failure = next((of_run.failure for of_run in scores if of_run.failure), None)
    if failure and not any(of_run.values for of_run in scores):
        raise RunError(f"The metric {name} failed on {failure}")


def _scores(metric: RequestedMetric, run: SavedRun, earlier: Scores | None) -> Scores:
    measure = metric.measure
    if measure is None:
        return Scores(metric.source)
    if earlier is None or not _is_current(earlier, metric):
        earlier = Scores(metric.source)
    elif earlier.journal_sha256 == journal_sha256(run.path):
        return earlier
    answers, hashes, saved = _with_saved_values(run, earlier)

    def value_at(index: int) -> float:
        return saved[index] if index in saved else _within(metric.kind, _as_number(measure(_copy_of(answers[index]))))

    measured = _measured(Measuring(run, answers, value_at))
    return Scores(
        metric.source,
        values={run.turns[index].key: value for index, value in measured.values.items() if not math.isnan(value)},
        turns=len(run.turns),
        code_sha256=metric.code.sha256 if metric.code else None,
        data_files={**earlier.data_files, **metric.data_files},
        journal_sha256=run.journal.sha256,
        answer_hashes=hashes,
        kind=declared(metric.kind) if metric.kind else None,
        failure=measured.failure,
    )


def _is_current(scores: Scores, metric: RequestedMetric) -> bool:
    if (
        scores.failure
        or metric.code is None
        or (scores.source, scores.code_sha256) != (metric.source, metric.code.sha256)
    ):
        return False
    return present_hashes(scores.data_files) == scores.data_files


def _within(kind: Kind | None, value: float) -> float:
    if kind is not None and (value < kind.low or value > kind.high):
        raise RunError(f"it gave {value:g}, and its range is {kind.low:g} to {kind.high:g}.")
    return value


def _with_saved_values(run: SavedRun, earlier: Scores) -> tuple[dict[int, Answer], list[str], dict[int, float]]:
    """A run's answers, their hashes, and the earlier values of the answers that have not changed.

    All the samples of a prompt's turn are hashed together, since a metric of one may read the others.
    """
    answers = _answers_of(run, _measured(_marking(run)).values)
    unchanged = set(earlier.answer_hashes)
    hashes = []
    saved: dict[int, float] = {}
    for indices in _samples_of(run):
        hashes.append(text_sha256(repr([_for_hashing(answers[index]) for index in indices]))[:16])
        if hashes[-1] in unchanged:
            saved |= {index: earlier.values.get(run.turns[index].key, math.nan) for index in indices}
    return answers, hashes, dict(sorted(saved.items()))


def _for_hashing(answer: Answer) -> Answer:
    """Leaves out the other samples, and has its hash stand for a long text."""
    prompt = Text.in_field(answer, "prompt")
    return replace(
        answer,
        prompt=prompt.sha256 if prompt.is_long else prompt.read(),
        meta=unread(answer.meta),
        other_samples=(),
        other_responses=(),
        other_extracted_answers=(),
    )


def _copy_of(answer: Answer) -> Answer:
    """Copies all that a metric could alter for the next one. `deepcopy` would walk every token of every sample."""
    return replace(
        answer,
        prompt=answer.prompt,  # read here, where the metric cannot swallow the error of a missing file
        meta=copy.deepcopy(dict(answer.meta)),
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
