"""The command line."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from harness.commands.dispatch import BAD_INPUT, FAILED, INTERRUPTED, dispatch
from harness.errors import InputError, RunError, Terminated, first_line
from harness.files.secrets import redacted
from harness.files.text import require_text
from harness.files.user_code import exit_as_failure
from harness.python_gc import own_process
from harness.views.terminal.progress import printable


def program() -> int:
    exit_on_termination()
    with own_process():
        return main()


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # answers hold characters that an older locale lacks
    try:
        words = list(sys.argv[1:] if arguments is None else arguments)
        require_text(words)
        with exit_as_failure():
            status = dispatch(words)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except (InputError, RunError) as error:
        _say(str(error))
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except MemoryError:
        _say("Memory ran out.")
    except BrokenPipeError:
        pass  # the reader has had enough, as `head` does
    except OSError as error:
        _say(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or first_line(error)}.")
    _drop_unwritten_output()
    return FAILED


def _say(cause: str) -> None:
    with suppress(OSError):
        print(f"Error: {printable(redacted(cause))}", file=sys.stderr)


def _drop_unwritten_output() -> None:
    """Sends output that cannot be written to the null device.

    Python flushes both streams on exit, which would fail again.
    """
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def exit_on_termination() -> None:
    """Lets a scheduler's SIGTERM, or a terminal that closes, stop a sweep as Ctrl-C does."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:  # nohup has it ignored
            signal.signal(number, _terminate)


def _terminate(number: int, frame: object) -> None:
    raise Terminated(128 + number)
