"""Draws a chart in the project's style, in a font that has its letters."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from harness.reporting.charts.base import Chart

_WIDTH_INCHES = 6.5  # the text of a one-column paper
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
# For the letters that matplotlib's own font lacks: the usual ones of Linux, macOS and Windows.
_WIDER_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Arial Unicode MS", "Microsoft YaHei")
_MISSING_GLYPH = re.compile(r"Glyph (\d+) .* missing from")


class ChartFigure(Figure):
    """A figure that keeps the project's style whenever it is saved, and shows itself in a notebook."""

    def __init__(self, chart: Chart) -> None:
        self._missing: set[str] = set()
        with self._styled():
            super().__init__((_WIDTH_INCHES, chart.height), layout="constrained")
            chart.draw(self)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with self._styled():
            super().savefig(*arguments, **options)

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
        installed = get_font_names()
        fonts = {"font.family": ["DejaVu Sans", *(name for name in _WIDER_FONTS if name in installed)]}
        with matplotlib.style.context(["default", _STYLE | fonts]), warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            yield
        for warning in raised:
            glyph = _MISSING_GLYPH.match(str(warning.message))
            if glyph:
                self._missing.add(chr(int(glyph[1])))
            else:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
