"""What every chart is made of, and what they share: the page, labels, panels, legends and fonts."""

import copy
import io
import math
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from harness.analysis.breakdown import Dimension, Group, facets_of, swept_dimensions
from harness.analysis.intervals import Estimate
from harness.analysis.results import Results
from harness.views.charts.fonts import font_families
from harness.views.charts.styles import GREY, RunStyles, Style
from harness.views.display import one_line
from harness.wording import listed

# Of a label, in characters.
_LONGEST = 44
_HEAD = 14
_BEFORE_DIFFERENCE = 8
_KEY_LETTERS = (8, 5, 3)  # tried in turn
MOST_LINES = 16
MOST_ROWS = 36
MOST_PANELS = 24
KL_LABEL = "KL from the baseline, nats"
POSITION_LABEL = "Position in the stream, tokens"
# Inches: the text of a one-column paper, less an inch for the caption.
WIDTH = 6.5
MOST_HEIGHT = 8.0
_HEIGHT = 3.4
_ROW_HEIGHT = 1.75
_MOST_IN_ONE_PANEL = 6  # runs, where a swept key can share them out
_MOST_RUN_PANELS = 12
_MOST_BESIDE = (12, 22)  # entries of a legend at the side, and their characters
# The ids of the marks that the legend names: lines of data, upright lines, and shading.
NAMED = "named"
LIMIT = "limit"
SHADING = "shading"

_STYLE: dict[str, Any] = {
    "font.size": 8.5,
    "text.parse_math": False,  # labels hold users' text
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 200,
    "svg.hashsalt": "harness",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ebebeb",
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.title_fontsize": 7.5,
    "lines.markersize": 4.5,
}
_MISSING_GLYPH = re.compile(r"Glyph (\d+) .* missing from")

# The style of each run's line by its run_id, for each panel by its title.
RunPanels = dict[str, dict[str, Style]]


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str
    caption: str
    data: pd.DataFrame
    draw: Callable[[Figure], None]
    height: float = _HEIGHT  # without a legend below
    width: float = WIDTH


class ChartFigure(Figure):
    """A figure that keeps the project's style whenever it is saved, and shows itself in a notebook."""

    def __init__(self, chart: Chart) -> None:
        self._missing: set[str] = set()
        with self._styled():
            super().__init__((chart.width, min(chart.height, MOST_HEIGHT)), layout="constrained")
            chart.draw(self)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with self._styled():
            super().savefig(*arguments, **options)

    def settle_layout(self) -> None:
        """A figure that has a layout engine, even "none", is drawn twice whenever it is saved."""
        engine = self.get_layout_engine()
        if engine is not None and self.axes:
            with self._styled():
                self.set_dpi(_STYLE["savefig.dpi"])
                engine.execute(self)
                self.set_layout_engine(None)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=120)
        return image.getvalue()

    @property
    def font_warning(self) -> str | None:
        """Says which letters came out as boxes when it was saved."""
        if not self._missing:
            return None
        letters = "".join(sorted(self._missing)[:8])
        return (
            f"No font that matplotlib knows has some letters of the labels, such as {letters}, so they show as boxes. "
            "For Chinese, Japanese and Korean, install Noto Sans CJK and delete matplotlib's cache folder."
        )

    @contextmanager
    def _styled(self) -> Iterator[None]:
        fonts = {"font.family": font_families()}
        with matplotlib.style.context(["default", _STYLE | fonts]), warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            yield
        for warning in raised:
            glyph = _MISSING_GLYPH.match(str(warning.message))
            if glyph:
                self._missing.add(chr(int(glyph[1])))
            else:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def short_labels(labels: Iterable[object]) -> list[str]:
    """Cuts long labels in the middle, or around the place where they differ, so that no two read the same."""
    texts = [one_line(str(label)) for label in labels]
    shown = {text: _cut(text) for text in texts}
    for alike in _lookalikes(shown):
        columns = enumerate(zip(*alike, strict=False))
        difference = next((at for at, letters in columns if len(set(letters)) > 1), min(map(len, alike)))
        start = max(_HEAD, difference - _BEFORE_DIFFERENCE)
        shown |= {text: f"{text[:_HEAD]}…{text[start : start + _LONGEST - _HEAD - 2]}…" for text in alike}
    for alike in _lookalikes(shown):
        shown |= {text: f"{shown[text]} ({number})" for number, text in enumerate(alike, start=1)}
    return [shown[text] for text in texts]


def some_runs(results: Results, data: pd.DataFrame, most: int) -> tuple[list[str], str]:
    """Picks as many of the data's runs as can be read, with a sentence about the rest.

    Those that the headline names come first, and then the others evenly from each cache.
    """
    run_ids = _runs_in(results, data)
    if len(run_ids) <= most:
        return run_ids, ""
    caches = pd.Series({run.run_id: run.manifest.method for run in results.runs})[run_ids]
    evenly = caches.groupby(caches).cumcount().sort_values(kind="stable").index
    named = [run_id for run_id in _named_runs(results) if run_id in run_ids]
    chosen = list(dict.fromkeys([*named, *evenly]))[:most]
    rest = f"{most} of {len(run_ids)} runs are drawn, the best among them; the data file has them all."
    return [run_id for run_id in run_ids if run_id in chosen], rest


def overflow_note(count: int, most: int) -> str:
    return f"The first {most} of {count} are drawn; the data file has them all." if count > most else ""


def facets_note(facets: Sequence[Dimension]) -> str:
    return f"The panels differ in {listed([one.name for one in facets])}." if facets else ""


def competing_by_kl(results: Results) -> pd.DataFrame:
    """The comparison's rows of the runs that compete for the lowest KL."""
    standings = results.standings
    run_ids = [run_id for contender in standings.contenders("kl") for run_id in contender.run_ids]
    return standings.comparison[standings.comparison["run_id"].isin(run_ids)]


def labelled(results: Results, data: pd.DataFrame) -> pd.DataFrame:
    data = data.reset_index(drop=True)
    data.insert(1, "run", data["run_id"].map(results.labels))
    return data


def add_legend(figure: Figure, title: str | None = None) -> None:
    """Names the marks of all panels once: beside a wide panel if they are few, and else below."""
    # Given by hand, since matplotlib would leave out a label that begins with an underscore.
    marks = defaultdict(list)
    for kind in (NAMED, LIMIT, SHADING):
        for axes in figure.axes:
            for mark in (*axes.lines, *axes.patches):
                if mark.get_gid() == kind and mark.get_label():
                    marks[str(mark.get_label())].append(mark)
    if not marks:
        return
    entries = ([_legend_mark(alike) for alike in marks.values()], list(marks))
    options: Style = {"title": title, "handlelength": 3, "columnspacing": 1.2}
    most_entries, most_characters = _MOST_BESIDE
    is_short = len(marks) <= most_entries and max(map(len, [*marks, title or ""])) <= most_characters
    if is_short and len(figure.axes) == 1 and figure.get_figwidth() == WIDTH:
        figure.legend(*entries, loc="outside right center", **options)
        return
    for columns in range(min(len(marks), 7), 0, -1):
        legend = figure.legend(*entries, loc="outside lower center", ncols=columns, **options)
        size = legend.get_window_extent()
        if size.width < 0.98 * figure.bbox.width or columns == 1:
            break
        legend.remove()
    figure.set_figheight(min(figure.get_figheight() + size.height / figure.dpi, MOST_HEIGHT))


def _legend_mark(alike: Sequence[Artist]) -> Artist:
    """Shows what the marks of one name have in common."""
    lines = [mark for mark in alike if isinstance(mark, Line2D)]
    if not lines:
        return alike[0]
    if lines[0].get_gid() == LIMIT:
        # matplotlib draws a legend's lines level, so this one is a marker.
        ends = np.linspace(-1, 1, 10 if lines[0].get_linestyle() == ":" else 4)
        dashes = Path([(0, end) for end in ends], [Path.MOVETO, Path.LINETO] * (len(ends) // 2))
        return Line2D([], [], color=GREY, linestyle="none", marker=MarkerStyle(dashes), markersize=10)
    # A level line has no marker, though its run has one in other panels.
    lines = [line for line in lines if line.get_marker()] or lines
    mark = copy.copy(lines[0])
    mark.set_markersize(max(mark.get_markersize(), _STYLE["lines.markersize"]))
    if len({line.get_linestyle() for line in lines}) > 1:
        mark.set_linestyle("-")
    return mark


def panels_height(count: int) -> float:
    return _HEIGHT if count == 1 else 0.8 + _ROW_HEIGHT * _shape(count)[0]


def axes_grid(figure: Figure, count: int, columns: int, shared: bool = False) -> list[Axes]:
    grid = list(figure.subplots(math.ceil(count / columns), columns, sharex=shared, sharey=shared, squeeze=False).flat)
    for spare in grid[count:]:
        spare.remove()
    for axes in grid[:count]:
        # Ticks that went by the panel's size could change, and grow wider, once the layout is settled.
        axes.locator_params(axis="y", nbins=6 if count <= 12 else 4)
    return grid[:count]


def panel_axes(figure: Figure, titles: Sequence[str], x_label: str, y_label: str) -> list[Axes]:
    rows, columns = _shape(len(titles))
    grid = axes_grid(figure, len(titles), columns, shared=True)
    # The vertical axis takes some of the width, and so may a legend beside a single panel.
    panel_width = (figure.get_figwidth() - 0.7) / columns if columns > 1 else 0.6 * figure.get_figwidth()
    x_label = wrapped(x_label, panel_width)
    for number, (axes, title) in enumerate(zip(grid, short_labels(titles), strict=True)):
        axes.set_title(wrapped(title, panel_width, 8), loc="left", fontsize=8)
        if number + columns >= len(titles):
            axes.tick_params(labelbottom=True)
        if number // columns == rows - 1:
            axes.set_xlabel(x_label)
    y_label = wrapped(y_label, figure.get_figheight() - (0.8 if rows == 1 else 2))
    if rows == 1:
        grid[0].set_ylabel(y_label)
    else:
        figure.supylabel(y_label, fontsize="medium")
    return grid


def wrapped(text: str, inches: float, size: float = _STYLE["font.size"]) -> str:
    """Breaks a text into lines that are no wider than this."""
    font = FontProperties(size=size)

    def fits(line: str) -> bool:
        points, _, _ = text_to_path.get_text_width_height_descent(line, font, ismath=False)
        return points <= 72 * inches

    lines = []
    for part in text.split("\n"):
        ways = (textwrap.wrap(part, characters) for characters in range(len(part), 0, -1))
        lines += next((way for way in ways if all(map(fits, way))), [part])
    return "\n".join(lines)


def run_panels(results: Results, data: pd.DataFrame, has_gaps: bool = False) -> tuple[RunPanels, str]:
    """Shares the data's runs out among panels where one would be crowded, with a sentence for the caption.

    Lines with gaps may be mere points, which show no dashes. Runs that differ only in those then get panels too.
    """
    styles = RunStyles(results)
    run_ids = _runs_in(results, data)
    marks = {(style["color"], style["marker"]) for style in map(styles.of_run, run_ids)}
    is_crowded = len(run_ids) > _MOST_IN_ONE_PANEL or (has_gaps and len(marks) < len(run_ids))
    panels = _panels_by_key(results, styles, run_ids) if is_crowded else None
    if panels:
        return panels, "Dashes and markers that change with the panel say no more than its title." if len(
            panels
        ) > 1 else ""
    shown, rest = some_runs(results, data, MOST_LINES)
    labels = short_labels(results.labels[run_id] for run_id in shown)
    return {"": {one: styles.of_run(one) | {"label": label} for one, label in zip(shown, labels, strict=True)}}, rest


def _cut(text: str) -> str:
    """Shortens the keys of any `key=value` first, since a value that is cut would read as another."""
    for letters in _KEY_LETTERS:
        if len(text) > _LONGEST:
            text = re.sub(rf"\b(\w{{{letters}}})[\w…]{{2,}}=", r"\1…=", text)
    return text if len(text) <= _LONGEST else f"{text[:20]}…{text[21 - _LONGEST :]}"


def _lookalikes(shown: dict[str, str]) -> list[list[str]]:
    by_label = defaultdict(list)
    for text, label in shown.items():
        by_label[label].append(text)
    return [texts for texts in by_label.values() if len(texts) > 1]


def _runs_in(results: Results, data: pd.DataFrame) -> list[str]:
    present = set(data["run_id"])
    return [run_id for run_id in results.labels if run_id in present]


def _named_runs(results: Results) -> list[str]:
    chosen = results.decision.loc[results.decision["is_chosen"].astype(bool), "run_ids"]
    named = [run_ids.split()[0] for run_ids in (*chosen, *results.ranking["run_ids"][:1])]
    for _, rows in competing_by_kl(results).sort_values("kl").groupby("baseline_run_id", sort=False):
        named += [rows["run_id"].iloc[0], rows["baseline_run_id"].iloc[0], rows["run_id"].iloc[-1]]
    return named


def _shape(count: int) -> tuple[int, int]:
    columns = 4 if count > 12 else min(count, 2 if count == 4 else 3)
    return math.ceil(count / columns), columns


def _panels_by_key(results: Results, styles: RunStyles, run_ids: Sequence[str]) -> RunPanels | None:
    """Each panel has one line of each colour. A run to which its keys do not apply, such as `full`, is in all."""
    colour_key = styles.colour_key
    if colour_key is None:
        return None
    swept = swept_dimensions(results.only(lambda run: run.run_id in run_ids), with_seeds=True)
    keys = [one for one in swept if one.name != colour_key.name]
    groups = [Group({one.name: one.set_in(run_id) for one in keys}, Estimate(0), (run_id,), 1) for run_id in run_ids]
    members = {title: [group.run_ids[0] for group in panel] for title, panel in facets_of(groups, keys).items()}
    values = {run_id: colour_key.set_in(run_id) for run_id in run_ids}
    are_told_apart = all(len(set(map(values.get, panel))) == len(panel) <= MOST_LINES for panel in members.values())
    if len(members) > _MOST_RUN_PANELS or not are_told_apart:
        return None
    names = [results.labels[one] if value is None else colour_key.words(value) for one, value in values.items()]
    labels = dict(zip(run_ids, short_labels(names), strict=True))
    return {
        title: {one: styles.of_run(one) | {"label": labels[one]} for one in panel} for title, panel in members.items()
    }
