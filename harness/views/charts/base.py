"""What every chart is made of, and the look that they share: colours, labels, panels, legends and fonts."""

import io
import itertools
import math
import re
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from harness.analysis.breakdown import Dimension, swept_dimensions
from harness.analysis.results import Results
from harness.views.charts.fonts import font_families
from harness.views.display import one_line
from harness.wording import listed

# Of a label, in characters.
_LONGEST = 44
_HEAD = 14
_BEFORE_DIFFERENCE = 8
_KEY_LETTERS = (8, 5, 3)  # tried in turn
MOST_LINES = 12
MOST_ROWS = 36
MOST_PANELS = 24
KL_LABEL = "KL from the baseline, nats"
POSITION_LABEL = "Position in the stream, tokens"
GREY = "#666666"
BLACK = "#222222"
_WIDTH = 6.5  # inches: the text of a one-column paper
_HEIGHT = 3.4
_ROW_HEIGHT = 1.75
_TITLE_CHARACTERS = 84  # across the whole figure
_MARKERS = "osD^vP<>"
# Okabe and Ito's, which readers with any colour vision can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31", "#7B3294")
_CACHE_COLOURS = {
    **dict(zip(("sink", "window", "h2o", "tova", "snapkv", "recompute", "random", "keydiff"), PALETTE, strict=True)),
    "knorm": "#999933",
    "expected_attention": "#44AA99",
    "pyramidkv": "#882255",
    "kvzip": "#EE3377",
    "rkv": "#117733",
    "full": BLACK,
}
_CACHE_MARKERS = dict(zip(_CACHE_COLOURS, f"{_MARKERS}Xhpd*8", strict=True))
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))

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

# Keyword arguments for matplotlib.
Style = dict[str, Any]
# The style of each run's line by its run_id, for each panel by its title.
RunPanels = dict[str, dict[str, Style]]


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str
    caption: str
    data: pd.DataFrame
    draw: Callable[[Figure], None]
    height: float = _HEIGHT


class ChartFigure(Figure):
    """A figure that keeps the project's style whenever it is saved, and shows itself in a notebook."""

    def __init__(self, chart: Chart) -> None:
        self._missing: set[str] = set()
        with self._styled():
            super().__init__((_WIDTH, chart.height), layout="constrained")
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


def _methods(results: Results) -> "pd.Series[str]":
    return pd.Series({run.run_id: run.manifest.method for run in results.runs}, dtype="str")


def cache_colours(results: Results) -> dict[str, str]:
    """A built-in cache has the same colour in every report."""
    caches = _methods(results).unique()
    taken = set(map(_CACHE_COLOURS.get, caches))
    spare = itertools.cycle([colour for colour in reversed(PALETTE) if colour not in taken] or PALETTE)
    return {cache: _CACHE_COLOURS.get(cache) or next(spare) for cache in caches}


def nth_style(number: int, label: str) -> Style:
    dashes = _DASHES[number // len(PALETTE) % len(_DASHES)]
    return {"color": PALETTE[number % len(PALETTE)], "linestyle": dashes, "label": label}


def nth_marker(number: int) -> str:
    return _MARKERS[number % len(_MARKERS)]


def marker_of(line: object, number: int) -> str:
    """A built-in cache has the same marker in every chart. Any other line goes by its number."""
    return _CACHE_MARKERS.get(str(line)) or nth_marker(number)


def clip_bars(axes: Axes, values: "pd.Series[float]") -> None:
    """Lets the values set the vertical axis. The interval of two repeats can be forty times as tall."""
    bottom, top = axes.get_ylim()
    if values.max() > 0:
        axes.set_ylim(max(bottom, values.min() / 2) if axes.get_yscale() == "log" else 0, min(top, 1.5 * values.max()))


def line_styles(results: Results, shown: Sequence[str]) -> dict[str, Style]:
    """Where all runs could be drawn, each looks the same in every chart."""
    run_ids = list(results.labels) if len(results.labels) <= MOST_LINES else shown
    caches = _methods(results)[list(run_ids)]
    colours = cache_colours(results)
    seen = Counter[str]()
    styles = {}
    labels = short_labels(results.labels[run_id] for run_id in run_ids)
    for number, (run_id, cache, label) in enumerate(zip(run_ids, caches, labels, strict=True)):
        styles[run_id] = nth_style(number, label)
        if caches.nunique() > 1 or len(run_ids) == 1:
            styles[run_id] |= {"color": colours[cache], "linestyle": _DASHES[seen[cache] % len(_DASHES)]}
        seen[cache] += 1
    return {run_id: styles[run_id] for run_id in shown}


def some_runs(results: Results, data: pd.DataFrame, most: int) -> tuple[list[str], str]:
    """Picks as many of the data's runs as can be read, with a sentence about the rest.

    Those that the headline names come first, and then the others evenly from each cache.
    """
    run_ids = _runs_in(results, data)
    if len(run_ids) <= most:
        return run_ids, ""
    caches = _methods(results)[run_ids]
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
    """Names the lines of all panels once. Beside several panels there is no room, so there it goes above them."""
    # Given by hand, since matplotlib would leave out a label that begins with an underscore.
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines if line.get_gid() == "named"}
    lines.pop("", None)
    if len(figure.axes) == 1 and lines:
        figure.legend(lines.values(), list(lines), title=title, loc="outside right center")
    elif lines:
        columns = max(1, 100 // (max(map(len, lines)) + 8))
        figure.legend(lines.values(), list(lines), title=title, loc="outside upper center", ncols=columns)


def log_scale(axes: Axes, which: str, values: "pd.Series[float]") -> None:
    """Makes an axis logarithmic, with plain numbers at its ticks."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    wide = values.max() > 300 * values.min()
    axis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_formatter(NullFormatter())


def mark_limits(results: Results, axes: Axes, run_ids: Collection[str]) -> None:
    """Marks the budgets and the trained context, on an axis of tokens. One that lies beyond it is named at its edge."""
    runs = [run for run in results.runs if run.run_id in run_ids]
    budgets = sorted(set(filter(None, (run.spec.budget for run in runs))))
    contexts = sorted(set(filter(None, (run.manifest.trained_context for run in runs))))
    limits = [("budget", size) for size in budgets] + [("trained context", size) for size in contexts]
    left, right = axes.get_xlim()
    beyond = []
    for name, place in limits:
        if left <= place <= right:
            axes.axvline(place, color=GREY, linewidth=0.8, linestyle=":" if name == "budget" else "--")
            axes.annotate(
                f"{name} {place:,}",
                (place, 1),
                (2, -2),
                xycoords=("data", "axes fraction"),
                textcoords="offset points",
                rotation=90,
                va="top",
                fontsize=7,
                color=GREY,
            )
        elif place > right:
            beyond.append(f"{name} {place:,}")
    if beyond:
        axes.set_title(f"{', '.join(beyond[:3])} →", loc="right", fontsize=7, color=GREY, pad=3)


def panels_height(count: int) -> float:
    return _HEIGHT if count == 1 else 1.2 + _ROW_HEIGHT * _shape(count)[0]


def axes_grid(figure: Figure, count: int, columns: int, shared: bool = False) -> list[Axes]:
    grid = list(figure.subplots(math.ceil(count / columns), columns, sharex=shared, sharey=shared, squeeze=False).flat)
    for spare in grid[count:]:
        spare.remove()
    return grid[:count]


def panel_axes(figure: Figure, titles: Sequence[str], x_label: str, y_label: str) -> list[Axes]:
    rows, columns = _shape(len(titles))
    grid = axes_grid(figure, len(titles), columns, shared=True)
    for number, (axes, title) in enumerate(zip(grid, short_labels(titles), strict=True)):
        axes.set_title(textwrap.fill(title, _TITLE_CHARACTERS // columns), loc="left", fontsize=8)
        if number + columns >= len(titles):
            axes.tick_params(labelbottom=True)
    if columns == 1:
        grid[0].set_xlabel(x_label)
    else:
        figure.supxlabel(x_label, fontsize="medium")
    if rows == 1:
        grid[0].set_ylabel(y_label)
    else:
        figure.supylabel(y_label, fontsize="medium")
    return grid


def run_panels(results: Results, data: pd.DataFrame) -> tuple[RunPanels, str]:
    """Shares the data's runs out among panels where one would be crowded, with a sentence about any left out."""
    panels = _panels_by_key(results, _runs_in(results, data))
    if panels:
        return panels, ""
    shown, rest = some_runs(results, data, MOST_LINES)
    return {"": line_styles(results, shown)}, rest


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
    columns = min(count, 2 if count == 4 else 3)
    return math.ceil(count / columns), columns


def _panels_by_key(results: Results, run_ids: Sequence[str]) -> RunPanels | None:
    if len(run_ids) <= MOST_LINES:
        return None
    baseline_of = {pair.run.run_id: pair.baseline.run_id for pair in results.pairs}
    baselines = set(baseline_of.values()) & set(run_ids)
    others = [run_id for run_id in run_ids if run_id not in baselines]
    swept = swept_dimensions(results, with_seeds=True)
    # The last keys tell lines apart, as many of them as the colours allow, and the first ones the panels.
    split = next(at for at in range(len(swept) + 1) if len({_words(swept[at:], one) for one in others}) <= len(PALETTE))
    members = defaultdict(list)
    for run_id in others:
        members[_words(swept[:split], run_id)].append(run_id)
    lines = {run_id: _words(swept[split:], run_id) for run_id in others}
    are_told_apart = all(len({lines[one] for one in group}) == len(group) for group in members.values())
    if len(members) > MOST_PANELS or not are_told_apart:
        return None

    names = list(dict.fromkeys(lines.values()))
    looks = {names[number]: nth_style(number, label) for number, label in enumerate(short_labels(names))}
    panels = {}
    for title, group in members.items():
        panel_baselines = dict.fromkeys(baseline_of[one] for one in group if baseline_of.get(one) in baselines)
        styles = {one: {"color": BLACK, "linestyle": "-", "label": "baseline"} for one in panel_baselines}
        panels[title] = styles | {one: looks[lines[one]] for one in group}
    return panels


def _words(dimensions: Sequence[Dimension], run_id: str) -> str:
    return " ".join(one.words(one.of_run(run_id)) for one in dimensions if one.of_run(run_id) is not None)
