"""Refuses work that needs an extra which is not installed, and says how to install it."""

import importlib.util

from harness.errors import InputError


def require_extra(package: str, extra: str, needed_by: str) -> None:
    spec = importlib.util.find_spec(package)
    # A user's folder of that name, such as datasets/, is found as a namespace package, which has no origin.
    if spec is None or spec.origin is None:
        raise missing_extra(extra, needed_by)


def missing_extra(extra: str, needed_by: str) -> InputError:
    # The project is on no package index, so `pip install harness[...]` could fetch someone else's package.
    return InputError(f"{needed_by} needs the extra {extra}. In the harness's checkout, run: pip install '.[{extra}]'")
