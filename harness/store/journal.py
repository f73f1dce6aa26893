"""A run's journal: a line of JSON for each finished turn. What follows the last newline was cut short by a kill."""

import codecs
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.files.writing import append, cut_to_whole_lines, replacing
from harness.records import TurnKey, TurnRecord
from harness.store.contexts import Contexts
from harness.store.layout import JOURNAL
from harness.store.parsing import DAMAGE, describe_damage, read_stored, reading_file
from harness.store.turn_lines import line_of, turn_of

_ADVICE = "Delete that line and those after it, and `resume` makes them again."


@dataclass(frozen=True)
class Journal:
    turns: list[TurnRecord]  # in the order of their conversations
    sha256: str  # of the bytes that the turns were read from
    doubled: Sequence[TurnKey] = ()  # the turns whose very line stands twice, and which count once


class JournalReader:
    """Reads a journal as it grows."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._contexts = Contexts(run)
        self._line_hashes: dict[TurnKey, int] = {}
        self._lines_read = 0
        self.bytes_read = 0  # in whole lines
        self.digest = hashlib.sha256()
        self.doubled: list[TurnKey] = []

    def new_turns(self) -> Iterator[TurnRecord]:
        """Yields the turns that have been added since the last call, in the order of their lines."""
        with reading_file(self._run / JOURNAL), (self._run / JOURNAL).open("rb") as file:
            file.seek(self.bytes_read)
            for line in file:
                self.digest.update(line)
                if not line.endswith(b"\n"):
                    return  # its writer may yet add the rest, which would look like a line of its own
                self.bytes_read += len(line)
                self._lines_read += 1
                if _holds_turn(line):
                    yield from self._unless_doubled(line)

    def _unless_doubled(self, line: bytes) -> Iterator[TurnRecord]:
        try:
            turn = turn_of(_bare(line), self._contexts)
        except DAMAGE as error:
            raise InputError(f"{describe_damage(self._place, error)} {_ADVICE}") from None
        if turn.key not in self._line_hashes:
            self._line_hashes[turn.key] = hash(_bare(line))
            yield turn
        elif self._line_hashes[turn.key] == hash(_bare(line)):
            self.doubled.append(turn.key)
        else:
            raise InputError(f"{self._place} is damaged: an earlier line has another record of {turn.key}. {_ADVICE}")

    @property
    def _place(self) -> str:
        return f"{self._run / JOURNAL}, line {self._lines_read}"


def read_journal(run: Path) -> Journal:
    reader = JournalReader(run)
    turns = sorted(reader.new_turns(), key=lambda turn: turn.conversation)
    return Journal(turns, reader.digest.hexdigest(), reader.doubled)


def _holds_turn(line: bytes) -> bool:
    return line.endswith(b"\n") and not line.isspace()


def _bare(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def append_turn(run: Path, turn: TurnRecord) -> None:
    append(run / JOURNAL, line_of(turn, Contexts(run)))


def drop_torn_line(run: Path) -> None:
    cut_to_whole_lines(run / JOURNAL)


def count_turns(run: Path) -> int:
    """Counts the turns without parsing them. A doubled line counts once."""
    with reading_file(run / JOURNAL), (run / JOURNAL).open("rb") as file:
        return len({hash(_bare(line)) for line in file if _holds_turn(line)})


def refers_to_contexts(run: Path) -> bool:
    """Parses nothing, and may be wrong about a field of the prompt file that looks like a reference."""
    with reading_file(run / JOURNAL), (run / JOURNAL).open("rb") as file:
        return any(b'"sha256":' in line for line in file)


def keep_only(run: Path, keys: Collection[TurnKey]) -> None:
    """Writes the journal again with one line for each of these turns. Call it under the run's lock."""
    contexts = Contexts(run)
    whole = filter(_holds_turn, read_stored(run / JOURNAL).splitlines(True))
    lines = {turn_of(_bare(line), contexts).key: line for line in whole}
    with replacing(run / JOURNAL) as unfinished:
        unfinished.write_bytes(b"".join(line for key, line in lines.items() if key in keys))


def journal_sha256(run: Path) -> str:
    with reading_file(run / JOURNAL), (run / JOURNAL).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
