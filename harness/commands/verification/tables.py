"""Builds a saved folder's tables again from its runs' own files, and holds the stored ones to them, cell by cell."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from harness.analysis.columns import SUMMARY_COLUMNS, TURN_COLUMNS
from harness.analysis.ranking import Order
from harness.analysis.results import Results
from harness.analysis.table_files import csv_tables, csv_text, is_formula
from harness.analysis.tables import labelled_table, tokens_table
from harness.analysis.turn_metrics import built_in_values, code_sha256
from harness.commands.verification.verdicts import Finding, Flaw, Unchecked
from harness.content import Text
from harness.errors import InputError, first_line
from harness.records import LABEL_COLUMNS, TurnKey, first_difference
from harness.store import layout
from harness.store.contexts import MissingContextError
from harness.store.derived import read_metric_values, read_table_record, scores_and_timings_sha256
from harness.store.manifest import harness_sha256
from harness.store.migration import RESERVED_NAMES
from harness.store.saved_run import SavedRun, missing_contexts

# A run's journal alone gives these columns of the turns, and every release gives them alike.
_JOURNAL_COLUMNS = [column for column in TURN_COLUMNS if column.name in RESERVED_NAMES]
# Tables that were written for runs which shared batches may hold the batch's figures in these.
_BATCH_FIGURES = {column.name for column in (*TURN_COLUMNS, *SUMMARY_COLUMNS) if column.is_per_batch}
_BUILDERS: dict[str, Callable[[SavedRun], pd.DataFrame]] = {
    layout.TURNS_PARQUET: lambda run: labelled_table([run], [run.turns], _JOURNAL_COLUMNS),
    layout.TOKENS_PARQUET: lambda run: tokens_table([run]),
}

# A finding with the id of its run, or with None if it concerns all the runs.
_RunFinding = tuple[str | None, Finding]

_TURN = ("run_id", *TurnKey._fields)
# `StoredTables` checks these columns of turns.parquet.
_CHECKED_AGAINST_JOURNAL = list({*LABEL_COLUMNS, *(column.name for column in _JOURNAL_COLUMNS)} - set(_TURN))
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
    {column.name for column in (*TURN_COLUMNS, *SUMMARY_COLUMNS)} & RESERVED_NAMES
    | {"kl", "top1_agreement", "nll_delta", "same_response", "cache_bytes_ratio", "paired_turns", "paired_tokens"}
)
_ADVICE = "`report` writes the tables again."


class StoredTables:
    """A folder's Parquet tables, which copy its journals. A sweep that was killed has none, or an earlier start's."""

    def __init__(self, out: Path) -> None:
        self._rows: dict[str, dict[Any, pd.DataFrame]] = {}  # by file and run_id
        for name in _BUILDERS:
            if (out / name).is_file():
                with _reading_table(out / name):
                    table = _brief_parquet(out / name)
                    self._rows[name] = dict(iter(table.groupby("run_id")))
        self._done: set[str] = set()  # the runs that were done when the tables were written
        self._has_summary = (out / layout.SUMMARY_CSV).is_file()
        if self._has_summary:
            with _reading_table(out / layout.SUMMARY_CSV):
                summary = pd.read_csv(out / layout.SUMMARY_CSV, dtype=str)
                self._done = set(summary.loc[summary["status"] == "done", "run_id"])

    @property
    def run_ids(self) -> set[str]:
        return self._done.union(*self._rows.values())

    def flaws(self, run: SavedRun) -> Iterator[str]:
        for file, by_run in self._rows.items():
            built = _BUILDERS[file](run)
            stored = by_run.get(run.run_id, built.iloc[:0])
            key = [*TurnKey._fields, "position"] if file == layout.TOKENS_PARQUET else TurnKey._fields
            columns = [name for name in built if name in stored]
            expected = {tuple(row[name] for name in key): row for row in _records(built[columns])}
            for row in _records(stored[columns]):
                yield from _row_flaws(file, row, expected.pop(tuple(map(row.get, key)), None))
            if run.run_id in self._done or (len(stored) and not self._has_summary):
                yield from (f"{_row_place(row)}: {file} lacks this row." for row in expected.values())


class DerivedTables:
    """The tables that are computed from a folder's runs, and may be older than those or than this release."""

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
        by_run = defaultdict(list)
        for run_id, finding in self._check_all():
            by_run[run_id].append(finding)
        return by_run

    def _check_all(self) -> Iterator[_RunFinding]:
        if (self._out / layout.DECISION_CSV).is_file():
            yield None, Unchecked(f"{layout.DECISION_CSV}, whose bounds are not saved")
        files = [name for name in _KEYS if (self._out / name).is_file()]
        if not files:
            return
        if self._results is None:
            yield None, Unchecked("the CSV tables and the turns' marks, since another run of the folder cannot be read")
            return
        tables = csv_tables(self._results)
        tables[layout.TURNS_PARQUET] = self._results.brief_turns.drop(columns=_CHECKED_AGAINST_JOURNAL)
        for name in files:
            yield from self._check(self._results, name, tables[name])

    def _check(self, results: Results, name: str, built: pd.DataFrame) -> list[_RunFinding]:
        built_text = csv_text(built)
        with _reading_table(self._out / name):
            stored_text = _as_csv_text(self._out / name)
            if stored_text == built_text:
                return []
            stored = _parsed(stored_text)
        candidates = _rankings(results, stored) if name == layout.RANKING_CSV else [built]
        stored, *cells = (_with_brief_texts(table, _brief_cell) for table in (stored, *map(_as_cells, candidates)))
        return min((list(self._compare(name, stored, table)) for table in cells), key=len)

    @cached_property
    def _unchanged(self) -> set[str]:
        """The runs that have not gone on since the tables were written."""
        file = self._out / layout.SUMMARY_CSV
        if not file.is_file():  # deleting one table must not excuse the others
            return {run.run_id for run in self.runs}
        with _reading_table(file):
            summary = _parsed(_as_csv_text(file)).reindex(columns=["run_id", "status", "turns"])
        written = {run_id: (status, turns) for run_id, status, turns in summary.itertuples(index=False)}
        unchanged = {run.run_id for run in self.runs if written.get(run.run_id) == _progress(run)}
        return unchanged | {run_id for run_id, (status, _) in written.items() if status == "done"}

    @cached_property
    def _is_current(self) -> bool:
        """Whether this code wrote the tables, from the runs' files as they are now."""
        record = read_table_record(self._out)
        if record is None:
            authors = {run.manifest.sources.harness for run in self.runs if run.manifest.sources}
        elif record.scores_and_timings_sha256 == scores_and_timings_sha256(self.runs):
            authors = {str(record.harness_sha256)}
        else:
            return False
        return harness_sha256() in authors and all(run.run_id in self._unchanged for run in self.runs)

    def _compare(self, name: str, stored: pd.DataFrame, built: pd.DataFrame) -> Iterator[_RunFinding]:
        outdated = Unchecked(f"parts of {name} that are older than this release or than the runs' files. {_ADVICE}")
        keys = [key for key in _KEYS[name] if key in stored and key in built]
        if not keys:
            if len(stored):
                yield None, outdated
            return
        stored = _indexed(stored, keys)
        built = _indexed(built, keys)
        if "baseline_run_id" in keys and not _pairs(stored) <= _pairs(built):
            yield None, Unchecked(f"{name}, which was written for other baselines than the usual ones")
            return

        def finding(row: "pd.Series[str]", problem: str, is_flaw: bool) -> _RunFinding:
            place = ", ".join(f"{key} {row[key]}" for key in keys if row[key])
            return row.get("run_id"), Flaw(f"{place}: {name} {problem}. {_ADVICE}") if is_flaw else outdated

        for row in _first_rows(stored[~stored.index.isin(built.index)], keys):
            yield finding(row, "has a row that the runs' files do not give", self._is_current)
        for row in _first_rows(built[~built.index.isin(stored.index)], keys):
            yield finding(row, "lacks this row", self._is_current and name in _HAS_ALL_ROWS)

        stored = stored[stored.index.isin(built.index)]
        built = built.loc[stored.index]
        for column in stored.columns.difference(built.columns):
            yield None, Unchecked(f"the column {column} of {name}, which the runs' files do not give")
        columns = stored.columns.intersection(built.columns)
        is_changed = (stored[columns].to_numpy() != built[columns].to_numpy()).any(axis=0)
        for column in columns[is_changed]:
            differs = _differs(stored[column], built[column])
            pairs = zip(_first_rows(stored[differs], keys), _first_rows(built[differs], keys), strict=True)
            for row, built_row in pairs:
                problem = f"holds {row[column]!r} as {column}, and the runs' files give {built_row[column]!r}"
                yield finding(row, problem, self._must_agree(column, keys, row, built_row))

    def _must_agree(self, column: str, keys: list[str], stored: "pd.Series[str]", built: "pd.Series[str]") -> bool:
        """Tells whether a cell cannot have changed since its table was written."""
        # `compare` on several folders measures a pair, and leaves their own tables as they were.
        if "baseline_run_id" in keys and (not stored[column] or (not stored.get("kl") and built["kl"])):
            return False
        run_ids = {stored[key] for key in ("run_id", "baseline_run_id") if key in keys}
        is_settled = column in _SETTLED and not (column in _BATCH_FIGURES and built.get("shared_batch") == "True")
        return self._is_current or (is_settled and bool(run_ids) and run_ids <= self._unchanged)


def journal_flaws(run: SavedRun) -> Iterator[str]:
    """Checks the journal against itself. It holds each token among its turn's ids, and again with its loss."""
    yield from (f"{key}: it is in the saved journal twice." for key in run.journal.doubled)
    for turn in run.turns:
        with suppress(MissingContextError):
            ids = run.task.output_ids(turn)
            yield from _id_flaws(layout.JOURNAL, str(turn.key), list(turn.tokens.token_id), ids)


def metric_flaws(run: SavedRun) -> Iterator[str]:
    """Computes the built-in metrics again, since loading trusts their stored values."""
    saved = read_metric_values(run, code_sha256())
    if saved is None or missing_contexts([run]):
        return
    (computed,) = built_in_values([run])
    if saved.extracted != computed.extracted:
        yield f"{layout.METRIC_VALUES} holds other extracted answers than the journal gives. Delete that file."
    for name in saved.values | computed.values:
        is_in_both = name in saved.values and name in computed.values
        if not (is_in_both and np.allclose(saved.values[name], computed.values[name], equal_nan=True)):
            yield f"{layout.METRIC_VALUES} holds other values of {name} than the journal gives. Delete that file."


@contextmanager
def _reading_table(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{file} is damaged: {first_line(error)}\nDelete it to verify the rest.") from error


def _records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _row_flaws(file: str, row: dict[Any, Any], expected: dict[Any, Any] | None) -> Iterator[str]:
    if expected is None:
        yield f"{_row_place(row)}: {file} has a row that the journal lacks."
        return
    for name, value in row.items():
        if name == "response_ids":
            yield from _id_flaws(file, _row_place(row), list(value), expected[name])
        elif value != expected[name] and not (name in _BATCH_FIGURES and expected.get("shared_batch")):
            yield f"{_row_place(row)}: {file} holds {value!r} as {name}, and the journal {expected[name]!r}."


def _id_flaws(file: str, where: str, copy: list[int], ids: list[int]) -> Iterator[str]:
    index = first_difference(copy, ids)
    if index is not None:
        copied, original = (values[index] if index < len(values) else "nothing" for values in (copy, ids))
        yield f"{where}, token {index}: {file} holds {copied}, where the turn's own ids have {original}."


def _row_place(row: dict[Any, Any]) -> str:
    key = TurnKey(*(row[name] for name in TurnKey._fields))
    return f"{key}, position {row['position']}" if "position" in row else str(key)


def _brief_parquet(file: Path) -> pd.DataFrame:
    """Reads a table with only the ends of its long texts, between which stands the hash of the whole."""
    with pq.ParquetFile(file) as table:
        groups = (table.read_row_group(number).to_pandas() for number in range(table.num_row_groups))
        parts = [_with_brief_texts(group, lambda text: Text.of(text).brief) for group in groups]
    return pd.concat(parts, ignore_index=True) if parts else pd.read_parquet(file)


def _with_brief_texts(table: pd.DataFrame, brief: Callable[[str], str]) -> pd.DataFrame:
    names = [name for name in table.columns[table.dtypes == "str"] if name == "prompt" or name.startswith("meta.")]
    long = [name for name in names if table[name].str.len().max() > Text.most_inline]
    return table.assign(**{name: table[name].map(cache(brief), na_action="ignore") for name in long})


def _brief_cell(cell: str) -> str:
    """An earlier release wrote whole prompts into turns.csv. The apostrophe before a formula is no part of one."""
    guard = "'" if cell.startswith("'") and is_formula(cell[1:]) else ""
    return guard + Text.of(cell.removeprefix(guard)).brief


def _as_csv_text(file: Path) -> str:
    if file.name == layout.TURNS_PARQUET:
        return csv_text(_brief_parquet(file).drop(columns=_CHECKED_AGAINST_JOURNAL, errors="ignore"))
    return file.read_bytes().decode("utf-8-sig")


def _progress(run: SavedRun) -> tuple[str, str]:
    return run.manifest.status, str(len(run.turns))


def _rankings(results: Results, stored: pd.DataFrame) -> list[pd.DataFrame]:
    """What the ranking may be, since `report` can name its metric and direction."""
    tables = [results.ranking]
    for metric in set(stored.get("metric", ())) if results.finished.runs else ():
        for ascending in (False, True):
            with suppress(InputError):
                tables.append(results.standings.rank(Order(metric, ascending)).table)
    return tables


def _as_cells(table: pd.DataFrame) -> pd.DataFrame:
    return _parsed(csv_text(table)) if len(table.columns) else table


def _parsed(text: str) -> pd.DataFrame:
    # pandas would end a cell at NUL.
    return pd.read_csv(io.StringIO(text.replace("\0", "\\0"), newline=""), dtype=str, na_filter=False)


def _indexed(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Indexes each row by its keys, and by how many rows before it have the same."""
    repeats = table.groupby(keys).cumcount().astype(str)
    return table.set_axis(pd.Index(repeats.str.cat(table[keys], sep="\n").to_numpy()))


def _pairs(table: pd.DataFrame) -> set[tuple[str, str]]:
    return set(zip(table["run_id"], table["baseline_run_id"], strict=True))


def _first_rows(table: pd.DataFrame, keys: list[str]) -> Iterator["pd.Series[str]"]:
    """Yields one row for each run, or a single row where the `keys` name no run."""
    firsts = table.drop_duplicates("run_id") if "run_id" in keys else table.head(1)
    return (row for _, row in firsts.iterrows())


def _differs(stored: "pd.Series[str]", built: "pd.Series[str]") -> np.ndarray:
    differs = np.array(stored != built)
    # Another machine may round a sum's last digit otherwise.
    old = pd.to_numeric(stored[differs], errors="coerce").to_numpy(float)
    new = pd.to_numeric(built[differs], errors="coerce").to_numpy(float)
    differs[differs] = ~np.isclose(old, new, rtol=1e-9, atol=1e-14)
    return differs
