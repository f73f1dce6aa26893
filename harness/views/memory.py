"""The figures of memory. Every table leads with one of them, and this one sets the others beside it."""

import pandas as pd

from harness.analysis import number_formats as formats
from harness.analysis.columns import Column
from harness.analysis.comparison import decoding_bytes
from harness.analysis.results import Results
from harness.store.saved_run import SavedRun
from harness.views.display import DisplayTable, Row, Rows, number_column, paragraph, run_entry, shown_columns, table_of

_LEADING = "decoding_cache_bytes"
_RATIO = "decoding_bytes_ratio"
_MEANINGS = {
    "cache_bytes": "Its peak also covers the time before compression, when it holds the whole prompt.",
    "compressed_cache_bytes": "Just compressed is the size before the answer has added to it.",
    "removed_share": (
        "Removed counts tokens, and is a mean over turns where the sizes are peaks: it is the share of the full "
        "cache's tokens that were gone as an answer began, or after its last periodic compression."
    ),
    "allocated_cache_bytes": "Allocated is what it occupied at a turn's end, with unfilled pages and bookkeeping.",
    "peak_memory_bytes": "The whole process also holds the weights, the working space and the rest of the batch.",
}


def leading_size(results: Results) -> Column:
    heading = "cache after compression, MB" if _compresses(results) else "cache, MB"
    return number_column(_LEADING, heading, formats.megabytes)


def leading_ratio(results: Results) -> Column:
    return number_column(_RATIO, "compressed ratio" if _compresses(results) else "cache ratio", formats.ratio)


def size_note(results: Results) -> str:
    if _compresses(results):
        return "The cache is that of one conversation, at its largest while answering, which is after any compression."
    return "The cache is that of one conversation, at its peak."


def ratio_note(results: Results) -> str:
    when = "largest cache while answering" if _compresses(results) else "peak cache size"
    return (
        f"The {leading_ratio(results).heading} is the run's {when} over the baseline's, in the turns that both have. "
        "Below 1 is smaller."
    )


def with_leading_size(row: Row, run: SavedRun) -> Row:
    return {**row, _LEADING: max(map(decoding_bytes, run.turns), default=0) or None}


def with_leading_ratio(pair: Row) -> Row:
    compressed = pair["compressed_bytes_ratio"]
    return {**pair, _RATIO: pair["cache_bytes_ratio"] if pd.isna(compressed) else compressed}


def memory_display(results: Results, summary: Rows) -> DisplayTable | None:
    """`summary` has a row for each run, with its leading size."""
    if results.has_only_speed_runs:  # their own table has each context length's
        return None
    ratios = {pair["run_id"]: with_leading_ratio(pair)[_RATIO] for pair in results.comparison.to_dict("records")}
    rows = [{**row, _RATIO: ratios.get(row["run_id"])} for row in summary]
    columns = [leading_size(results), leading_ratio(results)]
    if _compresses(results):
        columns.append(number_column("cache_bytes", "cache at its peak, MB", formats.megabytes))
    columns += [
        number_column("compressed_cache_bytes", "just compressed, MB", formats.megabytes),
        Column("removed_share", "float64", heading="removed", show=formats.percent, hides_zeros=True),
        number_column("allocated_cache_bytes", "allocated, MB", formats.megabytes),
        number_column("peak_memory_bytes", "whole process, MB", formats.megabytes),
    ]
    columns = shown_columns(rows, columns)
    names = [column.name for column in columns]
    if _LEADING not in names:  # a server does not tell it
        return None
    caption = paragraph(
        "Go by the first figure.",
        size_note(results),
        ratio_note(results) if _RATIO in names else "",
        *map(_MEANINGS.get, names),
    )
    labels = [run_entry(results, run_id) for run_id in results.labels]
    return table_of("memory", "Memory", {"run": labels}, rows, columns, caption, results.labels)


def is_of_memory(column: Column) -> bool:
    return column.name in _MEANINGS or column.name.endswith("_bytes_ratio")


def _compresses(results: Results) -> bool:
    return bool(results.summary["compressed_cache_bytes"].notna().any())
