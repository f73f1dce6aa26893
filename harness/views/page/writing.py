"""Writes the page, and holds it to its size.

The text has the first claim on the room, then the charts, and the answers get the rest. Each part is measured as it
will be written.
"""

import base64
import datetime
import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from harness.analysis.results import Results
from harness.analysis.run_state import state_of
from harness.content import Text
from harness.files.writing import write_text
from harness.store.layout import FIGURES, REPORT, REPORT_FILES
from harness.views.display import with_swept_keys
from harness.views.headline import finding
from harness.views.page import keys
from harness.views.page.commands import PageCommands
from harness.views.page.kept import PageKept
from harness.views.page.turns import PageTurns
from harness.views.tables import display_tables
from harness.wording import counted

if TYPE_CHECKING:
    from harness.views.charts.base import Chart

_MOST_BYTES = 9_500_000  # of the page, which must stay small enough to send
_TEXT_SHARE = 0.5
_CHART_SHARE = 0.3
# The items of a list or table, and the characters at each end of a text. The first pair with which the text fits holds.
_TEXT_LIMITS = (
    (sys.maxsize, sys.maxsize),
    (sys.maxsize, 10_000),
    *((items, 2000) for items in (2000, 1000, 500, 250)),
    (100, 500),
    (30, 200),
    (8, 50),
)
_SCRIPTS = ("text.js", "folds.js", "tables.js", "answers.js", "charts.js", "printing.js")
_MEDIA_TYPES = {"png": "image/png", "pdf": "application/pdf", "csv": "text/csv"}


def write_report(results: Results) -> None:
    # Imported here, since matplotlib takes a second.
    from harness.views.charts.saving import save_figures

    remove_report(results.path)
    write_page(results, save_figures(results))


def remove_report(folder: Path) -> None:
    """Deletes the page and its figures.

    Once the tables have changed, an earlier page and its figures would mislead. Other files in `figures` stay.
    """
    earlier = [folder / name for name in REPORT_FILES if (folder / name).is_file()]
    for path in earlier:
        path.unlink(missing_ok=True)
    if any(path.parent.name == FIGURES for path in earlier):
        with suppress(OSError):
            (folder / FIGURES).rmdir()


def write_page(results: Results, charts: Sequence["Chart"]) -> None:
    """The charts' files must be in the folder already."""
    turns = PageTurns(results)
    content: dict[str, Any] = _content(results) | {
        "featured": turns.featured(),
        "charts": charts,
        "files": {},
        "answers": None,
    }
    content["kept"] = PageKept(content["featured"])
    for most, ends in _TEXT_LIMITS:
        render = partial(_template(ends).render, content, most=most)
        if _size(render()) <= _TEXT_SHARE * _MOST_BYTES:
            break
    render = partial(render, files=_chart_files(results.path / FIGURES, charts, int(_CHART_SHARE * _MOST_BYTES)))

    room = _MOST_BYTES - _size(render())
    while True:  # the words about the turns take room too, and depend on the choice
        answers = turns.within(room)
        page = render(answers=answers)
        excess = _size(page) - _MOST_BYTES
        if excess <= 0 or answers is None or not answers.shown:
            break
        room = len(answers.data) - excess
    write_text(results.path / REPORT, page)


def _content(results: Results) -> dict[str, Any]:
    script = "\n".join(map(_asset, _SCRIPTS))
    return {
        "style": Markup(_asset("kept.css") + _asset("page.css")),
        "script": Markup(script),
        "script_sha256": _base64(hashlib.sha256(script.encode()).digest()),
        "counted": counted,
        "keys": keys,
        "models": list(results.summary["model"].unique()),
        "written": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "progress": results.completeness,
        "unfinished": _by_state(results),
        "finding": finding(results),
        "commands": PageCommands(results),
        "caveats": results.caveats,
        "tables": [with_swept_keys(table, results) for table in display_tables(results)],
        "settings": _shared_settings(results),
    }


def _template(ends: int) -> jinja2.Template:
    """Cuts every text that it prints to its two ends, so that no field can be forgotten."""

    def cut(value: object) -> object:
        return value if isinstance(value, Markup) else Text.of(str(value)).shortened(ends, ends)

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=cut,
    )
    return environment.get_template("page.html")


def _size(page: str) -> int:
    return len(page.encode(errors="surrogatepass"))


def _chart_files(folder: Path, charts: Sequence["Chart"], room: int) -> Mapping[str, Markup]:
    """The files that fit, as addresses by their names. The pictures go first, and the small before the large."""
    paths = [folder / f"{chart.name}.{suffix}" for chart in charts for suffix in _MEDIA_TYPES]
    addresses = {}
    for path in sorted(paths, key=lambda path: (path.suffix != ".png", path.stat().st_size)):
        size = path.stat().st_size * 4 // 3
        if size <= room:
            room -= size
            addresses[path.name] = f"data:{_MEDIA_TYPES[path.suffix[1:]]};base64," + _base64(path.read_bytes())
    return addresses


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _base64(data: bytes) -> Markup:
    return Markup(base64.b64encode(data).decode())


def _by_state(results: Results) -> list[tuple[str, str, list[str]]]:
    """Each state and cause of failure with the names of its runs, failures first."""
    progress = results.completeness
    names = defaultdict(list)
    for run in sorted(progress.unfinished, key=lambda run: run.manifest.status != "failed"):
        names[state_of(run), run.manifest.error or ""].append(results.labels[run.run_id])
    for run in progress.uncompared:
        names["not yet compared", ""].append(results.labels[run.run_id])
    return [(state, cause, labels) for (state, cause), labels in names.items()]


def _shared_settings(results: Results) -> list[tuple[str, str]]:
    """The settings that all runs share, and then the versions and hardware that any of them had."""
    rows = []
    for key, value in results.runs[0].spec.by_key.items():
        if all(run.spec.by_key.get(key) == value for run in results.runs):
            rows.append((key, json.dumps(value, ensure_ascii=False)))
    machines = [process.environment for run in results.runs for process in run.manifest.processes]
    for name, fact in machines[0].items():
        if fact is not None:
            facts = dict.fromkeys(str(machine.get(name)) for machine in machines)
            rows.append((name, " or ".join(facts)))
    return rows
