"""Small pieces of the sentences that users read."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence

# Takes a remark or a warning for the user.
Note = Callable[[str], None]

_MOST_CHOICES_LISTED = 10


def counted(count: int, noun: str) -> str:
    """Gives "1 run" or "1,200 runs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    """Gives "a, b and c"."""
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def with_brackets(text: str, aside: str) -> str:
    """Gives "text (aside)", or the text alone if the aside is empty."""
    return f"{text} ({aside})" if aside else text


def suggest(typed: str, choices: Iterable[str]) -> str:
    """Gives a sentence with the valid choice nearest to `typed`, or with all of them where none is near."""
    options = sorted(choices)
    are_few = len(options) <= _MOST_CHOICES_LISTED
    nearest = difflib.get_close_matches(typed, options, n=1, cutoff=0.6 if are_few else 0.0)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(options)}."


def describe_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> str:
        return "none" if value is None else str(value)

    return [
        f"{name} was {shown(old.get(name))}, now {shown(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
