"""A results folder as tables, in memory and on disk."""

import json
from functools import cached_property
from pathlib import Path

import pandas as pd

from harness.results import folder
from harness.results.caveats import caveats
from harness.results.labels import run_labels
from harness.results.saved import read_runs
from harness.results.tables import summary_table, tokens_table, turns_table

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


class Results:
    """The tables of a sweep, built from its journals, so a sweep that was killed shows every finished turn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs = read_runs(path)

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r}, runs={len(self._runs)})"

    @cached_property
    def turns(self) -> pd.DataFrame:
        return turns_table(self._runs)

    @cached_property
    def tokens(self) -> pd.DataFrame:
        return tokens_table(self._runs)

    @cached_property
    def summary(self) -> pd.DataFrame:
        return summary_table(self._runs)

    @cached_property
    def labels(self) -> dict[str, str]:
        """A short name for each run, by run_id."""
        manifests = [run.manifest for run in self._runs]
        return dict(zip((manifest["run_id"] for manifest in manifests), run_labels(manifests), strict=True))

    @cached_property
    def caveats(self) -> list[str]:
        """What to know before comparing the runs."""
        return caveats(self._runs)


def write_tables(out: Path) -> Results:
    """Reads and writes under the folder's lock, so the last process to end leaves the fullest tables."""
    with folder.folder_lock(out):
        results = Results(out)
        _write(results)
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
    ):
        with folder.replacing(results.path / name) as partial:
            _without_formulas(table).to_csv(partial, index=False, encoding=encoding, lineterminator="\r\n")


def _without_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Puts an apostrophe before text that a spreadsheet would run."""
    texts = [name for name in table.columns if table[name].dtype == "str"]
    return table.assign(**{name: table[name].str.replace(_FORMULA_START, r"'\1", regex=True) for name in texts})
