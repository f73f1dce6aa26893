"""Keeps an answer that spells a special token, such as the end of a turn, from acting as one on a local judge."""

import re

from harness.templates.encoding import Encoder

# Unicode keeps this one for a program's own use.
_CUT = "\ufdd0"


class TextEncoder(Encoder):
    """The template's special tokens stay special, and those in a text that went through `guarded` are spelled out."""

    def guarded(self, text: str) -> str:
        """Marks a cut after the first character of each special token."""
        tokens = [token for token in self.special_ids if len(token) > 1 and token in text]
        if not tokens:
            return text
        return re.sub(f"(?={'|'.join(map(re.escape, tokens))})(.)", rf"\1{_CUT}", text, flags=re.DOTALL)

    def plain(self, text: str) -> list[int]:
        first, *others = text.split(_CUT)
        return super().plain(first) + [token_id for piece in others for token_id in self.continuation(piece)]
