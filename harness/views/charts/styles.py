"""How each run looks. It is decided once for a folder, so that a run looks the same in all its charts."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgb

from harness.analysis.breakdown import Dimension, keys_along, swept_dimensions, usual_axis
from harness.analysis.results import Results

GREY = "#777777"
BLACK = "#222222"
# Okabe and Ito's, which readers with any colour vision can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31", "#7B3294")
_COLOURS = (*PALETTE, "#999933", "#44AA99", "#882255", "#EE3377", "#117733")
_SPARE_COLOURS = (
    *_COLOURS,
    *(to_hex(colormaps[name](number)) for name in ("tab10", "Dark2", "Set1") for number in range(5)),
    *map(to_hex, colormaps["tab20b"](range(0, 20, 2))),
)
_MARKERS = "osD^vP<>Xhpd*"
_CACHES = (
    *("sink", "window", "h2o", "tova", "snapkv", "recompute", "random", "keydiff"),
    *("knorm", "expected_attention", "pyramidkv", "kvzip", "rkv"),
)
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)), (0, (2, 3)), (0, (8, 1, 2, 1)))

# Keyword arguments for matplotlib.
Style = dict[str, Any]

# Of a line whose runs differ in all three.
_PLAIN: Style = {"color": GREY, "marker": "o", "linestyle": "-"}


class RunStyles:
    """Colour and marker stand for the cache, or for another swept key. Dashes stand for the swept number."""

    def __init__(self, results: Results) -> None:
        self.colour_key = _colour_key(results)
        colours = self._colours(results)
        dashes = self._dashes(results)
        self._by_run: dict[str, Style] = {}
        taken = set()
        for run in results.runs:
            colour, usual = colours[run.run_id]
            dash = dashes[run.run_id]
            # A setting looks the same under task=speed, whose runs share no panel with the others.
            looks = [(colour, marker, dash, run.task.measures_speed) for marker in (usual, *_MARKERS)]
            look = next((look for look in looks if look not in taken), looks[0])
            taken.add(look)
            self._by_run[run.run_id] = dict(zip(_PLAIN, look, strict=False))

    def of_run(self, run_id: str) -> Style:
        return dict(self._by_run[run_id])

    def shared_by(self, run_ids: Iterable[str]) -> Style:
        return shared_style([self._by_run[run_id] for run_id in run_ids])

    def of_lines(self, lines: Sequence[Collection[str]]) -> list[Style]:
        """A line keeps what its runs share. Where that would not tell the lines apart, all get looks of no run."""
        styles = [self.shared_by(run_ids) for run_ids in lines]
        is_mixed = any(len({self._by_run[run_id]["color"] for run_id in run_ids}) > 1 for run_ids in lines)
        are_distinct = len({tuple(style.values()) for style in styles}) == len(lines)
        if len(lines) == 1 or (are_distinct and not is_mixed):
            return styles
        used = {style["marker"] for style in self._by_run.values()}
        markers = itertools.cycle(sorted(_MARKERS, key=used.__contains__))
        plain = _PLAIN | {"markerfacecolor": "white", "markersize": 5.5}
        return [plain | {"color": colour, "marker": next(markers)} for colour in self._spare_colours(len(lines))]

    def _spare_colours(self, count: int) -> list[str]:
        """Each is the least like the runs' colours, and like those before it."""
        taken = {style["color"] for style in self._by_run.values()}
        chosen: list[str] = []
        for _ in range(count):
            chosen.append(
                max(
                    _SPARE_COLOURS,
                    key=lambda colour: min(
                        math.dist(to_rgb(colour), to_rgb(other)) for other in (*taken, *chosen, GREY)
                    ),
                )
            )
        return chosen

    def _colours(self, results: Results) -> dict[str, tuple[str, str]]:
        """Each run's colour and marker. A built-in cache has the same ones in every folder that compares caches."""
        marks = list(zip(_COLOURS, _MARKERS, strict=True))
        values: dict[str, Any] = {run_id: run_id for run_id in results.labels}
        if self.colour_key:
            values = {run_id: self.colour_key.set_in(run_id) for run_id in results.labels}
        chosen: dict[Any, tuple[str, str]] = {None: (BLACK, "o")}
        if len(results.runs) == 1 or (self.colour_key and self.colour_key.name == "cache"):
            values = {run.run_id: run.manifest.method for run in results.runs}
            built_in = dict(zip(_CACHES, marks, strict=True)) | {"full": (BLACK, "o")}
            chosen = {cache: built_in[cache] for cache in values.values() if cache in built_in}
        spare = itertools.cycle([mark for mark in marks if mark not in chosen.values()] or marks)
        chosen |= {value: next(spare) for value in dict.fromkeys(values.values()) if value not in chosen}
        return {run_id: chosen[value] for run_id, value in values.items()}

    def _dashes(self, results: Results) -> dict[str, Any]:
        if self.colour_key is None:
            turns = {run_id: number // len(_COLOURS) for number, run_id in enumerate(results.labels)}
        else:
            swept = swept_dimensions(results, with_seeds=True)
            swept = [one for one in swept if one.name != self.colour_key.name]
            axis = usual_axis(swept)
            places = {
                run_id: tuple(one.set_in(run_id) for one in ([axis] if axis else swept)) for run_id in results.labels
            }
            order = list(dict.fromkeys(place for place in places.values() if set(place) - {None}))
            turns = {run_id: order.index(place) if place in order else 0 for run_id, place in places.items()}
        return {run_id: _DASHES[turn % len(_DASHES)] for run_id, turn in turns.items()}


def shared_style(styles: Sequence[Style]) -> Style:
    """The colour, marker and dashes that these have in common, and plain ones for the rest."""
    found = {name: {style[name] for style in styles} for name in _PLAIN}
    return {name: values.pop() if len(values) == 1 else _PLAIN[name] for name, values in found.items()}


def _colour_key(results: Results) -> Dimension | None:
    """It is None where each run has a colour of its own."""
    caches = [one for one in swept_dimensions(results) if one.name == "cache"]
    if caches:
        return caches[0]
    results = results.of_quality
    swept = swept_dimensions(results)
    axis = usual_axis(swept)
    along = keys_along(results, axis.name) if axis else []
    others = (one for one in swept if one.name not in along)
    return next((one for one in others if len(set(map(one.set_in, results.labels))) <= len(PALETTE)), None)
