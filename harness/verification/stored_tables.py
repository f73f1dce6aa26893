"""Checks that the stored copies of a run's results agree with its journal."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.errors import InputError, first_line
from harness.records import TurnKey, first_difference
from harness.results.metrics.turn_values import built_in_values, code_sha256
from harness.results.tables import tokens_table, turns_table
from harness.store.builtin_metrics import read_metric_values
from harness.store.layout import JOURNAL, METRIC_VALUES, SUMMARY_CSV, TOKENS_PARQUET, TURNS_PARQUET
from harness.store.saved_run import SavedRun
from harness.store.user_scores import read_scores

_BUILDERS: dict[str, Callable[[SavedRun], pd.DataFrame]] = {
    TURNS_PARQUET: lambda run: turns_table([run], [built_in_values(run)]),
    TOKENS_PARQUET: lambda run: tokens_table([run]),
}
_TURN_KEY = ["prompt_id", "turn", "sample_index"]


class StoredTables:
    """A folder's Parquet tables. A sweep that was killed has none, or only those of an earlier start."""

    def __init__(self, out: Path) -> None:
        self._rows: dict[str, dict[Any, pd.DataFrame]] = {}
        self._whole: set[str] = set()  # the runs that were done when the tables were written
        for file in (out / name for name in (*_BUILDERS, SUMMARY_CSV) if (out / name).is_file()):
            try:
                if file.name == SUMMARY_CSV:
                    summary = pd.read_csv(file, dtype=str)
                    self._whole = set(summary.loc[summary["status"] == "done", "run_id"])
                else:
                    table = pd.read_parquet(file)
                    self._rows[file.name] = dict(iter(table.groupby("run_id")))
            except (OSError, ValueError, KeyError) as error:
                raise InputError(f"{file} is damaged: {first_line(error)}\nDelete it to verify the rest.") from error

    @property
    def run_ids(self) -> set[str]:
        return self._whole.union(*self._rows.values())

    def flaws(self, run: SavedRun) -> Iterator[str]:
        run_id = run.run_id
        for file, by_run in self._rows.items():
            built = _BUILDERS[file](run)
            stored = by_run.get(run_id, built.iloc[:0])
            key = [*_TURN_KEY, "position"] if file == TOKENS_PARQUET else _TURN_KEY
            # A user's own column is typed by all the runs together, so one run's cannot be rebuilt.
            passed = {*_not_rebuilt(run), *(name for name in built if str(name).startswith("meta."))}
            columns = [name for name in built if name in stored and name not in passed]
            expected = {tuple(row[name] for name in key): row for row in _records(built[columns])}
            for row in _records(stored[columns]):
                yield from _row_flaws(file, row, expected.pop(tuple(row.get(name) for name in key), None))
            if run_id in self._whole:
                yield from (f"{_row_place(row)}: {file} lacks this row." for row in expected.values())


def _not_rebuilt(run: SavedRun) -> set[str]:
    """Gives the columns that hold a user's metric, or the marks of another release."""
    is_marked_alike = read_metric_values(run, code_sha256()) is not None
    return {*read_scores(run.path), *(() if is_marked_alike else ("correct", "extracted_answer"))}


def journal_flaws(run: SavedRun) -> Iterator[str]:
    """Checks the journal against itself.

    It holds each token twice: among its turn's ids, and with its loss and time.
    """
    seen = set()
    for turn in run.turns:
        if turn.key in seen:
            yield f"{turn.key}: it is in the saved journal twice."
        seen.add(turn.key)
        ids = turn.added_ids[run.task.first_scored :] if run.task.scores_text else turn.response_ids
        yield from _id_flaws(JOURNAL, str(turn.key), list(turn.tokens.token_id), ids)


def metric_flaws(run: SavedRun) -> Iterator[str]:
    """Computes the built-in metrics again, since loading trusts their stored values."""
    saved = read_metric_values(run, code_sha256())
    if saved is None:
        return
    stored = saved.values
    scored = built_in_values(run)
    computed = scored.values
    if saved.extracted != scored.extracted:
        yield f"{METRIC_VALUES} holds other extracted answers than the journal gives. Delete that file."
    for name in stored | computed:
        if name not in stored or name not in computed or not np.allclose(stored[name], computed[name], equal_nan=True):
            yield f"{METRIC_VALUES} holds other values of {name} than the journal gives. Delete that file."


def _records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _row_flaws(file: str, row: dict[Any, Any], expected: dict[Any, Any] | None) -> Iterator[str]:
    if expected is None:
        yield f"{_row_place(row)}: {file} has a row that the journal lacks."
        return
    for name, value in row.items():
        if name == "response_ids":
            yield from _id_flaws(file, _row_place(row), list(value), expected[name])
        elif value != expected[name]:
            yield f"{_row_place(row)}: {file} holds {value!r} as {name}, and the journal {expected[name]!r}."


def _id_flaws(file: str, where: str, copy: list[int], ids: list[int]) -> Iterator[str]:
    index = first_difference(copy, ids)
    if index is not None:
        copied, original = (values[index] if index < len(values) else "nothing" for values in (copy, ids))
        yield f"{where}, token {index}: {file} holds {copied}, where the turn's own ids have {original}."


def _row_place(row: dict[Any, Any]) -> str:
    key = TurnKey(*(row[name] for name in _TURN_KEY))
    return f"{key}, position {row['position']}" if "position" in row else str(key)
