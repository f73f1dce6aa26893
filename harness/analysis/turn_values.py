"""Computes the built-in metrics for each turn of a run."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import TypeVar

import numpy as np

from harness.files.user_code import cause_of, exit_as_failure
from harness.metrics import BUILT_IN, Answer
from harness.metrics.benchmarks import BENCHMARK, found_share
from harness.metrics.marks import Mark, mark
from harness.metrics.marks.commitments import continued
from harness.metrics.requested import ACCURACY, ANSWERED, sample_metric_names, sample_metrics
from harness.records import TurnRecord
from harness.store.derived import MetricValues, ScoredTurns
from harness.store.manifest import harness_sha256
from harness.store.saved_run import SavedRun

# ~ Recognises MT-Bench, whose references are hints for a judge and not answers to mark.


WHY_ONLY_HINTS = "MT-Bench is scored by a judge, and its references are only hints for that judge"
# Its ids begin at 81, and each category has ten in a row.
_CATEGORIES = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_CATEGORY_BY_ID = {str(81 + number): _CATEGORIES[number // 10] for number in range(80)}


def references_are_hints(turns: Iterable[TurnRecord]) -> bool:
    """Tells whether there are references, and all of them belong to MT-Bench's questions."""
    referenced = [turn for turn in turns if turn.references]
    return bool(referenced) and all(is_of_mt_bench(turn.prompt_id, turn.category) for turn in referenced)


def is_of_mt_bench(prompt_id: str, category: str | None) -> bool:
    return prompt_id in _CATEGORY_BY_ID and category == _CATEGORY_BY_ID[prompt_id]


Value = TypeVar("Value")

_DECIDING_LIBRARIES = ("sacrebleu", "math-verify")


def measure_turns(
    run: SavedRun, indices: Iterable[int], measure: Callable[[int], Value]
) -> tuple[dict[int, Value], str | None]:
    """Measures turns by their index. One that raises loses only its own value, and the first such is described."""
    values = {}
    failures = []
    for index in indices:
        try:
            with exit_as_failure():
                values[index] = measure(index)
        except Exception as error:  # a user's metric, or a library that meets a text which it did not foresee
            failures.append(f"{run.turns[index].key}: {cause_of(error)}")
    if len(failures) > 1:
        return values, f"{len(failures):,} turns, the first of them {failures[0]}"
    return values, next(iter(failures), None)


def marks_of(run: SavedRun) -> tuple[dict[int, Mark], str | None]:
    """Marks the answers by their turn's index, and says where that failed."""

    def marked(index: int) -> Mark:
        turn = run.turns[index]
        if run.task.marks_answers:
            return Mark(turn.response.strip() or None, run.task.mark(turn), "text")
        if turn.meta.get(BENCHMARK) in ("ruler", "needles"):  # these want all of their references
            response = turn.parts.final_response
            return Mark(response.strip() or None, found_share(response, turn.references, turn.category) == 1, "text")
        response = continued(turn.answer_prefix, turn.parts.final_response)
        return mark(response, turn.references, turn.prompt, is_cut=turn.finish_reason == "length")

    if references_are_hints(run.turns):
        return {}, None
    answered = [index for index, turn in enumerate(run.turns) if turn.is_answered]
    markable = [index for index in answered if run.task.marks_answers or run.turns[index].references]
    return measure_turns(run, markable, marked)


def answers_of(run: SavedRun, marks: Mapping[int, Mark]) -> dict[int, Answer]:
    """Gives the answers by their turn's index. A turn that overflowed or failed has none."""
    answers = {}
    for indices in _samples_of(run):
        ids = [run.turns[index].response_ids for index in indices]
        texts = [run.turns[index].parts.final_response for index in indices]
        extracted = [marks.get(index, Mark()).extracted for index in indices]
        for number, index in enumerate(indices):
            answers[index] = _answer(
                run.turns[index],
                marks.get(index, Mark()),
                ids[:number] + ids[number + 1 :],
                texts[:number] + texts[number + 1 :],
                extracted[:number] + extracted[number + 1 :],
            )
    return dict(sorted(answers.items()))


def _samples_of(run: SavedRun) -> Iterable[list[int]]:
    """Gives the indices of the answered samples of each prompt's turn."""
    samples = defaultdict(list)
    for index, turn in enumerate(run.turns):
        if turn.is_answered:
            samples[turn.prompt_id, turn.turn].append(index)
    return samples.values()


def _answer(
    turn: TurnRecord, marked: Mark, other_ids: list[list[int]], other_texts: list[str], other_answers: list[str | None]
) -> Answer:
    parts = turn.parts
    return Answer(
        response=parts.final_response,
        references=list(turn.references),
        prompt=turn.prompt,
        prompt_id=turn.prompt_id,
        turn=turn.turn,
        sample_index=turn.sample_index,
        category=turn.category,
        meta=turn.meta,
        finish_reason=turn.finish_reason,
        response_ids=turn.response_ids,
        nll=turn.tokens.losses(),
        other_samples=other_ids,
        reasoning=parts.reasoning,
        answer_prefix=turn.answer_prefix,
        extracted_answer=marked.extracted,
        correct=marked.correct,
        other_responses=other_texts,
        other_extracted_answers=other_answers,
        response_tokens=turn.response_length,
    )


def built_in_values(run: SavedRun) -> ScoredTurns:
    marks, failure = marks_of(run)
    failures = {ACCURACY: failure}
    by_metric: dict[str, Mapping[int, float | None]] = {ACCURACY: {index: marks[index].correct for index in marks}}
    by_metric[ANSWERED] = {index: one.extracted is not None for index, one in marks.items() if one.correct is not None}
    by_metric |= _of_samples(run, marks)
    answers = answers_of(run, marks) if run.task.answers_prompts else {}
    referenced = [index for index, answer in answers.items() if answer.references]
    for name, metric in BUILT_IN.items():
        if metric.needs_token_ids and not run.capabilities.has_tokenizer:
            continue
        if name == "length" and any(answer.response_tokens is None for answer in answers.values()):
            continue  # the server did not count them
        if metric.measure_all:
            by_metric[name] = dict(zip(answers, metric.measure_all(list(answers.values())), strict=True))
        else:
            indices = referenced if metric.needs_references else answers
            by_metric[name], failures[name] = measure_turns(run, indices, _by_index(metric.measure, answers))

    values: MetricValues = {}
    for name, by_index in by_metric.items():
        column = np.full(len(run.turns), math.nan)
        column[list(by_index)] = np.array(list(by_index.values()), float)
        if not np.isnan(column).all():
            values[name] = column
    extracted = [marks[index].extracted if index in marks else None for index in range(len(run.turns))]
    return ScoredTurns(values, extracted, {name: why for name, why in failures.items() if why})


def _by_index(measure: Callable[[Answer], Value], answers: Mapping[int, Answer]) -> Callable[[int], Value]:
    return lambda index: measure(answers[index])


def _of_samples(run: SavedRun, marks: Mapping[int, Mark]) -> dict[str, dict[int, float]]:
    """Gives pass@k and the majority's mark. Each sample of a turn gets the turn's value."""
    samples = run.spec.by_key.get("sampling.samples", 1)
    found: dict[str, dict[int, float]] = {name: {} for name in sample_metric_names(samples)}
    if not found:
        return found
    for indices in _samples_of(run):
        marked = [marks[index] for index in indices if marks.get(index, Mark()).correct is not None]
        for name, value in sample_metrics(marked, samples).items():
            found[name] |= dict.fromkeys(indices, value)
    return found


@cache
def code_sha256() -> str:
    """Hashes the code behind these values, so that stored ones are computed again once a metric has changed."""
    digest = hashlib.sha256(" ".join(map(metadata.version, _DECIDING_LIBRARIES)).encode())
    digest.update(bytes(find_spec(name) is not None for name in ("jieba", "rouge")))
    digest.update(harness_sha256().encode())
    return digest.hexdigest()
