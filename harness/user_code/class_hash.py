"""Hashes a class whose module is not saved: one from a script, a notebook or an installed package."""

import inspect
from types import CodeType

from harness.user_code.sources import LIBRARIES, sha256_of


def class_sha256(found: type) -> str | None:
    """Hashes the class and its bases from the same package. It gives None for a library's class."""
    top = found.__module__.partition(".")[0]
    if top in LIBRARIES:
        return None
    own = [base for base in found.__mro__ if base.__module__.partition(".")[0] == top]
    return sha256_of("\n".join(map(_text, own)))


def _text(found: type) -> str:
    try:
        return inspect.getsource(found)
    except (OSError, TypeError, SyntaxError):  # a notebook keeps no source for a class
        members = {name: getattr(member, "__func__", member) for name, member in sorted(vars(found).items())}
        return repr([(name, _plain(member.__code__)) for name, member in members.items() if inspect.isfunction(member)])


def _plain(value: object) -> object:
    """Gives compiled code without what differs between two definitions of the same text."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_plain(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
