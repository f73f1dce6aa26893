"""Prints the list of sweeps in a folder."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from harness.views.terminal.progress import printable
from harness.wording import counted

_INDENT = "  "


def print_sweeps(sweeps: pd.DataFrame, folder: Path) -> None:
    """Prints a short block for each sweep. A table would leave a finding no room."""
    console = Console(highlight=False, soft_wrap=True)
    place = "the current folder" if folder == Path() else printable(str(folder))
    if sweeps.empty:
        console.print(Text(f"There are no sweeps below {place}."))
        return
    for sweep in sweeps.to_dict("records"):
        console.print(Text("\n").join(_block(sweep, console)), end="\n\n")
    sentences = [f"Found {counted(len(sweeps), 'sweep')} below {place}."]
    damaged = sweeps["problem"].notna()
    if damaged.any():
        sentences.append(f"{damaged.sum():,} of them cannot be read.")
    unread = (sweeps["finished"] > 0) & sweeps["finding"].isna() & ~damaged
    if unread.any():
        sentences.append(f"No finding is saved for {unread.sum():,} of them. `list PATH` gives one's finding.")
    console.print(Text(" ".join(sentences)), soft_wrap=not console.is_terminal)


def _block(sweep: Mapping[Any, Any], console: Console) -> Iterator[Text]:
    """Lays out one sweep. Paths and commands are never wrapped, so that they can be copied."""

    def wrapped(text: str, style: str = "") -> Iterator[Text]:
        for line in Text(printable(text), style).wrap(console, console.width - len(_INDENT)):
            line.rstrip()
            yield Text(_INDENT) + line

    yield Text(printable(sweep["path"]), "bold")
    if pd.notna(sweep["problem"]):
        yield Text(printable(f"{_INDENT}Damaged: {sweep['problem']}"), "red")
        return
    is_finished = sweep["finished"] == sweep["runs"]
    when = sweep["when"].to_pydatetime().astimezone()
    yield from wrapped(f"{when:%Y-%m-%d %H:%M} · {sweep['status']}", "" if is_finished else "yellow")
    yield from wrapped(f"{sweep['model']} · task={sweep['task']}", "dim")
    if sweep["swept"]:
        yield from wrapped(f"Swept: {sweep['swept']}", "cyan")
    if pd.notna(sweep["finding"]):
        yield from wrapped(sweep["finding"])
    if not is_finished:
        yield Text(printable(f"{_INDENT}To finish it: harness resume {shlex.quote(sweep['path'])}"), "yellow")
