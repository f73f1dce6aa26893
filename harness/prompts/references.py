"""Reads a record's references: texts, lists of them, and the objects in which benchmarks keep an answer."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from harness.errors import InputError
from harness.files.reader import as_rows, folded
from harness.prompts.field_values import list_of, parsed_cell

_WITHHELD = "<unk>"  # the answer in TriviaQA's test split on the hub

_Answer = Mapping[str, Any]  # by folded name


def as_text(value: Any, name: str | None) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"{name} is not text.")
    return value if isinstance(value, str) else json.dumps(value)


def from_cell(cell: Any) -> Any:
    """Reads a table's cell of references. One that spells any other object than a benchmark's is itself the answer."""
    found = parsed_cell(cell)
    items = found if isinstance(found, list) else [found]
    return found if items and all(map(is_answer_object, items)) else list_of(str, cell)


def by_turn(value: Any, turns: int, name: str | None) -> list[tuple[str, ...]]:
    """Shares a field's references out among the turns. A single text or message belongs to the last."""
    is_single = isinstance(value, list) and len(value) == 1
    if turns == 1 or not isinstance(value, list) or (is_single and isinstance(value[0], dict)):
        earlier: list[tuple[str, ...]] = [()] * (turns - 1)
        return [*earlier, alternatives(value[0] if is_single else value, name)]
    if len(value) != turns:
        raise InputError(f'{name} has {len(value)} entries for {turns} turns. Write "" for a turn that has none.')
    return [alternatives(item, name) for item in value]


def alternatives(value: Any, name: str | None = None) -> tuple[str, ...]:
    """Reads a turn's references, any of which is a right answer."""
    if isinstance(value, dict) and "role" in value:  # as in TRL
        value = value.get("content", value)
    items = value if isinstance(value, list) else [value]
    try:
        if all(isinstance(item, dict) and "text" in item and not _reader_of(item) for item in items):
            items = _distinct(as_text(item["text"], name) for item in items)  # SQuAD's own file
        texts = [as_text(text, name) for item in items for text in _unpacked(item) if text is not None]
    except InputError as error:
        raise InputError(f"{error} Name the references by prompts.reference_field, or set it to none.") from None
    return tuple(text for text in texts if text.strip())


def all_of(parts: Iterable[str]) -> str:
    """Makes the one reference of an answer that needs each of these."""
    return ", ".join(_distinct((part.strip() for part in parts if part.strip()), str.casefold))


def is_answer_object(value: Any) -> bool:
    return _reader_of(value) is not None


def merges_annotators(value: Any) -> bool:
    """Tells whether DROP's spans plainly hold several people's answers, as in the hub's validation split."""
    spans = value.get("spans") if isinstance(value, dict) and "types" in value else None
    return isinstance(spans, list) and len(set(map(str, spans))) < len(spans)


def _distinct(texts: Iterable[str], key: Callable[[str], str] = str) -> list[str]:
    firsts: dict[str, str] = {}
    for text in texts:
        firsts.setdefault(key(text), text)
    return list(firsts.values())


def _by_folded_name(answer: dict[str, Any]) -> _Answer:
    return {folded(name): value for name, value in answer.items()}


def _reader_of(item: Any) -> Callable[[_Answer], list[Any]] | None:
    """Knows a benchmark's answer by the list that it holds."""
    answer = _by_folded_name(item) if isinstance(item, dict) else {}
    return next((reader for key, reader in _READERS.items() if isinstance(answer.get(key), list)), None)


def _unpacked(item: Any) -> list[Any]:
    reader = _reader_of(item)
    return reader(_by_folded_name(item)) if reader else [item]


def _trivia_qa(answer: _Answer) -> list[str]:
    texts = [answer.get("value"), *answer["aliases"], *(answer.get("humananswers") or ())]
    return _distinct(as_text(text, "an alias") for text in texts if text not in (None, _WITHHELD))


def _drop(answer: _Answer) -> list[str]:
    """A number or a date is a whole answer, and the spans are one together."""
    if isinstance(answer.get("number"), list):  # several annotators' answers, by column
        return [text for row in as_rows(dict(answer)) for text in _unpacked(row)]
    spans = [as_text(span, "a span") for span in answer["spans"]]
    types = answer.get("types") or ["span"] * len(spans)
    if not isinstance(types, list) or len(types) != len(spans):
        raise InputError("its answer needs one of `types` for each of its `spans`.")
    date = answer.get("date") or ""
    if isinstance(date, dict):
        date = " ".join(str(date[part]) for part in ("day", "month", "year") if date.get(part))
    wholes = [span for span, kind in zip(spans, types, strict=True) if folded(str(kind)) in ("number", "date")]
    parts = [span for span in spans if span not in wholes]
    texts = [answer.get("number"), date, *wholes, all_of(parts)]
    return _distinct(as_text(text, "its answer") for text in texts if text is not None)


_READERS: dict[str, Callable[[_Answer], list[Any]]] = {
    "text": lambda answer: answer["text"],  # SQuAD on the hub
    "aliases": _trivia_qa,
    "spans": _drop,
}
