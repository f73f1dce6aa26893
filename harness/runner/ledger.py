"""What is done of a run and who is doing the rest, as one of several processes sees it. Use it under the run's lock."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness.errors import InputError
from harness.records import TurnRecord
from harness.runner.driver import Driver
from harness.store.claims import Claim
from harness.store.journal import JournalReader, drop_torn_line, keep_only
from harness.store.layout import JOURNAL


class Ledger:
    def __init__(self, path: Path, driver: Driver) -> None:
        self._path = path
        self._driver = driver
        self._claim = Claim(path)
        self._reader = JournalReader(path)
        self._turn_counts = Counter[int]()
        self.turn_count = 0
        self.claimed: set[int] = set()  # by this process, and unfinished
        self.taken: set[int] = set()  # by others, when this process last looked
        self._read_ahead: tuple[int, list[TurnRecord]] | None = None  # with the inode of the file that had them
        # By conversation, the turns from before this process claimed it.
        self.journalled: dict[int, list[TurnRecord]] = defaultdict(list)

    @property
    def has_company(self) -> bool:
        return bool(self._claim.of_others())

    def is_finished(self, conversation: int) -> bool:
        return self._turn_counts[conversation] >= self._driver.turns_in(conversation)

    def read_ahead(self) -> None:
        """Parses a long journal without the lock, so that `read_anew` does not hold the other workers up."""
        with suppress(InputError, OSError):  # it may have met a line that was being mended
            self._read_ahead = (self._inode(), list(self._reader.new_turns()))

    def _inode(self) -> int:
        return (self._path / JOURNAL).stat().st_ino

    def read_anew(self) -> list[TurnRecord]:
        """Reads the whole journal, and drops from it what the run cannot go on from, unless others are writing it."""
        drop_torn_line(self._path)
        inode, ahead = self._read_ahead or (None, [])
        self._read_ahead = None
        if inode != self._inode():
            self._reader, ahead = JournalReader(self._path), []
        turns = sorted([*ahead, *self._reader.new_turns()], key=lambda turn: turn.conversation)
        resumable = self._driver.resumable(turns)
        if (self._reader.doubled or len(resumable) < len(turns)) and not self.has_company:
            keep_only(self._path, {turn.key for turn in resumable})
            return self.read_anew()
        self._turn_counts = Counter(turn.conversation for turn in turns)
        self.turn_count = len(turns)
        self.journalled = defaultdict(list)
        for turn in turns:
            self.journalled[turn.conversation].append(turn)
        return turns

    def read_on(self) -> Iterator[TurnRecord]:
        """Yields the turns that any process has added since. A killed one may have left half a line."""
        drop_torn_line(self._path)
        for turn in self._reader.new_turns():
            self._turn_counts[turn.conversation] += 1
            self.turn_count += 1
            if turn.conversation not in self.claimed:
                self.journalled[turn.conversation].append(turn)
            yield turn

    def claim(self, conversations: Iterable[int]) -> None:
        """Claims those of these conversations that are unfinished, and that no other process has."""
        self.taken = set[int]().union(*self._claim.of_others())
        free = {number for number in conversations if number not in self.taken and not self.is_finished(number)}
        if free:
            self.claimed = free | {number for number in self.claimed if not self.is_finished(number)}
            self._claim.hold(self.claimed)

    def release(self) -> None:
        self._claim.release()
