"""A turn as a line of JSON, in which a reference stands for each long value."""

import json
import struct
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter

from harness.content import Content, Fields, Json, Text, TokenIds, unread
from harness.records import TokenColumns, TurnRecord
from harness.store.contexts import Contexts, held_once
from harness.store.migration import migrate
from harness.store.packed_ranges import PackedRanges
from harness.store.parsing import DAMAGE, parse_line

_TURN = TypeAdapter(TurnRecord)
# A user's own field may look like a reference, so those of `meta` stand apart.
_LONG_META = "long_meta"


def line_of(turn: TurnRecord, contexts: Contexts) -> bytes:
    """Saves the turn's long values first, so that no line refers to a file that is not whole."""
    packed = PackedRanges.of(turn.held)
    stored = vars(turn) | {"tokens": turn.tokens.as_lists(), "held": packed.as_data() if packed else turn.held}
    if turn.prompt_text.is_long:
        stored["prompt"] = contexts.save(turn.prompt_text, turn.context_end)
    if turn.added.is_long:
        question_start = turn.span.question_start if turn.span else None
        stored["added_ids"] = contexts.save(turn.added, question_start and question_start - turn.kept_tokens)
    meta = unread(turn.meta)
    long_meta = {name: contexts.save(value) for name, value in meta.items() if isinstance(value, Content)}
    stored["meta"] = {**meta, **dict.fromkeys(long_meta)}
    if long_meta:
        stored[_LONG_META] = long_meta
    return json.dumps(stored, default=vars, separators=(",", ":")).encode() + b"\n"


def turn_of(line: bytes, contexts: Contexts) -> TurnRecord:
    """Raises one of `DAMAGE` for a line of another shape."""
    stored = migrate("turn", parse_line(line))
    stored["tokens"] = TokenColumns.from_lists(stored["tokens"])
    prompt = _referred_to(stored, "prompt", Text, "", contexts)
    added = _referred_to(stored, "added_ids", TokenIds, [], contexts)
    held = PackedRanges.from_data(stored.pop("held")) if isinstance(stored.get("held"), dict) else None
    turn = _TURN.validate_python(stored)
    fields = vars(turn)  # nobody else has the record yet
    fields["held"] = held or PackedRanges.of(turn.held) or tuple(turn.held)
    fields["prompt"] = prompt or _kept(turn.prompt_text)
    try:
        fields["added_ids"] = added or _kept(turn.added)
    except struct.error:
        raise ValueError("its added_ids is not valid") from None
    meta = {name: held_once(value) for name, value in unread(turn.meta).items() if isinstance(value, Content)}
    for name, reference in stored.get(_LONG_META, {}).items():
        meta[name] = _opened(_LONG_META, Json if "is_json" in reference else Text, reference, contexts)
    if meta:
        fields["meta"] = Fields({**turn.meta, **meta})
    return turn


def contents_of(turn: TurnRecord) -> Iterator[Content[Any]]:
    """A saved turn's long values."""
    fields = vars(turn)
    values = (fields["prompt"], fields["added_ids"], *(turn.meta.unread.values() if type(turn.meta) is Fields else ()))
    return (value for value in values if isinstance(value, Content))


def _kept(inline: Content[Any]) -> Any:
    return held_once(inline) if inline.is_long else inline.read()


def _referred_to(stored: dict[str, Any], name: str, kind: type[Content[Any]], empty: Any, contexts: Contexts) -> Any:
    """Takes a reference out of the line, if the field has one."""
    if not isinstance(stored.get(name), dict):
        return None
    reference, stored[name] = stored[name], empty
    return _opened(name, kind, reference, contexts)


def _opened(name: str, kind: type[Content[Any]], reference: Any, contexts: Contexts) -> Content[Any]:
    try:
        return contexts.open(kind, reference)
    except (*DAMAGE, struct.error):
        raise ValueError(f"its {name} is not valid") from None
