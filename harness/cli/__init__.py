"""The command line."""

import io
import os
import sys
from collections.abc import Sequence

from harness.cli.commands import BAD_INPUT, FAILED, INTERRUPTED, dispatch
from harness.errors import InputError, RunError
from harness.garbage import own_process
from harness.terminal.text import printable


def program() -> int:
    with own_process():
        return main()


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # answers hold characters that an older locale lacks
    try:
        return dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (InputError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output on exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
