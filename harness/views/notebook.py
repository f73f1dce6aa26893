"""Shows results in a notebook."""

from importlib.resources import files
from typing import TYPE_CHECKING

import jinja2

from harness.analysis.results import Results
from harness.views.headline import headline
from harness.views.tables import display_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def results_html(results: Results) -> str:
    source = files(__package__).joinpath("notebook.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    return template.render(
        path=results.path,
        completeness=results.completeness,
        headline=headline(results),
        caveats=results.caveats,
        tables=display_tables(results),
    )


def figures_of(results: Results) -> dict[str, "Figure"]:
    # Imported here, since matplotlib takes a second.
    from harness.views.charts.base import ChartFigure
    from harness.views.charts.saving import charts_of

    return {chart.name: ChartFigure(chart) for chart in charts_of(results)}
