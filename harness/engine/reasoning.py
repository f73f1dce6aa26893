"""Follows a response through its reasoning into its answer, token by token."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from transformers import PreTrainedTokenizerBase

from harness.errors import InputError, first_line
from harness.reasoning import (
    REASONING_FIELDS,
    USUAL_TAGS,
    ReasoningTags,
    ResponseParts,
    ends_inside_reasoning,
    names_reasoning,
    paired,
    split_at_tags,
)

_ANCHORS = ("start_anchor", "start_anchor_pattern")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
# gpt-oss's channels. Its tokenizer was published without a schema that transformers reads.
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open_pattern": r"<\|channel\|>(?:analysis|commentary)<\|message\|>", "close": "<|end|>"},
        "content": {"open_pattern": r"<\|channel\|>final[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>"},
    },
}


class ReasoningReader(Protocol):
    tags: ReasoningTags

    @property
    def awaits_answer(self) -> bool:
        """Whether reasoning has begun, and the answer has not."""

    @property
    def answer(self) -> str:
        """The answer so far, after the reasoning."""

    def push(self, token_id: int | None, text: str) -> None:
        """Takes a token and the text that it adds, or only the text that was held back at the end."""

    def fork(self) -> Self: ...

    def parts(self) -> ResponseParts | None:
        """The parts of a response that has ended, or None if its whole text is the answer."""


class ReasoningFormat:
    """How a tokenizer's model marks its reasoning: by the tokenizer's response schema, or else by tags."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        special_ids: Mapping[str, int],
        template_tags: ReasoningTags = USUAL_TAGS,
    ) -> None:
        self._tokenizer = tokenizer
        self._tags = ReasoningTags((*paired(filter(names_reasoning, tokenizer.get_added_vocab())), *template_tags.own))
        self._schema = _reduced(getattr(tokenizer, "response_template", None))
        if self._schema is None and special_ids.keys() >= {"<|channel|>", "<|message|>", "<|end|>"}:
            self._schema = _reduced(_HARMONY)
        # Decoding leaves special tokens out, so the readers spell them.
        self._spellings = {
            token_id: token
            for token, token_id in special_ids.items()
            if self._schema or self._tags.opening.fullmatch(token) or self._tags.closing.fullmatch(token)
        }
        try:
            self.reader("")
        except ValueError as error:
            raise InputError(f"The tokenizer's response_template cannot be read: {first_line(error)}") from error

    def reader(self, header: str) -> ReasoningReader:
        """`header` is the text of the assistant's turn that the prompt already holds. A reader serves one answer."""
        if self._schema is None:
            return _TagReader(header, self._spellings, self._tags)
        parser = self._tokenizer.get_response_parser(self._schema, prefix=header)
        return _SchemaReader(parser, self._spellings, self._tags)

    def closes_reasoning(self, token: str) -> bool:
        if self._schema is None:
            return bool(self._tags.closing.fullmatch(token))
        field = self._schema["fields"]["thinking"]
        return token in str(field.get("close")) or token in field.get("close_pattern", "").replace("\\", "")


class _TagReader:
    def __init__(self, header: str, spellings: Mapping[int, str], tags: ReasoningTags) -> None:
        self.tags = tags
        self._spellings = spellings
        self._opened = ends_inside_reasoning(header, tags)
        self._text = ""
        self._tokens = 0
        self._closed: tuple[int, int] | None = None  # the characters and tokens up to the end of the closing tag

    @property
    def awaits_answer(self) -> bool:
        if self._closed is None:
            return self._opened or bool(self.tags.leading.match(self._text))
        return not self.answer

    @property
    def answer(self) -> str:
        return self._text[self._closed[0] :].lstrip() if self._closed else ""

    def push(self, token_id: int | None, text: str) -> None:
        seen = len(self._text)
        self._text += text
        if token_id is not None:
            self._tokens += 1
            self._text += self._spellings.get(token_id, "")
        if self._closed is None:
            closing = self.tags.end_of_reasoning(self._text, max(0, seen - self.tags.longest))
            if closing:
                self._closed = (closing.end(), self._tokens)

    def fork(self) -> Self:
        return copy.copy(self)

    def parts(self) -> ResponseParts | None:
        reasoning, answer = split_at_tags(self._text, self._opened, self.tags)
        if reasoning is None:
            return None
        return ResponseParts(reasoning, answer, self._closed[1] if self._closed else self._tokens)


class _SchemaReader:
    def __init__(self, parser: Any, spellings: Mapping[int, str], tags: ReasoningTags) -> None:
        self.tags = tags
        self._parser = parser
        self._spellings = spellings
        self._spelled: frozenset[str] = frozenset()
        self._texts = {"thinking": "", "content": ""}
        self._tokens = 0
        self._reasoning_tokens = 0
        self._is_reasoning = False
        self._has_ended = False
        self._take([event for event in parser.initial_events if event["type"] != "region_chunk"])
        self._has_reasoned = self._is_reasoning

    @property
    def awaits_answer(self) -> bool:
        return self._has_reasoned and not self.answer

    @property
    def answer(self) -> str:
        return self._visible("content").lstrip()

    def push(self, token_id: int | None, text: str) -> None:
        if token_id is not None:
            self._tokens += 1
            if token_id in self._spellings:
                self._spelled |= {self._spellings[token_id]}
                text += self._spellings[token_id]
        self._take(self._parser.feed(text))

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._parser = copy.deepcopy(self._parser)
        forked._texts = dict(self._texts)
        return forked

    def parts(self) -> ResponseParts | None:
        if not self._has_ended:
            self._has_ended = True
            self._take(self._parser.finalize()[1])
        if self._has_reasoned:
            return ResponseParts(self._visible("thinking").strip(), self.answer, self._reasoning_tokens)
        # Even without reasoning, the response's text has the name of the answer's channel, which the answer lacks.
        return ResponseParts(None, self._visible("content"), 0) if self._spelled and self.answer else None

    def _take(self, events: list[dict[str, Any]]) -> None:
        was_reasoning = self._is_reasoning
        for event in events:
            if event["type"] == "region_chunk":
                self._texts[event["field"]] += event["text"]
            elif event["field"] == "thinking":
                self._is_reasoning = event["type"] == "region_open"
                self._has_reasoned = True
                was_reasoning = True
        if was_reasoning:
            self._reasoning_tokens = self._tokens

    def _visible(self, field: str) -> str:
        text = self._texts[field]
        for token in self._spelled:
            text = text.replace(token, "")
        return text


def _reduced(schema: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Keeps only where a schema's reasoning and answer begin and end. A schema without reasoning becomes None."""
    fields = (schema or {}).get("fields", {})
    reasoning = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
    if schema is None or reasoning is None:
        return None
    kept = {"thinking": reasoning, "content": fields.get("content", {})}
    return _only(schema, _ANCHORS) | {"fields": {name: _only(field, _DELIMITERS) for name, field in kept.items()}}


def _only(entries: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: entries[key] for key in keys if key in entries}
