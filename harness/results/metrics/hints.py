"""Recognises MT-Bench, whose references are hints for a judge and not answers to mark."""

from collections.abc import Iterable

from harness.records import TurnRecord

WHY_ONLY_HINTS = "MT-Bench is scored by a judge, and its references are only hints for that judge"
# Its ids begin at 81, and each category has ten in a row.
_CATEGORIES = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_CATEGORY_BY_ID = {str(81 + number): _CATEGORIES[number // 10] for number in range(80)}


def references_are_hints(turns: Iterable[TurnRecord]) -> bool:
    """Tells whether there are references, and all of them belong to MT-Bench's questions."""
    referenced = [turn for turn in turns if turn.references]
    return bool(referenced) and all(is_of_mt_bench(turn.prompt_id, turn.category) for turn in referenced)


def is_of_mt_bench(prompt_id: str, category: str | None) -> bool:
    return prompt_id in _CATEGORY_BY_ID and category == _CATEGORY_BY_ID[prompt_id]
