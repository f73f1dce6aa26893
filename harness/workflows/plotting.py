"""`plot`, and `export` of a pivoted table: the figure or the table that the user chooses."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.errors import InputError, WriteError, writing
from harness.exports import write_files
from harness.exports.paper import TABLE_FORMATS
from harness.reporting.pivot import pivot
from harness.results.breakdown.measures import main_measure
from harness.results.collection import Results
from harness.terminal.progress import TerminalObserver
from harness.wording import listed
from harness.workflows.listing import require_results

_FIGURE_SUFFIXES = (".pdf", ".svg", ".png")
_OWN_COLUMNS = b",observations,run_ids"


def plot(paths: Sequence[Path], x: str, y: str, hue: str | None, facet: str | None, file: Path) -> list[Path]:
    """Writes the figure with its data beside it, and gives both files."""
    # Imported here, since matplotlib takes a second.
    from harness.reporting.charts.curves import curves
    from harness.reporting.charts.saving import save_chart

    if file.suffix.lower() not in _FIGURE_SUFFIXES:
        raise InputError(f"The figure's file must end in {listed(_FIGURE_SUFFIXES, 'or')}, and {file} does not.")
    results = _opened(paths, "plot")
    chart = curves(results, x, y, hue, _names(facet))
    data = file.with_suffix(".csv")
    try:
        with writing(file):
            _require_own(data)
            file.parent.mkdir(parents=True, exist_ok=True)
            figure = save_chart(chart, [file])
    except WriteError as error:
        raise InputError(f"{error} Name another file by --to FILE.") from error
    note = TerminalObserver().note
    for warning in filter(None, [*results.finished.caveats, figure.font_warning]):
        note(f"Warning: {warning}")
    note(chart.caption)
    return [file, data]


def export_pivot(
    paths: Sequence[Path],
    format_name: str,
    to: Path,
    rows: str,
    columns: str | None,
    metric: str | None,
    ascending: bool,
) -> list[Path]:
    """Writes a pivoted table. `to` is a folder, or the file itself where it has the format's ending."""
    if format_name not in TABLE_FORMATS:
        raise InputError(
            f"A pivoted table is written as {listed(list(TABLE_FORMATS), 'or')}, and not as {format_name}."
        )
    results = _opened(paths, "export")
    metrics = _names(metric or main_measure(results))
    if not (metrics and _names(rows)):
        raise InputError("A pivoted table needs --rows NAME, and --metric NAME where the runs have no main metric.")
    table = pivot(results, _names(rows), columns, metrics, ascending)
    name = re.sub(r"[^\w.]+", "_", " ".join([*metrics, "by", rows, columns or ""])).strip("_")
    note = TerminalObserver().note
    caveats = results.finished.caveats
    ((file_name, text),) = TABLE_FORMATS[format_name]([replace(table, name=name)], caveats, note).items()
    for caveat in caveats:
        note(f"Warning: {caveat}")
    if to.suffix.lower() == Path(file_name).suffix:
        return write_files({to.name: text}, to.parent)
    return write_files({file_name: text}, to)


def _opened(paths: Sequence[Path], command: str) -> Results:
    for path in paths:
        require_results(path, command)
    return Results(*paths)


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _require_own(data: Path) -> None:
    if not data.exists():
        return
    with data.open("rb") as file:
        if not file.readline().rstrip().endswith(_OWN_COLUMNS):
            raise InputError(f"The figure's data would replace {data}, which is no plot's data. Name another file.")
