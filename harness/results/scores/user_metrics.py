"""Runs a user's metrics over saved answers, and stores what they give."""

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from harness.errors import InputError, RunError, cause_of
from harness.metrics import Answer
from harness.metrics.requested import OWN_NAMES, AskedMetric
from harness.results.scores.run_metrics import ENDS, answers_of
from harness.results.tables import FIXED_COLUMNS
from harness.store.saved_run import SavedRun
from harness.store.scores import Scores, add_scores
from harness.verify.differences import key_of, place

TAKEN_NAMES = FIXED_COLUMNS | {"run", "tokens", "kl", "nll"} | {name + end for name in OWN_NAMES for end in ENDS}


def require_free_names(metrics: Iterable[AskedMetric]) -> None:
    for metric in metrics:
        if metric.measure is not None and (metric.name in TAKEN_NAMES or metric.name.endswith(ENDS[1:])):
            raise InputError(
                f"The tables have their own use for the name {metric.name}. Give the metric another, as in "
                f"metrics.my_{metric.name.replace('_', '')}={metric.source['_target_']}"
            )


def apply_metrics(metrics: Sequence[AskedMetric], runs: Iterable[SavedRun]) -> None:
    """Nothing is stored until all is computed, or a failure would leave runs scored in two ways."""
    computed = {}
    for run in runs:
        if run.task == "generate":
            answers = answers_of(run)
            computed[run.path] = {metric.name: _scores(metric, run, answers) for metric in metrics}
    for path, scores in computed.items():
        add_scores(path, scores)


def _scores(metric: AskedMetric, run: SavedRun, answers: Sequence[Answer | None]) -> Scores:
    values = {}
    for turn, answer in zip(run.turns, answers, strict=True):
        if answer is not None and metric.measure is not None:
            try:
                value = _as_number(metric.measure(copy.deepcopy(answer)))  # so that no metric alters the next one's
            except Exception as error:  # the user's code
                where = f"{place(turn)} of run {run.manifest['run_id']}"
                raise RunError(f"The metric {metric.name} failed on {where}: {cause_of(error)}") from error
            if not math.isnan(value):
                values[key_of(turn)] = value
    return Scores(metric.source, values, None if metric.measure is None else len(run.turns))


def _as_number(value: object) -> float:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) and not math.isinf(number := math.nan if value is None else float(value)):  # type: ignore[arg-type]
            return number
    raise RunError(f"it gave {value!r:.80}, which is no finite number, bool or None.")
