"""Prints a prompt for `--dry-run`, of a sweep or of a judge."""

from rich.console import Console
from rich.text import Text

from harness.terminal.escaping import printable

_MOST_CHARACTERS = 3000


def print_prompt(console: Console, heading: str, prompt: str) -> None:
    text = Text(printable(prompt[:_MOST_CHARACTERS]), "cyan")
    if len(prompt) > _MOST_CHARACTERS:
        text.append(f"… ({len(prompt) - _MOST_CHARACTERS:,} more characters)", "dim")
    console.print(Text(printable(heading), "bold"), soft_wrap=True)
    console.print(text, end="\n\n", soft_wrap=True)
