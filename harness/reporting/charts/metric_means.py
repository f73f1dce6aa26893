"""Each setting's mean of the ranking's metric, with its interval."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from harness.reporting.charts import base as chart
from harness.reporting.charts.base import Chart
from harness.results.collection import Results
from harness.results.scores.ranking import Ranking

_MOST_ROWS = 24


def metric_by_setting(results: Results) -> Iterator[Chart]:
    if (ranking := results.ranked) is not None:
        count = len(ranking.table)
        caption = (
            f"Means over {ranking.units}, with 95% intervals. Two that overlap may still be told apart, turn by turn."
            + f" The first {_MOST_ROWS} of {count} are drawn; the data file has them all." * (count > _MOST_ROWS)
        )
        title, height = f"{ranking.metric} by setting", 0.9 + 0.28 * min(count, _MOST_ROWS)
        yield Chart("metric_by_setting", title, caption, ranking.table, partial(_draw, ranking), height)


def _draw(ranking: Ranking, figure: Figure) -> None:
    axes, rows = figure.subplots(), ranking.table.head(_MOST_ROWS)
    places = np.arange(len(rows))
    axes.hlines(places, rows["mean_low"], rows["mean_high"], color=chart.GREY, linewidth=1)
    axes.plot(rows["mean"], places, "o", color="#0072B2", clip_on=False)
    axes.set_yticks(places, [chart.short(label) for label in rows["setting"]])
    axes.set(xlabel=ranking.metric, ylim=(len(rows) - 0.5, -0.5))
    if ranking.kind.is_share:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
