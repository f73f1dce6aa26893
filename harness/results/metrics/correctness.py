"""Marks answers as right or wrong, where that is clear-cut."""

from harness.metrics import Answer
from harness.metrics.builtin import has_final_number
from harness.metrics.final_answer import are_numbers
from harness.store.saved_run import SavedRun


def marks_of(run: SavedRun) -> list[bool | None]:
    """Marks each turn, under a task that marks its answers or in a run whose references are all numbers."""
    if run.task.marks_answers:
        return [run.task.mark(turn) if turn.is_answered else None for turn in run.turns]
    references = [turn.references for turn in run.turns if turn.references]
    if not (references and are_numbers(references)):
        return [None] * len(run.turns)
    return [
        has_final_number(Answer(turn.response, turn.references)) if turn.is_answered else None for turn in run.turns
    ]
