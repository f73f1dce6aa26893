"""Finds the strategy that a `_target_` names."""

import inspect
from contextlib import suppress

from harness.cache.strategies.base import Full, Recompute, Sink, Strategy, Window
from harness.cache.strategies.scored import H2O, TOVA, Random, SnapKV
from harness.errors import InputError, suggest
from harness.files.text import text_sha256
from harness.user_code import import_target, is_outside

STRATEGIES: dict[str, type[Strategy]] = {
    kind.target(): kind for kind in (Full, Window, Sink, Recompute, H2O, TOVA, SnapKV, Random)
}


def find_strategy(target: object) -> type[Strategy]:
    if not is_outside(target):
        if str(target) not in STRATEGIES:
            raise InputError(f"There is no strategy cache._target_={target}. {suggest(str(target), STRATEGIES)}")
        return STRATEGIES[str(target)]
    found = import_target("cache._target_", str(target))
    if not (isinstance(found, type) and issubclass(found, Strategy)) or inspect.isabstract(found):
        raise InputError(f"cache._target_={target} is no strategy. Subclass harness.cache.Scored, and give it a score.")
    return found


def source_sha256(strategy: Strategy) -> str | None:
    """Of an outside strategy's class, where its source can be found."""
    with suppress(OSError, TypeError):
        if is_outside(strategy.target()):
            return text_sha256(inspect.getsource(type(strategy)))
    return None
