"""A run's journal: a line of JSON for each finished turn. What follows the last newline was cut short by a kill."""

import codecs
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from harness.errors import InputError
from harness.files.appending import append, cut_to_whole_lines
from harness.records import TokenColumns, TurnRecord
from harness.store.layout import JOURNAL, runs_folder
from harness.store.migration import migrate
from harness.store.parsing import DAMAGE, describe_damage, parse_line, read_stored, reading_file

_TURN = TypeAdapter(TurnRecord)


@dataclass(frozen=True)
class Journal:
    turns: list[TurnRecord]  # in the order of their conversations
    sha256: str  # of the bytes that the turns were read from


def read_journal(run: Path) -> Journal:
    turns = []
    digest = hashlib.sha256()
    with reading_file(run / JOURNAL), (run / JOURNAL).open("rb") as file:
        for number, line in enumerate(file, start=1):
            digest.update(line)
            if not line.endswith(b"\n"):
                break
            if line.isspace():
                continue
            try:
                turns.append(_turn(line))
            except DAMAGE as error:
                damage = describe_damage(f"{run / JOURNAL}, line {number}", error)
                raise InputError(
                    f"{damage} Delete that line and those after it, and `resume` makes them again."
                ) from None
    turns.sort(key=lambda turn: turn.conversation)
    return Journal(turns, digest.hexdigest())


def _turn(line: bytes) -> TurnRecord:
    stored = migrate("turn", parse_line(line.removeprefix(codecs.BOM_UTF8)))
    stored["tokens"] = TokenColumns.from_lists(stored["tokens"])
    return _TURN.validate_python(stored)


def append_turn(run: Path, turn: TurnRecord) -> None:
    line = json.dumps(vars(turn) | {"tokens": turn.tokens.as_lists()}, default=vars)
    append(run / JOURNAL, line.encode() + b"\n")


def drop_torn_line(run: Path) -> None:
    cut_to_whole_lines(run / JOURNAL)


def count_turns(run: Path) -> int:
    return read_stored(run / JOURNAL).count(b"\n")


def journal_sha256(run: Path) -> str:
    return hashlib.sha256(read_stored(run / JOURNAL)).hexdigest()


class JournalWatcher:
    """Counts the turns that other processes add to a folder."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._bytes_read: dict[Path, int] = defaultdict(int)
        self.new_turns()

    def new_turns(self) -> int:
        count = 0
        for journal in runs_folder(self._out).glob(f"*/{JOURNAL}"):
            with journal.open("rb") as file:
                file.seek(self._bytes_read[journal])
                added = file.read()
            self._bytes_read[journal] += added.rfind(b"\n") + 1
            count += added.count(b"\n")
        return count
