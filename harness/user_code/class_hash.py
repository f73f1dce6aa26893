"""Hashes a class whose module is not saved: one from a script, a notebook or an installed package."""

import inspect
from functools import cache
from types import CodeType

from harness.user_code.sources import sha256_of


@cache  # a script may be edited while it runs
def class_sha256(found: type) -> str:
    """Hashes the class and its bases from the same package."""
    bases = [base for base in found.__mro__ if _package(base) == _package(found)]
    return sha256_of("\n".join(map(_text, bases)))


def _package(found: type) -> str:
    return found.__module__.partition(".")[0]


def _text(found: type) -> str:
    try:
        return inspect.getsource(found)
    except (OSError, TypeError, SyntaxError):  # a notebook keeps no source for a class
        return repr([(name, _plain(member)) for name, member in sorted(vars(found).items())])


def _plain(value: object) -> object:
    """Gives a method or a constant without what differs between two definitions of the same text."""
    if isinstance(value, classmethod | staticmethod):
        return _plain(value.__func__)
    if isinstance(value, property):
        return _plain(value.fget)
    if inspect.isfunction(value):
        return _plain((inspect.unwrap(value).__code__, value.__defaults__))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _plain(value.co_consts)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_plain(item)) for item in value)
    return value if isinstance(value, str | bytes | int | float) else None
