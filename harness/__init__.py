"""Sweep generation settings and compare key-value caches on language models."""

from typing import TYPE_CHECKING, Any

from harness.errors import InputError

if TYPE_CHECKING:
    from harness.api import Results, load, run

__all__ = ["InputError", "Results", "load", "run"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and config errors do not wait for pandas.
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    from harness import api

    return getattr(api, name)
