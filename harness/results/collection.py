"""A results folder as tables, in memory and on disk."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from harness.errors import InputError, writing
from harness.metrics import Kind
from harness.metrics.requested import ACCURACY
from harness.results.caveats import caveats
from harness.results.compare.alignment import Paired, line_up
from harness.results.compare.baselines import Baseline, Pair, find_pairs, unclear_pairs
from harness.results.compare.estimates import comparison_caveats, comparison_table, paired_turns_table
from harness.results.labels import run_labels
from harness.results.scores.ranking import RANKING_COLUMNS, Order, Ranking, rank
from harness.results.scores.run_metrics import (
    Measured,
    kinds_of,
    metric_caveats,
    metrics_table,
    with_means,
    with_values,
)
from harness.results.tables import recall_table, summary_table, tokens_table, turns_table
from harness.store import layout as folder
from harness.store.saved_run import SavedRun, read_together

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


class Results:
    """The tables of a sweep, built from its journals, so a sweep that was killed shows every finished turn."""

    def __init__(self, path: Path, *others: Path, baseline: Baseline | None = None, order: Order | None = None) -> None:
        """With no `baseline`, each cache is paired with the full cache of the same other settings."""
        self.path, self.sources, self.baseline, self.order = path, (path, *others), baseline, order
        self.runs = read_together(self.sources)

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r}, runs={len(self.runs)})"

    @cached_property
    def turns(self) -> pd.DataFrame:
        return with_values(turns_table(self.runs), self.measured, self.metric_kinds)

    @cached_property
    def tokens(self) -> pd.DataFrame:
        return tokens_table(self.runs)

    @cached_property
    def summary(self) -> pd.DataFrame:
        return with_means(summary_table(self.runs), self.metrics, self.metric_kinds)

    @cached_property
    def measured(self) -> list[Measured]:
        return list(map(Measured, self.runs))

    @cached_property
    def metric_kinds(self) -> dict[str, Kind]:
        return kinds_of(self.measured)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each run and metric."""
        return metrics_table(self.measured, self.metric_kinds)

    @cached_property
    def main_metric(self) -> str | None:
        """The one that was last asked for, or else the most telling of those against references."""
        if self.order is not None:
            return self.order.metric
        asked = (name for one in self.measured for name in one.stored)
        matches = any(np.nansum(one.values.get("exact_match", 0)) for one in self.measured)
        fitting = (*asked, *[ACCURACY] * self.recall.empty, "exact_match" if matches else "chrf")
        present = [name for name in fitting if name in self.metric_kinds]
        shared = (name for name in present if sum(name in one.values for one in self.measured) > 1)
        return next(shared, next(iter(present), None))

    @cached_property
    def ranked(self) -> Ranking | None:
        """By the main metric. None where there is nothing to rank, unless an order was asked for."""
        if self.order is not None:
            return rank(self.measured, self.metric_kinds, self.order)
        with suppress(InputError):
            if self.main_metric is not None:
                return rank(self.measured, self.metric_kinds, Order(self.main_metric))
        return None

    @property
    def ranking(self) -> pd.DataFrame:
        """A row for each setting, pooled over its seeds."""
        return pd.DataFrame(columns=RANKING_COLUMNS) if self.ranked is None else self.ranked.table

    @cached_property
    def recall(self) -> pd.DataFrame:
        """Under `task=recall`, a row for each run and distance."""
        return recall_table(self.runs)

    @cached_property
    def pairs(self) -> list[Pair[SavedRun]]:
        return find_pairs(self.runs, self.baseline)

    @cached_property
    def paired(self) -> list[Paired]:
        return [line_up(pair) for pair in self.pairs]

    @cached_property
    def comparison(self) -> pd.DataFrame:
        return comparison_table(self.runs, self.paired)

    @cached_property
    def paired_turns(self) -> pd.DataFrame:
        return paired_turns_table(self.runs, self.paired)

    @cached_property
    def labels(self) -> dict[str, str]:
        """A short name for each run, by run_id."""
        manifests = [run.manifest for run in self.runs]
        return dict(zip((manifest["run_id"] for manifest in manifests), run_labels(manifests), strict=True))

    @cached_property
    def caveats(self) -> list[str]:
        """What to know before comparing the runs."""
        unclear = [
            f"{self.labels[run_id]} is left out, since several baselines fit it. Pick one, as by --baseline {setting}"
            for run_id, setting in (unclear_pairs(self.runs, self.baseline) if self.baseline else ())
        ]
        found = [*caveats(self.runs), *comparison_caveats(self.paired, self.labels), *unclear]
        return [*found, *metric_caveats(self.measured), *(self.ranked.caveats if self.ranked else ())]


def write_tables(
    out: Path,
    sources: Sequence[Path] = (),
    baseline: Baseline | None = None,
    write_more: Callable[[Results], None] | None = None,
    order: Order | None = None,
) -> Results:
    """Of `out`'s own runs, or of `sources`. Under the folder's lock, so the last process leaves the fullest tables."""
    with writing(out), folder.folder_lock(out):
        results = Results(*(sources or [out]), baseline=baseline, order=order)
        results.path = out
        _write(results)
        if write_more is not None:
            write_more(results)
    return results


def _write(results: Results) -> None:
    for name, table in ((folder.TURNS_PARQUET, results.turns), (folder.TOKENS_PARQUET, results.tokens)):
        with folder.replacing(results.path / name) as partial:
            table.to_parquet(partial, index=False)
    turns = results.turns.assign(response_ids=results.turns["response_ids"].map(json.dumps))
    # Excel needs the byte-order mark to read users' text as UTF-8.
    for name, table, encoding in (
        (folder.TURNS_CSV, turns, "utf-8-sig"),
        (folder.SUMMARY_CSV, results.summary, "utf-8"),
        (folder.METRICS_CSV, results.metrics, "utf-8"),
        (folder.RANKING_CSV, results.ranking, "utf-8"),
        (folder.COMPARISON_CSV, results.comparison, "utf-8"),
        (folder.PAIRED_TURNS_CSV, results.paired_turns, "utf-8-sig"),
    ):
        write_csv(results.path / name, table, encoding)


def write_csv(path: Path, table: pd.DataFrame, encoding: str = "utf-8") -> None:
    with folder.replacing(path) as partial:
        _without_formulas(table).to_csv(partial, index=False, encoding=encoding, lineterminator="\r\n")


def _without_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Puts an apostrophe before text that a spreadsheet would run."""
    texts = [name for name in table.columns if table[name].dtype == "str"]
    return table.assign(**{name: table[name].str.replace(_FORMULA_START, r"'\1", regex=True) for name in texts})
