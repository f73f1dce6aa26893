"""A results folder as one page, and as figures for a paper."""

from contextlib import suppress
from pathlib import Path

from harness.analysis.results import Results
from harness.store.layout import FIGURES, REPORT_FILES


def write_report(results: Results) -> None:
    # Imported here, since matplotlib takes a second.
    from harness.views.charts.saving import save_figures
    from harness.views.page import write_page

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
