"""Fits users' names into a chart, so that two different ones never read the same."""

import re
from collections import defaultdict
from collections.abc import Iterable

_LONGEST = 44
_HEAD = 14
_BEFORE_DIFFERENCE = 8
_KEY_LETTERS = (8, 5, 3)  # tried in turn


def short_labels(labels: Iterable[object]) -> list[str]:
    """Cuts long labels in the middle, or around the place where they differ from those that would look like them."""
    texts = ["".join(mark if mark.isprintable() else " " for mark in str(label)) for label in labels]
    shown = {text: _cut(text) for text in texts}
    for alike in _lookalikes(shown):
        columns = enumerate(zip(*alike, strict=False))
        difference = next((at for at, letters in columns if len(set(letters)) > 1), min(map(len, alike)))
        start = max(_HEAD, difference - _BEFORE_DIFFERENCE)
        shown |= {text: f"{text[:_HEAD]}…{text[start : start + _LONGEST - _HEAD - 2]}…" for text in alike}
    for alike in _lookalikes(shown):
        shown |= {text: f"{shown[text]} ({number})" for number, text in enumerate(alike, start=1)}
    return [shown[text] for text in texts]


def _cut(text: str) -> str:
    """Shortens the keys of any `key=value` first, since a value that is cut would read as another."""
    for letters in _KEY_LETTERS:
        if len(text) > _LONGEST:
            text = re.sub(rf"\b(\w{{{letters}}})[\w…]{{2,}}=", r"\1…=", text)
    return text if len(text) <= _LONGEST else f"{text[:20]}…{text[21 - _LONGEST :]}"


def _lookalikes(shown: dict[str, str]) -> list[list[str]]:
    by_label = defaultdict(list)
    for text, label in shown.items():
        by_label[label].append(text)
    return [texts for texts in by_label.values() if len(texts) > 1]
