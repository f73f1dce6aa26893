"""Stops a Jinja template that would run for ever. Jinja's sandbox bounds each `range`, and not loops inside loops."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_COMPILED_TEMPLATE = "<template>"  # the file name of its frames
_MOST_STEPS = 5_000_000
# Some templates look through all the messages for each one.
_STEPS_FOR_TWO_MESSAGES = 20


@contextmanager
def limited_steps(messages: int) -> Iterator[None]:
    """Counts the lines that this thread runs in templates, which unlike a clock gives one result on any machine."""
    most = _MOST_STEPS + _STEPS_FOR_TWO_MESSAGES * messages**2
    steps = 0

    def count(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal steps
        if frame.f_code.co_filename != _COMPILED_TEMPLATE:
            return None
        steps += 1
        if steps > most:
            raise RuntimeError(f"it took over {most:,} steps, which is the limit. Look for a loop that does not end.")
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(earlier)
