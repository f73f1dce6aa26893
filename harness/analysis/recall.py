"""How many of the planted facts each run recalled, by their distance from the answer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import pandas as pd

from harness.analysis.columns import Column, Row, estimate_columns
from harness.analysis.intervals import wilson
from harness.analysis.run_metrics import RunMetrics
from harness.analysis.tables import labelled_table
from harness.metrics.requested import ACCURACY
from harness.tasks.haystack import DISTANCE

_COLUMNS = (Column("distance", "int64"), Column("trials", "int64"), *estimate_columns("accuracy"))


def recall_table(run_metrics: Sequence[RunMetrics]) -> pd.DataFrame:
    runs = [metrics.run for metrics in run_metrics]
    return labelled_table(runs, [list(_rows(metrics)) for metrics in run_metrics], _COLUMNS)


def _rows(metrics: RunMetrics) -> Iterator[Row]:
    """A fact is one trial, however many samples asked for it."""
    run = metrics.run
    if not (run.task.plants_facts or run.spec.prompts.benchmark == "memory"):
        return
    by_distance: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn, mark in zip(run.turns, metrics.built_in.values.get(ACCURACY, ()), strict=False):
        if not math.isnan(mark):
            by_distance[turn.meta[DISTANCE]][turn.prompt_id].append(mark)
    for distance, by_fact in sorted(by_distance.items()):
        accuracy = wilson(fmean(map(fmean, by_fact.values())), len(by_fact))
        yield {"distance": distance, "trials": len(by_fact), **accuracy.as_row("accuracy")}
