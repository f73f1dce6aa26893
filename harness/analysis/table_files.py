"""Writes a folder's tables as Parquet and CSV."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from harness.analysis.baselines import Baseline
from harness.analysis.breakdown import tasks_table
from harness.analysis.decision import Bound
from harness.analysis.long_columns import long_columns, whole_in_parts
from harness.analysis.ranking import Order
from harness.analysis.results import Results
from harness.analysis.tables import tokens_in_parts
from harness.errors import writing
from harness.files.writing import replacing
from harness.python_gc import collector_paused
from harness.store import layout
from harness.store.derived import TableRecord, read_table_record, scores_and_timings_sha256, write_table_record
from harness.store.layout import folder_lock
from harness.store.manifest import harness_sha256
from harness.store.saved_run import SavedRun

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_LINE_END = "\r\n"
_TOKENS_AT_ONCE = 100_000
_LARGEST_DICTIONARY = 2**30  # bytes; past its limit, Parquet stores a text again for each row
_ONLY_WITH_ROWS = (layout.SPEED_CSV, layout.DECISION_CSV, layout.TASKS_CSV, layout.JUDGE_CSV, layout.VERDICTS_CSV)
_ALWAYS_MARKED = (layout.TURNS_CSV, layout.PAIRED_TURNS_CSV, layout.VERDICTS_CSV)


def write_tables(
    out: Path,
    sources: Sequence[Path] = (),
    baseline: Baseline | None = None,
    write_more: Callable[[Results], None] | None = None,
    order: Order | None = None,
    opened: Iterable[SavedRun] = (),
    bounds: Sequence[Bound] = (),
) -> Results:
    """Writes the tables of `sources` into `out`, or those of `out`'s own runs.

    It holds the folder's lock, so the last of several processes leaves the fullest tables.
    """
    with writing(out), folder_lock(out):
        with collector_paused():
            results = Results(*(sources or [out]), baseline=baseline, order=order, opened=opened, bounds=bounds)
            results.path = out
            _write_files(results)
            for metrics in results.run_metrics:
                if layout.sweep_folder(metrics.run.path) == out.resolve():
                    metrics.save()
        if write_more is not None:
            write_more(results)
    return results


def csv_tables(results: Results) -> dict[str, pd.DataFrame]:
    return {
        layout.TURNS_CSV: results.brief_turns.assign(response_ids=results.brief_turns["response_ids"].map(str)),
        layout.PAIRED_TURNS_CSV: results.paired_turns,
        layout.SUMMARY_CSV: results.summary,
        layout.METRICS_CSV: results.metrics,
        layout.RANKING_CSV: results.ranking,
        layout.COMPARISON_CSV: results.comparison,
        layout.SPEED_CSV: results.speed,
        layout.DECISION_CSV: results.decision,
        layout.TASKS_CSV: tasks_table(results),
        layout.JUDGE_CSV: results.judge,
        layout.VERDICTS_CSV: results.verdicts,
    }


def write_csv(path: Path, table: pd.DataFrame, always_marked: bool = False) -> None:
    """Writes a table for spreadsheets.

    Excel reads UTF-8 only after a byte-order mark. Python's `csv` takes that for part of the first column's name.
    So a file of plain ASCII goes without, unless it is `always_marked`.
    """
    guarded = _without_formulas(table)
    with replacing(path) as unfinished:
        try:
            _write_rows(unfinished, guarded, "utf-8-sig" if always_marked else "ascii")
        except UnicodeEncodeError:
            _write_rows(unfinished, guarded, "utf-8-sig")


def csv_text(table: pd.DataFrame) -> str:
    return _without_formulas(table).to_csv(index=False, lineterminator=_LINE_END)


def is_formula(text: str) -> bool:
    return bool(_FORMULA_START.match(text))


def _write_files(results: Results) -> None:
    out = results.path
    sha256 = scores_and_timings_sha256(results.runs)  # before they are read, since another process may replace them
    with replacing(out / layout.TURNS_PARQUET) as unfinished:
        _write_turns(unfinished, results)
    with replacing(out / layout.TOKENS_PARQUET) as unfinished:
        _write_parts(unfinished, tokens_in_parts(results.runs, _TOKENS_AT_ONCE))
    earlier = read_table_record(out)
    written = []
    for name, table in csv_tables(results).items():
        if len(table) or name not in _ONLY_WITH_ROWS:
            write_csv(out / name, table, always_marked=name in _ALWAYS_MARKED)
            written.append(name)
        elif earlier is not None and name in earlier.csv_files:  # any other file of that name is the user's
            (out / name).unlink(missing_ok=True)
    record = TableRecord(csv_files=written, scores_and_timings_sha256=sha256, harness_sha256=harness_sha256())
    write_table_record(out, record)


def _write_turns(path: Path, results: Results) -> None:
    """A row group's dictionary holds each text once, for all the runs."""
    brief = results.brief_turns
    schema = pa.Schema.from_pandas(brief, preserve_index=False)  # a part may lack the values that tell a type
    parts = whole_in_parts(brief, long_columns(results.runs))
    with _parquet_writer(path, schema) as writer:
        for part in parts:
            writer.write_table(pa.Table.from_pandas(part, schema, preserve_index=False))


def _write_parts(path: Path, parts: Iterator[pd.DataFrame]) -> None:
    tables = (pa.Table.from_pandas(part, preserve_index=False) for part in parts)
    first = next(tables)
    with _parquet_writer(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


@contextmanager
def _parquet_writer(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    options = {"compression": "zstd", "dictionary_pagesize_limit": _LARGEST_DICTIONARY}
    with path.open("wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
        yield writer


def _write_rows(path: Path, table: pd.DataFrame, encoding: str) -> None:
    with path.open("w", encoding=encoding, newline="") as file:
        table.to_csv(file, index=False, lineterminator=_LINE_END)


def _without_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Puts an apostrophe before text that a spreadsheet would run."""
    guarded = {}
    for name in table.columns[table.dtypes == "str"]:
        texts = (text for text in table[name].unique().tolist() if isinstance(text, str))
        formulas = list(filter(is_formula, texts))
        if formulas:
            guarded[name] = table[name].mask(table[name].isin(formulas), "'" + table[name])
    return table.assign(**guarded)
