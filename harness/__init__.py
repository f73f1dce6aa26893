"""Sweep generation settings and compare key-value caches on language models."""

from typing import TYPE_CHECKING, Any

from harness.errors import InputError, RunError

if TYPE_CHECKING:
    from harness.api import Results, Verification, load, rerun, resume, run, verify

__all__ = ["InputError", "Results", "RunError", "Verification", "load", "rerun", "resume", "run", "verify"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and config errors do not wait for pandas.
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    from harness import api

    return getattr(api, name)
