"""Where a chat's messages come from: a line editor, or a pipe."""

import io
import sys
from collections.abc import Collection, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle


def piped_lines() -> Iterator[str]:
    """Yields the lines of standard input, as UTF-8 whatever the locale. A bad byte spoils only its own line."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    for line in sys.stdin:
        yield line.removesuffix("\n").removesuffix("\r")


def edited_lines(commands: Collection[str]) -> Iterator[str]:
    """Yields lines from a line editor until Ctrl-D. Ctrl-C clears the line."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        [("bold ansicyan", "> ")],
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield editor.prompt()
        except KeyboardInterrupt:
            print("To leave, press Ctrl-D or type /exit.", file=sys.stderr)
        except EOFError:
            return
