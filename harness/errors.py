"""The errors that users see."""

import errno
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_UNUSABLE_PLACE = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOLCK,
}


class InputError(ValueError):
    """A setting or file that cannot be used. The command line prints it and exits with status 2."""


class RunError(RuntimeError):
    """A launcher, a search or an answer could not go on. The command line prints it and exits with status 1."""


class WriteError(RunError):
    """A file cannot be written, as on a full disk."""


class WorkerLostError(RunError):
    """A launcher's worker was killed, or was never started."""


class Terminated(SystemExit):
    """A signal asked the command to stop."""


# No run is at fault for these, and none could go on.
OUTPUT_LOST = (BrokenPipeError, WriteError)


@contextmanager
def error_prefix(prefix: str) -> Iterator[None]:
    """Puts a prefix, such as a file and a line, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {error.strerror or first_line(error)}.") from error


@contextmanager
def named_place(advice: str) -> Iterator[None]:
    """Takes a place that may not be written for bad input. A disk that is full or failing is no fault of the input."""
    try:
        yield
    except WriteError as error:
        if getattr(error.__cause__, "errno", None) not in _UNUSABLE_PLACE:
            raise
        raise InputError(f"{error} {advice}") from error


def first_line(error: BaseException) -> str:
    """A library's message may run to a page."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_importable(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    # A user's folder of that name, such as datasets/, is found as a namespace package, which has no origin.
    return spec is not None and spec.origin is not None


def require_extra(package: str, extra: str, needed_by: str) -> None:
    if not is_importable(package):
        raise missing_extra(extra, needed_by)


def missing_extra(extra: str, needed_by: str) -> InputError:
    # The project is on no package index, so `pip install harness[...]` could fetch someone else's package.
    return InputError(f"{needed_by} needs the extra {extra}. In the harness's checkout, run: pip install '.[{extra}]'")
