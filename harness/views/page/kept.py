"""What the page shows of each cache in a featured turn: a bar over the whole context, and its shaded text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.records import TurnKey, TurnRecord
from harness.store.kept import read_kept
from harness.store.saved_run import SavedRun
from harness.views.kept import SHADES, Passage, ShadedContext, spelled_out, stretches
from harness.views.page.featured import FeaturedTurn

_MOST_BARS = 200


class Span(NamedTuple):
    text: str
    classes: str


@dataclass(frozen=True)
class KeptView:
    """It holds little, since a page may have dozens of long contexts."""

    summary: str
    reference_summary: str
    doubt: str
    notes: Sequence[str]
    tokens: int
    bars: str  # an SVG path, in tokens across and in percent down
    reference_percents: Sequence[str]
    spans: Sequence[Span]

    @classmethod
    def of(cls, context: ShadedContext) -> "KeptView":
        parts = stretches(context.shares)
        bars = [
            f"M{part.start} 100v-{100 * context.mean_share(part):.0f}h{len(part)}V100z"
            for part in (parts if len(parts) <= _MOST_BARS else context.overview(_MOST_BARS))
            if context.mean_share(part)
        ]
        return cls(
            summary=context.summary,
            reference_summary=context.reference_summary,
            doubt=context.doubt,
            notes=context.notes,
            tokens=len(context),
            bars="".join(bars),
            reference_percents=[f"{100 * place.start / len(context):.2f}" for place in context.reference_places],
            spans=[span for passage in context.passages() for span in _spans(context, passage)],
        )


class PageKept:
    shades = SHADES

    def __init__(self, featured: Sequence[FeaturedTurn]) -> None:
        self.views: dict[tuple[TurnKey, SavedRun], KeptView] = {}
        self.lacking: set[TurnKey] = set()
        for run, turn in evicting_turns(featured):
            kept = read_kept(run, turn)
            if kept is None:
                self.lacking.add(turn.key)
            else:
                self.views[turn.key, run] = KeptView.of(ShadedContext(run, turn, kept))

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for view in self.views.values() for note in view.notes))

    @property
    def has_references(self) -> bool:
        return any(view.reference_percents for view in self.views.values())


def evicting_turns(featured: Sequence[FeaturedTurn]) -> Iterator[tuple[SavedRun, TurnRecord]]:
    """The page's featured answers by whose end a cache had evicted tokens. Those in view come first."""
    for one in itertools.chain(*(turn.in_view for turn in featured), *(turn.folded for turn in featured)):
        if one.answer.turn.measures.evicted_tokens and one.answer.turn.has_output:
            yield one.run.run, one.answer.turn


def _spans(context: ShadedContext, passage: Passage) -> Iterator[Span]:
    if passage.is_folded:
        yield Span(f"… {context.describe_fold(passage.positions)} …", "kept-fold")
        return
    alike = itertools.groupby(passage.positions, key=lambda at: (context.shades[at], context.is_reference[at]))
    for (shade, is_reference), positions in alike:
        text = spelled_out("".join(context.kept.texts[position] for position in positions))
        yield Span(text, f"held{shade} stated" if is_reference else f"held{shade}")
