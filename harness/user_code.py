"""Runs users' own strategies and metrics: it imports them, and says where they crashed."""

import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from harness.errors import InputError, RunError, first_line

# The top-level modules that have been imported for a user.
_imported: set[str] = set()


def is_user_code(target: object) -> bool:
    """Tells whether a `_target_` names code from outside the harness."""
    return "." in str(target) and not str(target).startswith("harness.")


def import_target(key: str, target: str) -> Any:
    if str(Path.cwd()) not in sys.path:  # last, so that it hides no installed package
        sys.path.append(str(Path.cwd()))
    watch_module(target.partition(":")[0])
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:  # importing runs the user's module
        raise InputError(f"{key}={target} cannot be imported: {first_line(error)}{_crash_site(error)}") from error


def watch_module(name: str) -> None:
    """Makes `cause_of` report the lines of this module and of its package."""
    _imported.add(name.partition(".")[0])


def cause_of(error: Exception) -> str:
    """Describes an error in a line or two. One that came through a user's code gets its file and line."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}{_crash_site(error)}"


def _crash_site(error: Exception) -> str:
    """Finds the innermost line of a user's module, or of a module that lies beside one."""
    site = ""
    folders = set()
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        is_named = frame.f_globals.get("__name__", "").partition(".")[0] in _imported
        if is_named or file.parent in folders:
            folders.add(file.parent)
            site = f"\nIt was raised in {file}, line {line}, in {frame.f_code.co_name}."
    return site
