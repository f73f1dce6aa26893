"""Computes the built-in metrics for each turn of a run."""

import hashlib
import math
from collections import defaultdict
from functools import cache
from importlib import metadata
from importlib.resources import files

import numpy as np

from harness.metrics import BUILT_IN, Answer
from harness.metrics.requested import ACCURACY
from harness.records import TurnRecord
from harness.results.metrics.correctness import marks_of
from harness.store.builtin_metrics import MetricValues
from harness.store.saved_run import SavedRun

# The packages whose code decides these values.
_DECIDING = ("harness.metrics", "harness.tasks", "harness.results.metrics")


def answers_of(run: SavedRun) -> dict[int, Answer]:
    """Gives the answers by their turn's index. A turn that overflowed or failed has none."""
    samples = defaultdict(list)
    for index, turn in enumerate(run.turns):
        if turn.is_answered:
            samples[turn.prompt_id, turn.turn].append(index)
    answers = {}
    for indices in samples.values():
        ids = [run.turns[index].response_ids for index in indices]
        for number, index in enumerate(indices):
            answers[index] = _answer(run.turns[index], ids[:number] + ids[number + 1 :])
    return dict(sorted(answers.items()))


def _answer(turn: TurnRecord, other_samples: list[list[int]]) -> Answer:
    return Answer(
        response=turn.response,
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
        other_samples=other_samples,
    )


def built_in_values(run: SavedRun) -> MetricValues:
    """Gives each metric that some turn has. NaN stands for a turn that lacks it."""
    values = {ACCURACY: np.array(marks_of(run), float)}
    answers = answers_of(run) if run.task.answers_prompts else {}
    referenced = {index: answer for index, answer in answers.items() if answer.references}
    for name, metric in BUILT_IN.items():
        judged = referenced if metric.needs_references else answers
        inputs = list(judged.values())
        measured = metric.measure_all(inputs) if metric.measure_all else list(map(metric.measure, inputs))
        values[name] = np.full(len(run.turns), math.nan)
        values[name][list(judged)] = np.array(measured, float)
    return {name: column for name, column in values.items() if not np.isnan(column).all()}


@cache
def code_sha256() -> str:
    """Hashes the code behind these values, so that stored ones are computed again once a metric has changed."""
    digest = hashlib.sha256(metadata.version("sacrebleu").encode())
    for package in _DECIDING:
        for file in sorted(files(package).iterdir(), key=lambda file: file.name):
            if file.name.endswith(".py"):
                digest.update(file.read_bytes())
    return digest.hexdigest()
