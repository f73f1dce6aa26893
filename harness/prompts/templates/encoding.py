"""Turns a template's text into token ids, and finds what ends an answer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from harness.errors import InputError
from harness.prompts.templates.template import Template, leading_tag
from harness.records import first_difference

# Texts that tokenizers rarely join to what follows.
_ANCHORS = ("0", "\n", "a")
# A tokenizer takes over 100 bytes for each character, and aborts the process where it cannot get them.
_MOST_CHARACTERS = 50_000_000
# Cutting a text changes only the tokens of its last word, which are far fewer than these.
_UNSETTLED_TOKENS = 256
_USUAL_TOKEN_CHARACTERS = 5
# The runs of a shared batch encode each prompt one after another, while the device waits.
_REMEMBERED_LENGTHS = range(2000, 2_000_000)


@dataclass(frozen=True)
class Stops:
    token_ids: frozenset[int]
    strings: tuple[str, ...]


def require_encodable(characters: int, named: str) -> None:
    if characters > _MOST_CHARACTERS:
        raise InputError(
            f"{named} has {characters:,} characters, and at most {_MOST_CHARACTERS:,} are encoded at once."
        )


def _encode(tokenizer: PreTrainedTokenizerBase, text: str) -> Sequence[int]:
    return tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))


_encode_remembered = lru_cache(maxsize=16)(_encode)


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, for_encoder: bool = False) -> None:
        """`for_encoder` is for an encoder-decoder model, which reads each context whole."""
        self._tokenizer = tokenizer
        self.for_encoder = for_encoder
        plain = self.plain("a")
        marked = list(tokenizer.encode("a"))
        # What the tokenizer puts around a text. The suffix would end a stream, so only an encoder gets it.
        start = marked.index(plain[0]) if plain and plain[0] in marked else None
        self._prefix, self.suffix = ([], []) if start is None else (marked[:start], marked[start + len(plain) :])
        self.special_ids = {
            token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
        }

    def plain(self, text: str) -> list[int]:
        require_encodable(len(text), "A text")
        encode = _encode_remembered if len(text) in _REMEMBERED_LENGTHS else _encode
        return list(encode(self._tokenizer, text))

    def opening(self, text: str) -> list[int]:
        """Encodes the start of a stream, with one beginning-of-text token if the tokenizer uses one."""
        ids = self.plain(text)
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def first_tokens(self, text: str, count: int) -> list[int]:
        """The first tokens of `opening`. It encodes little more of the text than they need."""
        characters = _USUAL_TOKEN_CHARACTERS * (count + _UNSETTLED_TOKENS)
        while True:
            ids = self.opening(text[:characters])
            if len(ids) >= count + _UNSETTLED_TOKENS or characters >= len(text):
                return ids[:count]
            characters *= 2

    def continuation(self, text: str) -> list[int]:
        """Encodes text in mid-stream, behind an anchor, since SentencePiece puts a space before a text's start."""
        for anchor in _ANCHORS:
            head = self.plain(anchor)
            ids = self.plain(anchor + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.plain(text)

    def tokens_covering(self, head: list[int], ids: list[int]) -> int:
        """Counts the tokens of `ids` up to the one in which the text of `head` ends."""
        common = first_difference(head, ids)
        if common is None or common == len(head):
            return len(head)
        wanted = len(self.as_text(head[common:]))
        ends = range(common + 1, len(ids))
        return next((end for end in ends if len(self.as_text(ids[common:end])) >= wanted), len(ids))

    def loses_characters(self, text: str) -> bool:
        unknown = self._tokenizer.unk_token_id
        return unknown is not None and self.plain(text).count(unknown) > text.count(self._tokenizer.unk_token)

    def as_text(self, ids: Sequence[int]) -> str:
        """Decodes tokens as the model sees them, with the special ones."""
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def dropped_space(self, ids: list[int]) -> str:
        """The space that these tokens begin with in mid-stream, if decoding them alone drops it."""
        anchor = self.plain(_ANCHORS[0])
        first = ids[:1]
        together, *apart = (self._tokenizer.decode(part) for part in (anchor + first, anchor, first))
        return " " if together == f"{apart[0]} {apart[1]}" else ""

    def stops(
        self,
        template: Template,
        stop_strings: Sequence[str],
        model_end_ids: Iterable[int],
        closes_reasoning: Callable[[str], bool] = lambda token: False,
    ) -> Stops:
        """Special tokens are absent from decoded text, so a stop string that is one becomes an end token."""
        for string in stop_strings:
            hidden = next((token for token in self.special_ids if token in string), None)
            if hidden and string not in self.special_ids:
                raise InputError(f"The stop string {string!r} can never match: give the token {hidden} on its own.")
        closing = [token for token in self._closing_tokens(template) if not closes_reasoning(token)]
        strings = dict.fromkeys((*template.stop_strings, *stop_strings, *closing))
        token_ids = {*model_end_ids, *template.stop_token_ids}
        token_ids.update(self.special_ids[string] for string in strings if string in self.special_ids)
        return Stops(frozenset(token_ids), tuple(string for string in strings if string not in self.special_ids))

    def _closing_tokens(self, template: Template) -> Iterator[str]:
        """Yields the tokens that end a last answer and an earlier one; generation configs often omit them.

        A template that was made for another tokenizer has tags such as `</s>`, which this one spells out as text.
        """
        for closing in template.closings():
            special = max(filter(closing.startswith, self.special_ids), key=len, default=None)
            token = special or leading_tag(closing)
            if token:
                yield token
