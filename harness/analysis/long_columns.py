"""The columns of the turns table that hold long texts: `prompt`, and any long field of the prompt file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from harness.content import Content, Json, Text, unread
from harness.store.saved_run import SavedRun

# Its rows can share one string, where Arrow's storage would copy it for each.
_SHARED_TEXT = pd.StringDtype("python", na_value=np.nan)
_CHARACTERS_AT_ONCE = 32_000_000

Cell = Text | Json | None


@dataclass(frozen=True)
class LongColumn:
    name: str
    cells: Sequence[Cell]

    def whole(self, rows: Iterable[int], texts: dict[Cell, str | None]) -> "pd.Series[str]":
        """Reads the cells that are not yet among `texts`. One whose file is missing stays empty."""
        cells = [self.cells[row] for row in rows]
        for cell in cells:
            if cell not in texts:
                texts[cell] = None if cell is None or cell.missing_file() else cell.as_text()
        return pd.Series([texts[cell] for cell in cells], dtype=_SHARED_TEXT)


def long_columns(runs: Sequence[SavedRun]) -> list[LongColumn]:
    turns = [turn for run in runs for turn in run.turns]
    has_long_prompt = any(turn.prompt_text.is_long for turn in turns)
    columns = [LongColumn("prompt", [turn.prompt_text for turn in turns])] if has_long_prompt else []
    for name, values in meta_values(runs).items():
        if has_long_value(values):
            columns.append(LongColumn(name, as_cells(values)))
    return columns


def meta_values(runs: Sequence[SavedRun]) -> Mapping[str, list[Any]]:
    """Each of the prompt file's other fields, by the name of its column. Long values are not read."""
    metas = [unread(turn.meta) for run in runs for turn in run.turns]
    names = dict.fromkeys(name for meta in metas for name in meta)
    return {f"meta.{name}": [meta.get(name) for meta in metas] for name in names}


def has_long_value(values: Iterable[Any]) -> bool:
    return any(issubclass(kind, Content) for kind in set(map(type, values)))


def as_cells(values: Sequence[Any]) -> list[Cell]:
    """Texts stay as they are, unless the field has other values too. All are then JSON, as in a short column."""
    if all(isinstance(value, str | Text | None) for value in values):
        return [Text.of(value) if isinstance(value, str) else value for value in values]
    texts = {value for value in values if isinstance(value, Text) and not value.missing_file()}
    quoted: dict[Cell, Cell] = {text: Json.of(text.read()) for text in texts}
    return [quoted.get(value, value) if isinstance(value, Text | Json | None) else Json.of(value) for value in values]


def with_whole_texts(brief: pd.DataFrame, columns: Sequence[LongColumn]) -> pd.DataFrame:
    """Takes some rows of the turns table, with the index that they have there."""
    texts: dict[Cell, str | None] = {}
    return brief.assign(**{column.name: column.whole(brief.index, texts).array for column in columns})


def whole_in_parts(brief: pd.DataFrame, columns: Sequence[LongColumn]) -> Iterator[pd.DataFrame]:
    """Yields the turns table in at least one part. One part has all the rows of a prompt, which is read once."""
    sizes = np.zeros(len(brief))
    for column in columns:
        sizes += [0 if cell is None else len(cell) for cell in column.cells]
    questions = brief.groupby(["prompt_id", "turn"], sort=False).ngroup().to_numpy()
    by_question = np.bincount(questions, sizes)
    parts = ((by_question.cumsum() - by_question) // _CHARACTERS_AT_ONCE)[questions]
    for part in np.unique(parts) if len(parts) else [0]:
        yield with_whole_texts(brief[parts == part], columns)
