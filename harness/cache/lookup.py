"""Finds the strategy that a `_target_` names."""

import inspect
import pkgutil

from harness.cache.strategies import STRATEGIES, Strategy
from harness.errors import InputError, first_line, suggest


def is_outside(target: object) -> bool:
    """Whether finding it would import code from outside the harness."""
    return "." in str(target) and not str(target).startswith("harness.")


def find_strategy(target: object) -> type[Strategy]:
    if not is_outside(target):
        if str(target) not in STRATEGIES:
            raise InputError(f"There is no strategy cache._target_={target}. {suggest(str(target), STRATEGIES)}")
        return STRATEGIES[str(target)]
    try:
        found = pkgutil.resolve_name(str(target))
    except Exception as error:  # importing runs the user's module
        raise InputError(f"cache._target_={target} cannot be imported: {first_line(error)}") from error
    if not (isinstance(found, type) and issubclass(found, Strategy)) or inspect.isabstract(found):
        raise InputError(f"cache._target_={target} is no strategy. Subclass one from harness.cache, such as Sink.")
    return found
