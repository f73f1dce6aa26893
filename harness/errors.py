"""The errors that users see, and the wording they share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_MOST_CHOICES_LISTED = 10


class InputError(ValueError):
    """A setting or file that cannot be used. The command line prints it and exits with status 2."""


class RunError(RuntimeError):
    """A launcher, a search or an answer could not go on. The command line prints it and exits with status 1."""


class WriteError(RunError):
    """A file cannot be written, as on a full disk."""


# No run is at fault for these, and none could go on.
OUTPUT_LOST = (BrokenPipeError, WriteError)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {error.strerror or first_line(error)}.") from error


def suggest(typed: str, choices: Iterable[str]) -> str:
    """A sentence with the valid choice nearest to `typed`, or with all of them where none is near."""
    options = sorted(choices)
    few = len(options) <= _MOST_CHOICES_LISTED
    nearest = difflib.get_close_matches(typed, options, n=1, cutoff=0.6 if few else 0.0)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose message may run to a page."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def cause_of(error: Exception) -> str:
    """Our own errors are written to be read. Any other is named by its type."""
    return str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {first_line(error)}"
