"""Turns stored JSON into types, or into a message that says where it is damaged."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.errors import InputError
from harness.files.text import TOO_MANY_DIGITS, is_digit_limit

_OBJECT = TypeAdapter(dict[str, Any])


def read_stored(file: Path) -> bytes:
    with reading_file(file):
        return file.read_bytes()


@contextmanager
def reading_file(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error


def parse_line(data: bytes) -> dict[str, Any]:
    """Parses a line of a large file. It is faster than `parse_object`, which also takes paths that are not UTF-8."""
    return _OBJECT.validate_json(data)


def parse_object(data: bytes) -> dict[str, Any]:
    parsed = json.loads(data, parse_float=_float)
    if not isinstance(parsed, dict):
        raise ValueError("it is not a JSON object")
    return parsed


def _float(digits: str) -> float:
    number = float(digits)
    if math.isinf(number):  # a true infinity is stored as a word
        raise ValueError("a number is too large")
    return number


# What parsing, migrating and validating raise on data of another shape.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def describe_damage(place: str, error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        if "number out of range" in problem["msg"]:
            cause = TOO_MANY_DIGITS
        elif not problem["loc"]:
            cause = "it is not a whole JSON object"
        elif problem["type"] == "missing":
            cause = f"it has no {problem['loc'][-1]}"
        else:
            cause = f"its {problem['loc'][0]} is not valid"
    elif isinstance(error, json.JSONDecodeError):
        cause = error.msg
    elif isinstance(error, KeyError):
        cause = f"it has no {error.args[0]}"
    elif isinstance(error, RecursionError):
        cause = "it is nested too deeply"
    else:
        cause = TOO_MANY_DIGITS if is_digit_limit(error) else str(error)
    return f"{place} is damaged: {cause}."
