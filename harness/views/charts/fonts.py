"""The fonts of the charts."""

import io
from contextlib import suppress
from functools import cache
from pathlib import Path

import matplotlib
from fontTools import subset
from matplotlib.font_manager import FontEntry, fontManager, get_font_names
from matplotlib.ft2font import FT2Font

from harness.errors import WriteError
from harness.files.writing import write_shared

_USUAL = "DejaVu Sans"
# For the letters that it lacks: the usual ones of Linux, macOS and Windows.
_WIDER = ("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Arial Unicode MS", "Microsoft YaHei")
_LATIN = f"{_USUAL}, Latin part"
_LATIN_LETTERS = (*range(0x20, 0x180), *range(0x300, 0x370), *range(0x2010, 0x2027), 0x2192, 0x2212)  # →, minus


def font_families() -> list[str]:
    """In the order in which a letter is looked for."""
    _add_latin_part()
    installed = get_font_names()
    return [name for name in (_LATIN, _USUAL, *_WIDER) if name in installed]


@cache
def _add_latin_part() -> None:
    """Each PDF parses the whole of any font that it uses. For DejaVu Sans, that takes longer than the drawing."""
    file = Path(matplotlib.get_cachedir(), f"harness-latin-{matplotlib.__version__}.ttf")
    with suppress(OSError, WriteError):  # the whole font draws the same
        if not _is_font(file):
            write_shared(file, _latin_part())
        fontManager.ttflist.append(FontEntry(str(file), name=_LATIN, weight=400, size="scalable"))


def _is_font(file: Path) -> bool:
    """A power cut can leave the name with nothing behind it."""
    with suppress(OSError, RuntimeError):
        return FT2Font(str(file)).num_glyphs > 0
    return False


def _latin_part() -> bytes:
    # It has no ligatures, for which a PDF would take the font a second time.
    options = subset.Options(layout_features=["kern", "mark", "mkmk"], glyph_names=True, notdef_outline=True)
    options.drop_tables += ["FFTM", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=_LATIN_LETTERS)
    data = io.BytesIO()
    with subset.load_font(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), options) as font:
        subsetter.subset(font)
        font.save(data)
    return data.getvalue()
