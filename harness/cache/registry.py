"""Finds the strategy that a `_target_` names. Each file in `strategies/` that defines one is found by itself."""

import inspect
from contextlib import suppress

from harness.cache.presses.building import is_kind_of
from harness.cache.strategies.base import Strategy
from harness.errors import InputError
from harness.files.text import text_sha256
from harness.files.user_code import import_target, is_user_code
from harness.schema import subclasses_in
from harness.wording import suggest

STRATEGIES = {strategy.target(): strategy for strategy in subclasses_in("harness.cache.strategies", Strategy)}  # type: ignore[type-abstract]


def find_strategy(target: object, key: str = "cache._target_") -> type[Strategy]:
    if not is_user_code(target):
        if str(target) not in STRATEGIES:
            raise InputError(f"There is no strategy {key}={target}. {suggest(str(target), STRATEGIES)}")
        return STRATEGIES[str(target)]
    is_of_kvpress = str(target).startswith("kvpress.")  # which need not be installed
    found = None if is_of_kvpress else import_target(key, str(target))
    if is_of_kvpress or (isinstance(found, type) and is_kind_of(found, ("BasePress",))):
        owner = key.removesuffix("_target_")
        holder = "cache=kvpress" if owner == "cache." else f"{key}=harness.cache.KVPress"
        raise InputError(f"{key}={target} is a press, and no strategy. Use {holder} {owner}press._target_={target}")
    if not (isinstance(found, type) and issubclass(found, Strategy)) or inspect.isabstract(found):
        raise InputError(f"{key}={target} is no strategy. Subclass harness.cache.Scored, and give it a score.")
    return found


def source_sha256(strategy: Strategy) -> str | None:
    """Hashes the source of a user's strategy. It gives None for a built-in one, or where there is no source."""
    with suppress(OSError, TypeError):
        if is_user_code(strategy.target()):
            return text_sha256(inspect.getsource(type(strategy)))
    return None
