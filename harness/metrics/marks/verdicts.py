"""Answers to a closed question, such as yes or no."""

import re

from harness.metrics.marks.texts import answering_part, is_denied, normalised

# A response that has one word of a group often has another too.
_GROUPS = (("yes", "no", "maybe"), ("true", "false"), ("valid", "invalid"), ("positive", "negative", "neutral"))
# These have other uses, as in "no doubt" and "maybe later".
_ONLY_ALONE = ("no", "maybe")
_GOES_ON = re.compile(
    r"-\w|[ \t]+(?!(?:because|since|as|and|but|so|is|it|he|she|they|we|i|you|the|there|this|not)\b)\w", re.IGNORECASE
)


def group_of(reference: str) -> tuple[str, ...] | None:
    return next((group for group in _GROUPS if normalised(reference) in group), None)


def extract(response: str, group: tuple[str, ...]) -> str | None:
    """Gives the verdict that opens a response, or else the last. One that ends its clause goes before any other."""
    any_verdict = rf"\b(?:{'|'.join(group)})\b"
    # "Yes or no" repeats the question.
    text = re.sub(
        rf"{any_verdict}(?:\W{{0,2}}(?: or |/)\W{{0,2}}{any_verdict})+", "_", answering_part(response).lower()
    )
    alone: list[str] = []
    others = []
    for match in re.finditer(any_verdict, text):
        verdict = match[0]
        if is_denied(text, match.start()):
            if len(group) > 2:
                continue
            verdict = group[1 - group.index(verdict)]
        if _GOES_ON.match(text, match.end()):
            if verdict not in _ONLY_ALONE:
                others.append(verdict)
        elif not alone and not others and re.fullmatch(r"\W*(?:not )?", text[: match.start()]):
            return verdict
        else:
            alone.append(verdict)
    return next(reversed(alone or others), None)
