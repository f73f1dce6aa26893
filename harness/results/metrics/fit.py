"""Decides whether a built-in metric fits a sweep's references, and so may name a winner."""

import re
from collections.abc import Sequence

from harness.metrics import BUILT_IN
from harness.metrics.benchmarks import BY_TASK
from harness.metrics.marks import is_markable
from harness.metrics.requested import ACCURACY
from harness.metrics.samples import is_sample_metric
from harness.results.judged.scores import have_unlike_opponents
from harness.results.metrics.hints import WHY_ONLY_HINTS, references_are_hints
from harness.results.metrics.run_metrics import RunMetrics

_CODE = re.compile(r"^[ \t]+(?:return|def|for|if|while)\b|[;{]$\n.*[;{}]$", re.MULTILINE)
# These reward an answer for having the reference's words and few others.
_OVERLAPS = ("chrf", "rouge_l")
_MOST_SHORT = 0.2  # of the references, for an overlap to rank
_FEWEST_MARKED = 0.5  # of the references, for accuracy to rank


def why_unfit(name: str, measured: Sequence[RunMetrics]) -> str | None:
    if have_unlike_opponents(name, measured):
        return "the runs were not all judged against the same opponents"
    needs_references = (
        name == ACCURACY or is_sample_metric(name) or (name in BUILT_IN and BUILT_IN[name].needs_references)
    )
    # A benchmark's own score has values only on that benchmark's prompts.
    if not needs_references or name in BY_TASK or name in measured[0].replaced:
        return None
    runs = {metrics.run.manifest.prompts_sha256: metrics.run for metrics in measured if metrics.run.turns}
    turns = [turn for run in runs.values() for turn in run.turns if turn.references]
    if not turns:
        return None
    if references_are_hints(turns):
        return WHY_ONLY_HINTS
    short = sum(is_markable(turn.references, turn.prompt) for turn in turns) / len(turns)
    if name not in _OVERLAPS:
        is_mostly_long = short < _FEWEST_MARKED and name not in ("f1", "exact_match")
        return f"only {short:.0%} of the references are short enough to mark" if is_mostly_long else None
    if short > _MOST_SHORT:
        return f"{short:.0%} of the references are short, and it puts a brief wrong answer above a wordy right one"
    if 2 * sum(bool(_CODE.search(turn.references[0])) for turn in turns) > len(turns):
        return "the references are code, which can be right in other words"
    if 2 * sum(_is_list(turn.references[0]) for turn in turns) > len(turns):
        return "the references are lists and not sentences, and it gives a wrong list nearly the score of the right one"
    return None


def _is_list(reference: str) -> bool:
    """Tells whether a text has neither a capital letter nor a sentence's end. Scripts without case do not count."""
    is_lower_case = all(character.islower() for character in reference if character.isalpha())
    return is_lower_case and not re.search(r"[.!?](?!\w)", reference)
