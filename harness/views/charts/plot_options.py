"""What a user sets on a plot: its words and its logarithmic axes."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from harness.errors import InputError

_LONGEST = 200  # characters; more would leave no room for the plot


@dataclass(frozen=True)
class PlotOptions:
    """None leaves a label to the plot, and an empty text removes it."""

    xlabel: str | None = None
    ylabel: str | None = None
    title: str | None = None
    log: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, text in (("xlabel", self.xlabel), ("ylabel", self.ylabel), ("title", self.title)):
            if text is None:
                continue
            if not isinstance(text, str):
                raise InputError(f"--{name} takes text, and not {text!r}.")
            if len(text) > _LONGEST or text.count("\n") > 3:
                raise InputError(f"--{name} is too long for a plot. It takes {_LONGEST} characters, on up to 4 lines.")
            unprintable = [letter for letter in text if unicodedata.category(letter) in ("Cc", "Cs") and letter != "\n"]
            if unprintable:
                raise InputError(f"--{name} has the character {unprintable[0]!a}, which cannot be drawn.")
        for axis in self.log:
            if axis not in ("x", "y"):
                raise InputError(f"--log takes x or y, and not {axis!r}. For both axes, give it twice.")
