"""Imports users' own code: strategies and metrics."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from harness.errors import InputError, first_line


def is_outside(target: object) -> bool:
    """Whether finding it would import code from outside the harness."""
    return "." in str(target) and not str(target).startswith("harness.")


def import_target(key: str, target: str) -> Any:
    if str(Path.cwd()) not in sys.path:  # last, so that it hides no installed package
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:  # importing runs the user's module
        raise InputError(f"{key}={target} cannot be imported: {first_line(error)}") from error
