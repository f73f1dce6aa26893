"""What the terminal and the page both say of a turn's context: its shades, its folds and a summary."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from harness.analysis.run_state import schedule_of
from harness.records import TurnRecord
from harness.store.kept import Kept
from harness.store.saved_run import SavedRun
from harness.wording import counted

SHADES = ("none", "under 1/3", "1/3 to 2/3", "over 2/3", "all")
DOUBT = (
    "The replay gave other losses than the run, so it may hold other tokens. Rounding can swap tokens that score "
    "alike, and a strategy may be random or have changed."
)
_MARGIN = 24  # tokens that stay on each side of an edge
_WIDE_MARGIN = 80  # the same, where shades change too often to mark any edge
_MOST_SHOWN = 400  # tokens, of a folded context
_MOST_STRETCHES = 4
# A reference that is shorter than this, or stands in more places, is a choice's letter or a common word.
_SHORTEST_REFERENCE = 2
_MOST_PLACES = 5


@dataclass(frozen=True)
class Passage:
    positions: range
    is_folded: bool


class ShadedContext:
    def __init__(self, run: SavedRun, turn: TurnRecord, kept: Kept) -> None:
        self._run = run
        self._turn = turn
        self.kept = kept
        self.shares = kept.shares
        self.shades = shades_of(self.shares)

    def __len__(self) -> int:
        return len(self.shares)

    @cached_property
    def reference_places(self) -> list[range]:
        """The tokens at which the context states the answer that counts as right."""
        task = self._run.task
        references = [task.right_answer(self._turn)] if task.marks_answers else self._turn.references
        words = [re.escape(text.strip()) for text in references if len(text.strip()) >= _SHORTEST_REFERENCE]
        if not words:
            return []
        ends = np.cumsum(list(map(len, self.kept.texts)))
        pattern = rf"(?<![0-9a-z])(?:{'|'.join(sorted(words, key=len, reverse=True))})(?![0-9a-z])"
        matches = list(re.finditer(pattern, "".join(self.kept.texts), re.IGNORECASE))
        edges = [np.searchsorted(ends, [match.start(), match.end() - 1], side="right").tolist() for match in matches]
        return [range(first, last + 1) for first, last in edges] if len(edges) <= _MOST_PLACES else []

    @cached_property
    def is_reference(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self)), list(itertools.chain(*self.reference_places)))

    @property
    def summary(self) -> str:
        total = counted(len(self), "token")
        whole = int((self.shares == 1).sum())
        lost = int((self.shares == 0).sum())
        if whole == len(self):
            return f"It held all {total}."
        if whole + lost == len(self):
            return f"It held {whole:,} of {total} ({_percent(whole / len(self))})."
        mean = self.shares.mean()
        lost_by_all = f", and {lost:,} were in no head" if lost > 1 else ""
        return f"A head held {mean * len(self):,.0f} of {total} on average ({_percent(mean)}){lost_by_all}."

    @property
    def reference_summary(self) -> str:
        """It tells of the place that was held best."""
        if not self.reference_places:
            return ""
        place = max(reversed(self.reference_places), key=self.mean_share)
        text = spelled_out("".join(self.kept.texts[place.start : place.stop]).strip()[:60])
        others = f", the best of its {len(self.reference_places)} places" if self.reference_places[1:] else ""
        return f'The reference "{text}" at position {place.start:,} was {self.held_by(place)}{others}.'

    @property
    def doubt(self) -> str:
        return DOUBT if self.kept.is_doubtful else ""

    @property
    def notes(self) -> list[str]:
        """These are said once for all runs."""
        notes = []
        span = self._turn.span
        schedule = schedule_of(self._run) or "after_prompt"
        if (
            schedule != "every_token"
            and self.shares.min() < 1
            and (not span or span.compressed_at(schedule) == span.stop)
        ):
            notes.append("Where a whole prompt is compressed, the answer's first token was chosen just before that.")
        if self.kept.has_windows:
            notes.append("Layers with a window of their own count too, and hold no more than that under any cache.")
        if self._run.task.scores_text:
            notes.append("The last token of a scored text stands for the answer.")
        return notes

    def mean_share(self, positions: range) -> float:
        return float(self.shares[positions.start : positions.stop].mean())

    def held_by(self, positions: range) -> str:
        share = self.mean_share(positions)
        if share in (0, 1):
            return "held by all heads" if share else "held by no head"
        is_even = np.ptp(self.shares[positions.start : positions.stop]) == 0
        return f"held by {_percent(share)} of heads{'' if is_even else ' on average'}"

    def describe_fold(self, positions: range) -> str:
        return f"{counted(len(positions), 'token')}, {self.held_by(positions)}"

    def overview(self, parts: int) -> list[range]:
        """Cuts the context into at most so many parts of about equal length."""
        edges = sorted({len(self) * part // parts for part in range(parts + 1)})
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def passages(self) -> list[Passage]:
        """Folds all but the two ends, the reference and the places where the shade changes."""
        of_one_shade = stretches(self.shades)
        is_shown = self._around([stretch.start for stretch in of_one_shade], _MARGIN)
        if is_shown.sum() > _MOST_SHOWN:
            longest = [stretch for stretch in of_one_shade if len(stretch) > _WIDE_MARGIN]
            longest = sorted(longest, key=len)[-_MOST_STRETCHES:]
            is_shown = self._around([edge for stretch in longest for edge in (stretch.start, stretch.stop)], _MARGIN)
            is_shown |= self._around([], _WIDE_MARGIN)
        for stretch in stretches(is_shown):
            is_shown[stretch.start : stretch.stop] |= len(stretch) <= _MARGIN  # its note would be no shorter
        return [Passage(stretch, not is_shown[stretch.start]) for stretch in stretches(is_shown)]

    def _around(self, edges: list[int], margin: int) -> NDArray[np.bool_]:
        """Marks the tokens near these edges and the context's ends, and those near the reference."""
        is_near = np.zeros(len(self), bool)
        for edge in (0, len(self), *edges):
            is_near[max(0, edge - margin) : edge + margin] = True
        for place in self.reference_places:
            is_near[max(0, place.start - _MARGIN) : place.start + _MARGIN] = True
        return is_near


def shades_of(shares: NDArray[np.float64]) -> NDArray[np.int64]:
    """The number of each share's entry in SHADES."""
    return np.select([shares == 0, shares < 1 / 3, shares <= 2 / 3, shares < 1], range(4), default=4)


def spelled_out(text: str) -> str:
    """Escapes line ends and whatever else has no shape, since a shade needs one and some could drive a terminal."""
    return text if text.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def stretches(values: NDArray[np.generic]) -> list[range]:
    """The ranges of equal neighbours."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _percent(share: float) -> str:
    """Only none and all are shown as 0% and 100%."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"
