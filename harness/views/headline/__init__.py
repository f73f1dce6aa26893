"""The headline: what a folder's numbers say, as a short verdict and its details."""

from harness.analysis.results import Results, unfinished_note
from harness.errors import InputError
from harness.views.display import fills_memory, paragraph
from harness.views.headline.choice import choice
from harness.views.headline.closeness import closeness
from harness.views.headline.phrases import Finding
from harness.views.headline.quality import quality
from harness.views.headline.ranking import one_run, spread, winner
from harness.views.headline.recall import recall_finding
from harness.views.headline.speed import speed_finding

_TELLS_NOTHING = (
    "Nothing was evicted or quantised in the tokens compared, so these runs tell nothing about their caches. "
    "Lower cache.budget, or use longer input."
)


def headline(results: Results) -> str:
    return paragraph(*finding(results))


def finding(results: Results) -> Finding:
    """Goes by the finished runs alone, since the others have answered only some of the prompts."""
    if len(results.decision):  # it passes over unfinished runs itself
        return Finding(choice(results))
    if not results.summary["turns"].any():
        return Finding("No run has finished a turn.")
    finished = results.finished
    if not finished.runs:
        return Finding("No run has finished, so there is no finding yet.")
    try:
        verdict, details = _of_finished(finished)
    except InputError as error:  # the runs that an order was asked for did not finish
        verdict, details = Finding(str(error))
    beside = speed_finding(finished) if fills_memory(finished.speed) and not finished.has_only_speed_runs else ""
    return Finding(paragraph(verdict, beside, unfinished_note(results)), details)


def _of_finished(results: Results) -> Finding:
    if results.has_only_speed_runs and len(results.speed):
        return Finding(speed_finding(results))
    ranking = results.main_ranking
    if ranking is not None and (results.order is not None or not results.pairs):
        return Finding(winner(results, ranking))
    paired = results.comparison[results.comparison["paired_turns"] > 0]
    tested = paired[~paired["tells_nothing"]]
    untested = _TELLS_NOTHING if len(paired) and tested.empty else ""
    if ranking is not None:
        verdict, details = quality(results, ranking, tested)
        return Finding(paragraph(verdict, untested), details)
    if len(results.recall):
        verdict, details = recall_finding(results, tested)
        return Finding(paragraph(verdict, untested), details)
    if untested:
        return Finding(untested)
    closest = closeness(results, tested)
    if closest.verdict:
        return closest
    return Finding(one_run(results) if len(results.summary) == 1 else spread(results))
