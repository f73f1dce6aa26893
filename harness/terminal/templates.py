"""Prints templates, with the whitespace and special tokens that would otherwise be missed."""

import re
from collections.abc import Collection, Sequence

from rich.columns import Columns
from rich.console import Console
from rich.text import Text

from harness.terminal.escaping import printable

_SIGNS = {" ": "·", "\t": "→", "\n": "↵"}
# All but a lone space between two words.
_NOTABLE_SPACE = re.compile(r"((?:[\t\n]|(?<!\S) | (?!\S))+)")


def print_names(options: Sequence[str], fastchat_names: Sequence[str]) -> None:
    console = Console(highlight=False)
    for heading, names in (("template=NAME", options), ("template=fastchat template.name=NAME", fastchat_names)):
        console.print(Text(heading, "bold"), Columns(map(Text, names), padding=(0, 2)), "")
    console.print(Text("template=jinja template.path=FILE", "bold"), "")
    console.print(Text("To see a conversation through some: templates NAME FILE ... [model=...]", "dim"))


def print_rendering(title: str, text: str, tokens: int, stops: Sequence[str], special: Collection[str]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(Text(printable(f"{title} · {tokens:,} tokens"), "bold"))
    console.print(_visible(text, special, breaks_lines=True))
    shown = Text("  ").join(_visible(stop, special, breaks_lines=False) for stop in stops)
    console.print(Text("Stops at: ", "dim").append(shown).append("\n"))


def print_legend(model_name: str) -> None:
    legend = f"↵ newline  → tab  · space, unless alone between words  ⟦ ⟧ special token of {model_name}"
    Console(highlight=False).print(Text(printable(legend), "dim"))


def _visible(text: str, special: Collection[str], breaks_lines: bool) -> Text:
    tokens = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
    shown = Text()
    for number, part in enumerate(re.split(f"({tokens})", text)):
        if number % 2:
            shown.append(printable(f"⟦{part}⟧"), "bold magenta")
            continue
        for index, words in enumerate(_NOTABLE_SPACE.split(part)):
            if index % 2:
                signs = words.translate(str.maketrans(_SIGNS))
                shown.append(signs.replace("↵", "↵\n") if breaks_lines else signs, "yellow")
            else:
                shown.append(printable(words))
    return shown
