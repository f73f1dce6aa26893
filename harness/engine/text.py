"""Turns a response's tokens into text as they come, and cuts it at a stop string."""

from bisect import bisect_right
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes each token behind the ones just before it, which settle its leading space."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._before: list[int] = []
        self._before_text = ""
        self.pending: list[int] = []  # tokens that end inside a character

    def push(self, token_id: int) -> str:
        self.pending.append(token_id)
        text = self._pending_text()
        return "" if text.endswith(_INCOMPLETE) else self._settle(text)

    def flush(self) -> str:
        return self._settle(self._pending_text()) if self.pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._before + self.pending)
        # Under byte fallback, one bad byte spoils the good ones before it too.
        return text[len(self._before_text) :] if text.startswith(self._before_text) else self._decode(self.pending)

    def _settle(self, text: str) -> str:
        alone = self._decode(self.pending)
        # Tokens that decode to nothing alone, such as a lone space or a special token, cannot settle the next.
        self._before = self.pending if alone else self._before + self.pending
        self._before_text = alone or self._decode(self._before)
        self.pending = []
        return text

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class ResponseText:
    """Releases only text that is final: no half character, and nothing that may yet become a stop string."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_strings: Sequence[str]) -> None:
        self._detokenizer, self._stop_strings = Detokenizer(tokenizer), stop_strings
        self._pieces: list[str] = []
        self._released = 0  # characters
        self._held = ""
        self._pushed = 0  # tokens
        # The points where whole tokens spell whole characters.
        self._tokens_at, self._characters_at = [0], [0]
        self.stopped = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def push(self, token_id: int) -> str:
        self._pushed += 1
        return self._release(self._detokenizer.push(token_id), final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._detokenizer.flush(), final=True)

    def settled(self) -> tuple[int, int]:
        """How many tokens the released text covers in full, and how many characters those spell."""
        point = bisect_right(self._characters_at, self._released) - 1
        return self._tokens_at[point], self._characters_at[point]

    def _release(self, new: str, final: bool) -> str:
        text = self._held + new
        if not self._detokenizer.pending:
            self._tokens_at.append(self._pushed)
            self._characters_at.append(self._released + len(text))

        starts = [start for stop in self._stop_strings if (start := text.find(stop)) >= 0]
        self.stopped = bool(starts)
        end = min(starts) if starts else len(text) if final else self._possible_start(text)
        piece, self._held = text[:end], text[end:]
        self._pieces.append(piece)
        self._released += end
        return piece

    def _possible_start(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return start
        return len(text)
