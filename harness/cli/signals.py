"""A scheduler's SIGTERM, or a terminal that closes, stops a sweep as Ctrl-C does."""

import signal

from harness.errors import Terminated


def exit_on_termination() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:  # nohup has it ignored
            signal.signal(number, _terminate)


def _terminate(number: int, frame: object) -> None:
    raise Terminated(128 + number)
