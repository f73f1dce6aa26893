"""Finds the question in a table that has no header, which may have an id before it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from harness.errors import InputError
from harness.prompts.choices import Values
from harness.readers.grid import is_blank

FEWEST_COLUMNS = 4  # a question, two choices and the right one
_NUMBERED = re.compile(r"[A-Za-z_#-]*(\d{1,18})[.)]?")
_LABEL = re.compile(r"[\w./#-]+", re.ASCII)
_QUESTION_MARKS = ("?", "\N{FULLWIDTH QUESTION MARK}")


def filled_columns(names: Sequence[str], records: Sequence[Values]) -> list[str]:
    return [name for name in names if not all(is_blank(record.get(name)) for record in records)]


def find_question(columns: Sequence[str], records: Sequence[Values]) -> tuple[str | None, str]:
    """Gives the column of the ids, if there is one, and that of the questions."""
    if len(columns) < FEWEST_COLUMNS:
        return None, columns[0]
    cells = [_cells(name, records) for name in columns[:-1]]
    if _is_question(cells[0], cells[1:]):
        return None, columns[0]
    may_have_ids = len(columns) > FEWEST_COLUMNS and _are_ids(cells[0]) and _is_question(cells[1], cells[2:])
    if may_have_ids and (_counts_up(cells[0]) or _stands_out(cells[1], cells[2:])):
        return columns[0], columns[1]
    raise InputError(
        f"its first column holds {cells[0][0]!r:.40}, which may not be a question. "
        f"Name the column of the questions, as in prompts.field={columns[1]}. The choices follow that column."
    )


def _cells(name: str, records: Sequence[Values]) -> list[str]:
    return [str(record[name]).strip() for record in records if not is_blank(record.get(name))]


def _is_question(column: Sequence[str], later: Sequence[Sequence[str]]) -> bool:
    if all(map(_NUMBERED.fullmatch, column)):
        return False
    if not _asks(column) and any(map(_asks, later)):
        return False
    return not (all(map(_LABEL.fullmatch, column)) and _stands_out(later[0], later[1:]))


def _asks(column: Sequence[str]) -> bool:
    return 2 * sum(cell.endswith(_QUESTION_MARKS) for cell in column) >= len(column)


def _stands_out(column: Sequence[str], later: Sequence[Sequence[str]]) -> bool:
    """Tells whether a column is unlike the choices after it, as a question is."""
    if not later:
        return False
    is_longer = fmean(map(len, column)) > 2 * max(fmean(map(len, choices)) for choices in later)
    return is_longer or (_asks(column) and not any(map(_asks, later)))


def _are_ids(column: Sequence[str]) -> bool:
    return len(set(column)) == len(column) and all(re.fullmatch(r"\S*\d\S*", cell) for cell in column)


def _counts_up(column: Sequence[str]) -> bool:
    numbers = [int(match[1]) for match in map(_NUMBERED.fullmatch, column) if match]
    return len(numbers) == len(column) > 1 and all(later == number + 1 for number, later in pairwise(numbers))
