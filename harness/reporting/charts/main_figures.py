"""The figures that a paper would show first: the main metric against the swept key, and against real memory."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from harness.errors import InputError
from harness.reporting.charts.base import PALETTE, Chart
from harness.reporting.charts.curves import curves
from harness.results.breakdown.dimensions import Dimension, swept_dimensions, usual_axis
from harness.results.breakdown.measures import main_measure
from harness.results.collection import Results

_MEMORY = "allocated_cache_bytes"


def main_figures(results: Results) -> Iterator[Chart]:
    name = main_measure(results)
    swept = swept_dimensions(results)
    axis = usual_axis(swept)
    if name is None or axis is None:
        return
    hue = next((one.name for one in swept if one is not axis and _can_be_hue(one, results)), None)
    with suppress(InputError):  # too many panels; `plot` can show a part of such a sweep
        yield replace(curves(results, axis.name, name, hue), name="metric_by_key")
        if axis.name in ("cache.ratio", "cache.budget") and name != "kl":
            chart = curves(results, _MEMORY, name, hue)
            caption = f"The memory is the most that a conversation's cache occupied at an answer's end. {chart.caption}"
            yield replace(chart, name="metric_by_memory", title=f"{name} against cache memory", caption=caption)


def _can_be_hue(dimension: Dimension, results: Results) -> bool:
    return dimension.name == "cache" or len(set(map(dimension.of_run, results.labels))) <= len(PALETTE)
