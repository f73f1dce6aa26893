"""A results folder as one page, and as figures for a paper."""

from contextlib import suppress

from harness.results.collection import Results
from harness.results.folder import FIGURES, REPORT

FIGURE_NAMES = (
    "metric_by_setting",
    *("quality_against_memory", "recall_by_distance", "loss_along_stream", "kl_along_stream", "time_along_stream"),
    *("memory_along_stream", "two_keys", "by_category", "by_turn", "kept_tokens"),
)


def write_report(results: Results) -> None:
    # Imported here, since matplotlib takes a second.
    from harness.reporting.figures import save_figures
    from harness.reporting.page import write_page

    remove_report(results)
    write_page(results, save_figures(results))


def remove_report(results: Results) -> None:
    """Once the tables have changed, an earlier page and its figures would mislead. Other files in `figures` stay."""
    (results.path / REPORT).unlink(missing_ok=True)
    for name in FIGURE_NAMES:
        for suffix in ("pdf", "png", "csv"):
            (results.path / FIGURES / f"{name}.{suffix}").unlink(missing_ok=True)
    with suppress(OSError):
        (results.path / FIGURES).rmdir()
