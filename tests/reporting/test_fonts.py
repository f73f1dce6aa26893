import io

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.font_manager import fontManager

from harness.views.charts import base, fonts

TEXT = "AVATAR ratio=0.25, To é… \N{MINUS SIGN}3 λ да"


def pixels():
    chart = base.Chart("", "", "", pd.DataFrame(), lambda figure: figure.text(0.1, 0.5, TEXT), height=0.5)
    image = io.BytesIO()
    base.ChartFigure(chart).savefig(image, format="rgba")
    return np.frombuffer(image.getvalue(), np.uint8)


def test_the_small_font_draws_as_the_whole_one(monkeypatch):
    assert fonts.font_families().index("DejaVu Sans") == 1
    small = pixels()
    monkeypatch.setattr(base, "font_families", lambda: ["DejaVu Sans"])
    assert (small == pixels()).all()


def test_an_empty_font_file_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setattr(matplotlib, "get_cachedir", lambda: tmp_path)
    monkeypatch.setattr(fontManager, "ttflist", [])
    file = tmp_path / f"harness-latin-{matplotlib.__version__}.ttf"
    file.touch()
    fonts._add_latin_part.__wrapped__()
    assert file.read_bytes().startswith(b"\0\1\0\0")  # as any TrueType font does
