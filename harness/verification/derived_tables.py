"""Builds a saved folder's tables again from its runs' own files, and holds the stored ones to them, cell by cell."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from harness.errors import InputError, first_line
from harness.results.collection import Results
from harness.results.columns import LATER_NAMES, SUMMARY_COLUMNS, TURN_COLUMNS
from harness.results.metrics.ranking import Order, rank
from harness.results.metrics.turn_values import code_sha256
from harness.results.table_files import csv_tables, csv_text
from harness.store import layout
from harness.store.builtin_metrics import read_metric_values
from harness.store.saved_run import SavedRun
from harness.verification.findings import Finding, Flaw, Unchecked

_TURN = ("run_id", "prompt_id", "turn", "sample_index")
# The columns that name a table's row.
_KEYS = {
    layout.SUMMARY_CSV: ("run_id",),
    layout.TURNS_PARQUET: _TURN,
    layout.TURNS_CSV: _TURN,
    layout.COMPARISON_CSV: ("run_id", "baseline_run_id"),
    layout.PAIRED_TURNS_CSV: (*_TURN, "baseline_run_id"),
    layout.METRICS_CSV: ("run_id", "metric"),
    layout.SPEED_CSV: ("run_id", "context_tokens"),
    layout.JUDGE_CSV: ("run_id", "metric", "by", "turn", "category"),
    layout.VERDICTS_CSV: (*_TURN, "metric"),
    layout.RANKING_CSV: ("run_ids",),
    layout.TASKS_CSV: ("setting", "task", "metric"),
}
# The others lack the rows of a metric that a command on several folders has added since.
_HAS_ALL_ROWS = (layout.TURNS_CSV, layout.COMPARISON_CSV, layout.PAIRED_TURNS_CSV, layout.SPEED_CSV)
# Every release computes these alike. Marks, metrics and intervals have been corrected between releases.
_SETTLED = frozenset(
    {column.name for column in (*TURN_COLUMNS, *SUMMARY_COLUMNS)} - LATER_NAMES
    | {"kl", "top1_agreement", "nll_delta", "same_response", "cache_bytes_ratio", "paired_turns", "paired_tokens"}
)
_ADVICE = "`report` writes the tables again."


class DerivedTables:
    def __init__(self, out: Path) -> None:
        self._out = out

    @cached_property
    def _results(self) -> Results | None:
        try:
            return Results(self._out)
        except InputError:  # one run is being verified, and another is damaged
            return None

    @property
    def runs(self) -> list[SavedRun]:
        return self._results.runs if self._results else []

    def findings(self, run: SavedRun) -> list[Finding]:
        return [*self._by_run.get(run.run_id, ()), *self._by_run.get(None, ())]

    @cached_property
    def _by_run(self) -> dict[str | None, list[Finding]]:
        """What concerns all the runs is under None."""
        found: dict[str | None, list[Finding]] = defaultdict(list)
        files = [name for name in _KEYS if (self._out / name).is_file()]
        if (self._out / layout.DECISION_CSV).is_file():
            found[None].append(Unchecked(f"{layout.DECISION_CSV}, whose bounds are not saved"))
        if files and self._results is None:
            found[None].append(Unchecked("the CSV tables, since another run of the folder cannot be read"))
        elif self._results is not None and files:
            tables = csv_tables(self._results)
            tables[layout.TURNS_PARQUET] = self._results.turns.drop(columns="response_ids")
            for name in files:
                for run_id, finding in self._check(self._results, name, tables[name]):
                    found[run_id].append(finding)
        return found

    def _check(self, results: Results, name: str, built: pd.DataFrame) -> list[tuple[str | None, Finding]]:
        with self._reading(name) as text:
            if text == csv_text(built):
                return []
            stored = _parsed(text)
        candidates = _rankings(results, stored) if name == layout.RANKING_CSV else [built]
        return min((list(self._compare(name, stored, _as_cells(table))) for table in candidates), key=len)

    @contextmanager
    def _reading(self, name: str) -> Iterator[str]:
        """Gives a stored table as CSV text."""
        file = self._out / name
        try:
            if name == layout.TURNS_PARQUET:  # `StoredTables` checks its ids
                yield csv_text(pd.read_parquet(file).drop(columns="response_ids"))
            else:
                yield file.read_bytes().decode("utf-8-sig")
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}\nDelete it to verify the rest.") from error

    @cached_property
    def _whole(self) -> set[str]:
        """The runs that have not gone on since the tables were written."""
        if not (self._out / layout.SUMMARY_CSV).is_file():
            return set()
        with self._reading(layout.SUMMARY_CSV) as text:
            summary = _parsed(text).reindex(columns=["run_id", "status", "turns"])
        written = {run_id: (status, turns) for run_id, status, turns in summary.itertuples(index=False)}
        unchanged = {run.run_id for run in self.runs if written.get(run.run_id) == _progress(run)}
        return unchanged | {run_id for run_id, (status, _) in written.items() if status == "done"}

    @cached_property
    def _is_current(self) -> bool:
        """Whether the tables were written for the runs as they are, by the code that marks answers today."""
        return all(run.run_id in self._whole and read_metric_values(run, code_sha256()) for run in self.runs)

    def _compare(self, name: str, stored: pd.DataFrame, built: pd.DataFrame) -> Iterator[tuple[str | None, Finding]]:
        outdated = Unchecked(f"parts of {name} that are older than this release or than the runs' files. {_ADVICE}")
        keys = [key for key in _KEYS[name] if key in stored and key in built]
        if not keys:
            if len(stored):
                yield None, outdated
            return
        stored = _indexed(stored, keys)
        built = _indexed(built, keys)
        is_paired = "baseline_run_id" in keys
        if is_paired and not _pairs(stored) <= _pairs(built):
            yield None, Unchecked(f"{name}, which was written for other baselines than the usual ones")
            return

        def judged(row: "pd.Series[str]", problem: str, is_sure: bool) -> tuple[str | None, Finding]:
            place = ", ".join(f"{key} {row[key]}" for key in keys if row[key])
            return row.get("run_id"), Flaw(f"{place}: {name} {problem}. {_ADVICE}") if is_sure else outdated

        for _, row in _first_rows(stored[~stored.index.isin(built.index)]):
            yield judged(row, "has a row that the runs' files do not give", self._is_current)
        for _, row in _first_rows(built[~built.index.isin(stored.index)]):
            yield judged(row, "lacks this row", self._is_current and name in _HAS_ALL_ROWS)

        stored = stored[stored.index.isin(built.index)]
        built = built.loc[stored.index]
        for column in stored.columns.difference(built.columns):
            yield None, Unchecked(f"the column {column} of {name}, which the runs' files do not give")
        columns = stored.columns.intersection(built.columns)
        is_changed = (stored[columns].to_numpy() != built[columns].to_numpy()).any(axis=0)
        for column in columns[is_changed]:
            for index, row in _first_rows(stored[_differs(stored[column], built[column])]):
                right = built.loc[index]
                run_ids = {row[key] for key in ("run_id", "baseline_run_id") if key in keys}
                is_sure = self._is_current or (column in _SETTLED and bool(run_ids) and run_ids <= self._whole)
                # `compare` on several folders measures a pair, and leaves their own tables as they were.
                is_measured_since = is_paired and (not row[column] or (not row.get("kl") and right["kl"]))
                problem = f"holds {row[column]!r} as {column}, and the runs' files give {right[column]!r}"
                yield judged(row, problem, is_sure and not is_measured_since)


def _progress(run: SavedRun) -> tuple[str, str]:
    return run.manifest.status, str(len(run.turns))


def _rankings(results: Results, stored: pd.DataFrame) -> list[pd.DataFrame]:
    """Gives what the ranking may be, since `report` can name its metric and direction."""
    tables = [results.ranking]
    for metric in set(stored.get("metric", ())) & results.metric_kinds.keys():
        try:
            tables += [rank(results.measured, results.metric_kinds, Order(metric, up)).table for up in (False, True)]
        except InputError:
            continue
    return tables


def _as_cells(table: pd.DataFrame) -> pd.DataFrame:
    return _parsed(csv_text(table)) if len(table.columns) else table


def _parsed(text: str) -> pd.DataFrame:
    # pandas would end a cell at NUL.
    return pd.read_csv(io.StringIO(text.replace("\0", "\\0"), newline=""), dtype=str, na_filter=False)


def _indexed(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Gives each row an index of its keys, and of how many rows before it have the same."""
    repeats = table.groupby(keys).cumcount().astype(str)
    return table.set_axis(pd.Index(repeats.str.cat(table[keys], sep="\n").to_numpy()))


def _pairs(table: pd.DataFrame) -> set[tuple[str, str]]:
    return set(zip(table["run_id"], table["baseline_run_id"], strict=True))


def _first_rows(table: pd.DataFrame) -> Iterator[tuple[str, "pd.Series[str]"]]:
    """Yields one row for each run."""
    firsts = table.drop_duplicates("run_id") if "run_id" in table else table.head(1)
    return ((str(index), row) for index, row in firsts.iterrows())


def _differs(stored: "pd.Series[str]", built: "pd.Series[str]") -> np.ndarray:
    differs = np.array(stored != built)
    # Another machine may round a sum's last digit otherwise.
    old, new = (pd.to_numeric(cells[differs], errors="coerce").to_numpy(float) for cells in (stored, built))
    differs[differs] = ~np.isclose(old, new, rtol=1e-9, atol=1e-14)
    return differs
