"""Turns a response's tokens into text as they come, follows it through its reasoning, and cuts it at a stop string."""

import copy
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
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

INCOMPLETE = "\ufffd"
# In tokens. A character has four bytes at most, so a longer wait means stray bytes or tokens that straddle characters.
_LONGEST_WAIT = 16
_LONGEST_PART = 3  # of a character that is not yet whole


class Detokenizer:
    """Decodes each token behind the ones just before it, which settle its leading space."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, in_mid_text: bool = False) -> None:
        """SentencePiece drops the space at a text's start. `in_mid_text` says that the tokens are not at one."""
        self._tokenizer = tokenizer
        self._before: list[int] = tokenizer.encode("a", add_special_tokens=False) if in_mid_text else []
        self._before_text = self._decode(self._before)
        self.pending: list[int] = []  # tokens that end inside a character

    def push(self, token_id: int) -> str:
        self.pending = [*self.pending, token_id]  # no list is changed in place, so that a shallow copy is a fork
        text = self._text_of(self.pending)
        if not text.endswith(INCOMPLETE):
            return self._settle(text, len(self.pending))
        if len(self.pending) > _LONGEST_WAIT:
            head = self._text_of(self.pending[:-_LONGEST_PART])
            tail = self._decode(self.pending[-_LONGEST_PART:])
            if head + tail == text:
                return self._settle(head, len(self.pending) - _LONGEST_PART)
        return ""

    def flush(self) -> str:
        return self._settle(self._text_of(self.pending), len(self.pending)) if self.pending else ""

    def _text_of(self, token_ids: list[int]) -> str:
        text = self._decode(self._before + token_ids)
        # Under byte fallback, one bad byte spoils the good ones before it too.
        return text[len(self._before_text) :] if text.startswith(self._before_text) else self._decode(token_ids)

    def _settle(self, text: str, count: int) -> str:
        settled = self.pending[:count]
        self.pending = self.pending[count:]
        # Tokens that decode to nothing alone cannot settle the next. A lone space can, at the very start.
        alone = self._decode(settled)
        if alone:
            self._before = settled
            self._before_text = alone
        elif not self._before_text and not self._tokenizer.decode(settled):
            self._before = self._before + settled
            self._before_text = self._decode(self._before)
        return text

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class _ContextDetokenizer(Detokenizer):
    """Spells out special tokens, and remembers what it has decoded, since a long text repeats its pairs of tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._known: dict[tuple[int, ...], str] = {}
        super().__init__(tokenizer)

    def _decode(self, token_ids: list[int]) -> str:
        key = tuple(token_ids)
        if key not in self._known:
            self._known[key] = str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
        return self._known[key]


def token_texts(tokenizer: PreTrainedTokenizerBase, context: Sequence[int]) -> list[str]:
    """The text that each token adds. A character that several tokens spell belongs to the last of them."""
    detokenizer = _ContextDetokenizer(tokenizer)
    texts = list(map(detokenizer.push, context))
    texts[-1] += detokenizer.flush()
    return texts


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


class ResponseText:
    """Releases only text that is final: no half character, and nothing that may yet become a stop string."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_strings: Sequence[str],
        reasoning: ReasoningReader | None = None,
        in_mid_text: bool = False,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, in_mid_text)
        self._reasoning = reasoning
        # Stop strings end only the answer, unless one of them is there to end the reasoning.
        ends_reasoning = reasoning is not None and any(map(reasoning.tags.closing.search, stop_strings))
        self._spares_reasoning = bool(stop_strings) and not ends_reasoning
        self._stop_strings = stop_strings
        self._pieces: list[str] = []
        self._released = 0  # characters
        self._held = ""
        self._pushed = 0  # tokens
        # The points where whole tokens spell whole characters.
        self._tokens_at = [0]
        self._characters_at = [0]
        self.stopped = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def push(self, token_id: int) -> str:
        self._pushed += 1
        return self._release(token_id, self._detokenizer.push(token_id))

    def finish(self) -> str:
        return "" if self.stopped else self._release(None, self._detokenizer.flush())

    def parts(self) -> ResponseParts | None:
        """The reasoning and the answer of a response that has ended, or None if its whole text is the answer."""
        parts = self._reasoning.parts() if self._reasoning else None
        if parts is None or not self.stopped:
            return parts
        # The reader has seen the stop string, which is no part of the response.
        answer = parts.final_response
        if parts.reasoning and not answer:
            return replace(parts, reasoning=parts.reasoning.removesuffix(self._held.rstrip()).rstrip())
        return replace(parts, final_response=answer[: min(self._stop_places(answer), default=len(answer))])

    def fork(self) -> Self:
        """The copy lacks the text released so far, so its cost is constant."""
        forked = copy.copy(self)
        point = self._settled_point()
        forked._detokenizer = copy.copy(self._detokenizer)
        forked._reasoning = self._reasoning.fork() if self._reasoning and self._spares_reasoning else None
        forked._pieces = []
        forked._tokens_at = self._tokens_at[point:]
        forked._characters_at = self._characters_at[point:]
        return forked

    @property
    def settled_tokens(self) -> int:
        """The number of tokens that the released text covers in full."""
        return self._tokens_at[self._settled_point()]

    @property
    def settled_characters(self) -> int:
        """The number of characters that those tokens spell."""
        return self._characters_at[self._settled_point()]

    def _settled_point(self) -> int:
        return bisect_right(self._characters_at, self._released) - 1

    def _release(self, token_id: int | None, new: str) -> str:
        """Takes the text of a token, or with no token the response's last text."""
        text = self._held + new
        answer_start = self._follow_reasoning(token_id, new, text)
        if not self._detokenizer.pending:
            self._tokens_at.append(self._pushed)
            self._characters_at.append(self._released + len(text))

        starts = self._stop_places(text, answer_start)
        self.stopped = bool(starts)
        if starts:
            end = min(starts)
        elif token_id is None:
            end = len(text)
        else:
            end = self._possible_start(text, answer_start)
        piece = text[:end]
        self._held = text[end:]
        self._pieces.append(piece)
        self._released += end
        return piece

    def _follow_reasoning(self, token_id: int | None, new: str, unreleased: str) -> int:
        """Returns the place in the unreleased text from which stop strings count."""
        reader = self._reasoning
        if reader is None:
            return 0
        was_waiting = self._spares_reasoning and reader.awaits_answer
        reader.push(token_id, new)
        if self._spares_reasoning and reader.awaits_answer:
            return len(unreleased)
        return max(0, unreleased.rfind(reader.answer)) if was_waiting else 0

    def _stop_places(self, text: str, first: int = 0) -> list[int]:
        places = (text.find(stop, first) for stop in self._stop_strings)
        return [place for place in places if place >= 0]

    def _possible_start(self, text: str, first: int) -> int:
        """The first place from which the text's end could grow into a stop string, or else its length."""
        for start in range(first, len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return start
        return len(text)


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
