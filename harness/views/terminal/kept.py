"""Prints a turn's context with each token shaded by the heads that held it. Without colour, bars show the shade."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from harness.analysis.labels import turn_names
from harness.analysis.results import Results
from harness.records import TurnKey, TurnRecord
from harness.store.kept import Kept
from harness.store.saved_run import SavedRun
from harness.views.kept import SHADES, Passage, ShadedContext, shades_of, spelled_out
from harness.views.terminal.progress import printable
from harness.views.terminal.tables import say

_BARS = "·▁▃▆█"
_ASCII_BARS = ".-=*#"
_STYLES = (
    "dim",
    "black on color(195)",
    "black on color(117)",
    "bright_white on color(32)",
    "bright_white on color(19)",
)
_REFERENCE_STYLE = "not dim bold underline"
_REFERENCE_MARK = "^"
_MARGIN = 10  # cells, for a line's first position


class _Piece(NamedTuple):
    position: int
    text: str


def print_kept(
    results: Results, key: TurnKey, by_run: Mapping[SavedRun, tuple[TurnRecord, Kept] | None], is_whole: bool
) -> None:
    """None stands for a run that has no answer in this turn."""
    printer = _Printer()
    contexts = {run: ShadedContext(run, *found) for run, found in by_run.items() if found is not None}
    say(f"What each cache held as the answer began: {turn_names(results.runs)[key]}", "bold")
    printer.print_key(has_reference=any(context.reference_places for context in contexts.values()))
    has_folds = False
    for run in by_run:
        label = Text(f"\n{printable(results.labels[run.run_id])}: ", "bold")
        if run not in contexts:
            printer.console.print(label, "It has no answer in this turn.", sep="")
            continue
        context = contexts[run]
        printer.console.print(label, Text(f"{context.summary} {context.reference_summary}".strip()), sep="")
        if context.doubt:
            say(context.doubt, "yellow")
        if context.shares.min() == 1 and len(contexts) > 1 and not is_whole:
            continue  # its summary says it all
        passages = [Passage(range(len(context)), is_folded=False)] if is_whole else context.passages()
        if len(passages) > 1:
            has_folds = True
            printer.print_overview(context)
        for passage in passages:
            printer.print_passage(context, passage)
    notes = [*dict.fromkeys(note for context in contexts.values() for note in context.notes)]
    notes += ["--all prints the folded tokens too."] if has_folds else []
    if notes:
        say(f"\n{' '.join(notes)}", "dim")


class _Printer:
    def __init__(self) -> None:
        self.console = Console(highlight=False)
        self._has_colour = self.console.color_system in ("256", "truecolor") and not self.console.no_color
        self._bars = _ASCII_BARS if self.console.options.ascii_only else _BARS
        self._width = max(2, self.console.width - _MARGIN)

    def print_key(self, has_reference: bool) -> None:
        entries = [
            Text(f"{bar} {name}", style if self._has_colour else "")
            for bar, name, style in zip(self._bars, SHADES, _STYLES, strict=True)
        ]
        self.console.print(Text("Share of heads: ") + Text("  ").join(entries))
        if has_reference:
            say(f"{_REFERENCE_MARK} marks the reference answer.")

    def print_overview(self, context: ShadedContext) -> None:
        parts = context.overview(self._width)
        shades = shades_of(np.array(list(map(context.mean_share, parts))))
        self._print_line("in all", Text("".join(self._bars[shade] for shade in shades)))
        self._print_marks([(1, context.is_reference[part.start : part.stop].any()) for part in parts])

    def print_passage(self, context: ShadedContext, passage: Passage) -> None:
        if passage.is_folded:
            self._print_line("", Text(f"[... {context.describe_fold(passage.positions)} ...]", "italic"))
            return
        for pieces in self._lines(context, passage.positions):
            text = Text()
            for position, piece in pieces:
                style = f"{_STYLES[context.shades[position]]} {_REFERENCE_STYLE * int(context.is_reference[position])}"
                text.append(piece, style if self._has_colour else None)
            self._print_line(f"{pieces[0].position:,}", text)
            if not self._has_colour:
                bars = (self._bars[context.shades[position]] * cell_len(piece) for position, piece in pieces)
                self._print_line("", Text("".join(bars)))
            self._print_marks([(cell_len(piece), context.is_reference[position]) for position, piece in pieces])

    def _lines(self, context: ShadedContext, positions: range) -> Iterator[list[_Piece]]:
        """A line ends between two tokens, unless one is longer than a line."""
        line: list[_Piece] = []
        cells = 0
        for position in positions:
            text = spelled_out(context.kept.texts[position])
            if self.console.options.ascii_only:  # now, or the bars would not stand below their tokens
                text = text.encode("ascii", "backslashreplace").decode()
            for piece in chop_cells(text, self._width):
                if cells + cell_len(piece) > self._width:
                    yield line
                    line, cells = [], 0
                line.append(_Piece(position, piece))
                cells += cell_len(piece)
        if line:
            yield line

    def _print_marks(self, places: list[tuple[int, np.bool_]]) -> None:
        """Each place is so many cells, which are marked or not."""
        marks = "".join((_REFERENCE_MARK if is_marked else " ") * cells for cells, is_marked in places).rstrip()
        if marks:
            self._print_line("", Text(marks, "bold"))

    def _print_line(self, label: str, text: Text) -> None:
        self.console.print(Text.assemble((f"{label:>{_MARGIN - 1}} ", "dim"), text), soft_wrap=True)
