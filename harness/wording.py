"""Small pieces of the sentences that users read."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence

# Takes a remark or a warning for the user.
Note = Callable[[str], None]

_MOST_CHOICES_LISTED = 20
_NEAR = 0.6  # difflib's own measure of a close match


def counted(count: int, noun: str) -> str:
    """As in "1 run" or "1,200 runs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def in_bytes(count: int) -> str:
    """As in "16.1 GB" or "0.4 MB"."""
    if count < 1e5:
        return f"{count / 1e3:,.0f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    """As in "a, b and c"."""
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def with_brackets(text: str, aside: str) -> str:
    """As in "text (aside)", or the text alone if the aside is empty."""
    return f"{text} ({aside})" if aside else text


def nearest(typed: str, choices: Iterable[str]) -> str | None:
    """The choice that `typed` is most like, if it is near enough to be a slip for it."""
    # All the keys of a group begin alike, and so do all flags.
    opening = "--" if typed.startswith("--") else typed[: typed.rfind(".") + 1]

    def likeness(choice: str) -> float:
        shared = opening if choice.startswith(opening) else ""
        if typed.startswith(f"{choice}."):  # a group is no slip for one of its keys
            return 0
        return difflib.SequenceMatcher(None, choice.removeprefix(shared), typed.removeprefix(shared)).ratio()

    best = max(sorted(choices), key=likeness, default=None)
    return best if best is not None and likeness(best) >= _NEAR else None


def suggest(typed: str, choices: Iterable[str]) -> str:
    """A sentence with the valid choice nearest to `typed`, or with the choices where none is near."""
    options = sorted(choices)
    meant = nearest(typed, options)
    if meant is not None:
        return f"Did you mean {meant}?"
    if len(options) > _MOST_CHOICES_LISTED:
        options[_MOST_CHOICES_LISTED:] = [f"and {len(options) - _MOST_CHOICES_LISTED:,} more"]
    return f"Choose from: {', '.join(options)}."


def describe_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> str:
        return "none" if value is None else str(value)

    return [
        f"{name} was {shown(old.get(name))}, now {shown(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def ordinal(number: int) -> str:
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{ending}"
