"""The two tables of a cache paper: each method at each ratio, and each setting on each of a benchmark's tasks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from harness.errors import InputError
from harness.haystack import NOT_RULER
from harness.reporting.display import DisplayTable
from harness.reporting.pivot import pivot
from harness.results.benchmarks import benchmark_metrics, has_needles
from harness.results.breakdown.dimensions import SETTING, swept_dimensions, usual_axis
from harness.results.breakdown.measures import main_measure
from harness.results.collection import Results


def paper_tables(results: Results) -> Iterator[DisplayTable]:
    if not results.finished.runs:
        return
    for tables in (_by_compression(results), _by_task(results)):
        with suppress(InputError):  # it would have too many columns
            for table in tables:
                yield replace(table, caption=f"{table.caption} {NOT_RULER}") if has_needles(results.runs) else table


def _by_compression(results: Results) -> Iterator[DisplayTable]:
    name = main_measure(results.finished)
    swept = swept_dimensions(results.finished)
    axis = usual_axis(swept)
    if name and axis and axis.name in ("cache.ratio", "cache.budget") and swept[0].name == "cache":
        table = pivot(results, ["cache"], axis.name, [name])
        meaning = "the share of the cache that is removed" if axis.name == "cache.ratio" else "the tokens that stay"
        yield replace(table, name="compression", caption=f"The {axis.heading} is {meaning}. {table.caption}")


def _by_task(results: Results) -> Iterator[DisplayTable]:
    for name in benchmark_metrics(results):
        table = pivot(results, [SETTING], "category", [name])
        if len(table.headings) > 1:
            means = pivot(results, [SETTING], None, [name])
            rows = [[*row, mean[-1]] for row, mean in zip(table.rows, means.rows, strict=True)]
            table = replace(table, headings=[*table.headings, "mean"], rows=rows)
        elif name == "accuracy":  # one task of the needles says no more than the metrics do
            continue
        yield replace(table, name=f"{name}_by_task", title=f"{name} by task")
