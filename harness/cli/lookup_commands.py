"""`list` and `diff` on the command line."""

from collections.abc import Sequence
from pathlib import Path

from harness.terminal.diff import print_diff
from harness.terminal.listing import print_sweeps
from harness.workflows.diffing import diff
from harness.workflows.listing import default_folder, list_sweeps


def show_list(names: Sequence[str]) -> None:
    folder = Path(names[0]).expanduser() if names else default_folder()
    print_sweeps(list_sweeps(folder), folder)


def show_diff(names: Sequence[str]) -> None:
    a, b = (Path(name).expanduser() for name in names)
    print_diff(diff(a, b))
