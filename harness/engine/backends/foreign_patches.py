"""Keeps the patches that importing kvpress lays on transformers' attention functions out of the harness's passes.

They stay in place between passes, since a script that also runs kvpress's own pipeline needs them.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_PATCHER = "kvpress.attention_patch"


@contextmanager
def unpatched_attention() -> Iterator[None]:
    functions = ALL_ATTENTION_FUNCTIONS.items() if _PATCHER in sys.modules else ()
    patched = {name: function for name, function in functions if _is_patch(function)}
    ALL_ATTENTION_FUNCTIONS.update({name: _original(function) for name, function in patched.items()})
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS.update(patched)


def _is_patch(function: object) -> bool:
    return getattr(function, "__module__", None) == _PATCHER


def _original(function: Any) -> Any:
    while _is_patch(function):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        function = cells["func"].cell_contents
    return function
