"""Counts the turns that other processes answer and compare in a folder."""

from collections import defaultdict
from pathlib import Path

from harness.store.comparisons import PREDICTED_TURN
from harness.store.layout import JOURNAL, TEACHER_FORCED, runs_folder


class FolderWatcher:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._bytes_read: dict[Path, int] = defaultdict(int)
        self.new_turns()
        self.new_compared_turns()

    def new_turns(self) -> int:
        return self._count_new(JOURNAL, b"\n")

    def new_compared_turns(self) -> int:
        return self._count_new(TEACHER_FORCED, PREDICTED_TURN)

    def _count_new(self, name: str, mark: bytes) -> int:
        count = 0
        for path in runs_folder(self._out).glob(f"*/{name}"):
            with path.open("rb") as file:
                file.seek(self._bytes_read[path])
                before, last_mark, _ = file.read().rpartition(mark)
            self._bytes_read[path] += len(before) + len(last_mark)
            count += before.count(mark) + bool(last_mark)
        return count
