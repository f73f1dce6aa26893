"""Leaves the middle of a long history out of rendering, so that a late turn costs no more than an early one."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.templates.template import MARKER, History

# A check takes two renderings, so turns leave several at a time.
_FEWEST_TURNS_TO_CHECK = 4


@dataclass(frozen=True)
class Excerpt:
    """The turns that decide how the text of a history ends: some early ones, and all from `recent_start` on."""

    early: History = ()
    recent_start: int = 0

    def turns(self, history: History) -> History:
        return [*self.early, *history[self.recent_start :]]

    def shortened(self, history: History, render: Callable[[History], str], edge_turns: int) -> "Excerpt":
        """Leaves out the turns before the last `edge_turns`, if those are written the same without them.

        They stay for good where the template numbers its turns, or where one of them sets a mode such as `/no_think`.
        """
        start = max(self.recent_start, edge_turns)
        end = len(history) - edge_turns
        if end - start < _FEWEST_TURNS_TO_CHECK:
            return self
        without_middle = [*self.early, *history[self.recent_start : start]]
        with_middle = [*without_middle, *history[start:end]]
        asked, answer = history[end]
        recent = [(asked, answer + MARKER), *history[end + 1 :]]

        def ending(early: History) -> str:
            return render([*early, *recent]).split(MARKER, 1)[-1]

        middle_matters = ending(with_middle) != ending(without_middle)
        return Excerpt(with_middle if middle_matters else without_middle, end)
