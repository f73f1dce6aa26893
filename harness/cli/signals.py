"""A scheduler's SIGTERM, or a terminal that closes, stops a sweep as Ctrl-C does."""

import signal
import sys


def exit_on_termination() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:  # nohup has it ignored
            signal.signal(number, lambda received, _: sys.exit(128 + received))
